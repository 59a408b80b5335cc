import json
from functools import partial

import numpy as np
from transformers import Qwen2VLImageProcessor, Qwen2VLVideoProcessor, TokenizersBackend, WhisperFeatureExtractor

from polyvlm.processors.qwen2_5_omni.processor import Qwen2_5OmniProcessor

from .base import Tiny, byte_level_tokenizer, sizes

TOKENS = {
    **{f"{name}_token": f"<|{name.upper()}|>" for name in ("image", "video", "audio")},
    **{f"{name}_{end}_token": f"<|{name}_{end}|>" for name in ("vision", "audio") for end in ("bos", "eos")},
}
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% for p in m.content %}"
    "{% set sense = 'audio' if p.type == 'audio' else 'vision' %}"
    "{{ p.text if p.type == 'text' else '<|' + sense + '_bos|><|' + p.type.upper() + '|><|' + sense + '_eos|>' }}"
    "{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def samples(seconds, seed=0):
    time = np.arange(round(16000 * seconds)) / 16000
    noise = np.random.default_rng(seed).standard_normal(len(time))
    return (0.3 * np.sin(900 * (seed + 1) * time * (1 + time)) + 0.02 * noise).astype(np.float32)


def audio_part(seconds, seed=0):
    return {"type": "audio", "audio": samples(seconds, seed)}


def contents_with_audio():
    frames = np.random.default_rng(0).integers(0, 256, (6, 28, 56, 3), dtype=np.uint8)
    clip = {"type": "video", "video": frames, "max_pixels": 56 * 56, "use_audio_in_video": True}
    return [
        [audio_part(0.3, 1), "and", audio_part(2.2, 2)],
        [clip | {"audio_track": samples(2.5, 3)}, audio_part(0.1, 4), clip, "Which has sound?"],
    ]


def build(thinker_only=False):
    backend = byte_level_tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *TOKENS.values()])
    tokenizer = TokenizersBackend(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", model_max_length=32768, **TOKENS
    )
    ids = {name: backend.token_to_id(token) for name, token in TOKENS.items()}
    text = sizes(32, 48, 2, 2, num_key_value_heads=1, vocab_size=len(tokenizer), tie_word_embeddings=False)
    vision = {"hidden_size": 16, "intermediate_size": 24, "depth": 3, "num_heads": 2, "out_hidden_size": 32}
    audio = {"d_model": 16, "encoder_ffn_dim": 24, "encoder_layers": 2, "encoder_attention_heads": 2, "output_dim": 32}
    thinker = {
        "architectures": ["Qwen2_5OmniThinkerForConditionalGeneration"],
        "model_type": "qwen2_5_omni_thinker",
        "text_config": text
        | {"rope_theta": 50.0, "rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        "vision_config": vision | {"fullatt_block_indexes": [1]},
        "audio_config": audio,
        **{f"{name}_token_index": ids[f"{name}_token"] for name in ("image", "video", "audio")},
        "vision_start_token_id": ids["vision_bos_token"],
        "audio_start_token_id": ids["audio_bos_token"],
    }
    full = {"architectures": ["Qwen2_5OmniModel"], "model_type": "qwen2_5_omni", "thinker_config": thinker}
    images = Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 200 * 200})
    mel = WhisperFeatureExtractor(feature_size=128, chunk_length=300, return_attention_mask=True)
    return thinker if thinker_only else full, Qwen2_5OmniProcessor(
        images, Qwen2VLVideoProcessor(), mel, tokenizer, TEMPLATE
    )


def real_config(checkpoints, **text):
    """The only real config at hand is that of the 4-bit 7B. The 3B's sizes are second-hand."""
    config = json.loads((checkpoints / "Qwen2.5-Omni-7B-AWQ/config.json").read_text())
    del config["quantization_config"]
    thinker = config["thinker_config"]
    thinker["text_config"] |= text
    width = thinker["text_config"]["hidden_size"]
    thinker["vision_config"]["out_hidden_size"] = thinker["audio_config"]["output_dim"] = width
    return config


COMMON = {
    "end_token": "<|im_end|>",
    "control_texts": ("<|IMAGE|>", "<|AUDIO|>", "<|VIDEO|>", "<|vision_bos|>", "<|im_end|>"),
    "extra_contents": contents_with_audio,
}
MODELS = [
    Tiny(
        "qwen2.5-omni",
        build,
        golden="qwen2.5-omni",
        real_configs={
            "Qwen2.5-Omni-7B": real_config,
            "Qwen2.5-Omni-3B": partial(
                real_config, **sizes(2048, 11008, 36, 16, num_key_value_heads=2, vocab_size=151936)
            ),
        },
        hub_ids=("Qwen/Qwen2.5-Omni-3B", "Qwen/Qwen2.5-Omni-7B"),
        **COMMON,
    ),
    Tiny("qwen2.5-omni-thinker", partial(build, thinker_only=True), golden=None, **COMMON),
]
