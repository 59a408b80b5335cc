from functools import partial

from polyvlm.processors.minicpm_v.processor import IMAGE_MARKER, MiniCPMOProcessor, MiniCPMVProcessor
from polyvlm.processors.minicpm_v.slicing import MiniCPMVImageProcessor
from polyvlm.processors.minicpm_v.tokenizer import LlamaTokenizerWrapper, MiniCPMOTokenizer, MiniCPMVTokenizer

from .base import Tiny, byte_level_tokenizer, sentencepiece_tokenizer

TAGS = [f"<{slash}{name}>" for name in ("image", "slice", "image_id", "ref", "box") for slash in ("", "/")]
CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]
LLAMA_3_TOKENS = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# Only the last reply keeps its reasoning, so a new turn rewrites the prompt before it.
THINKING = (
    "{% for m in messages %}{% set earlier = m.role == 'assistant' and not loop.last %}"
    "{{ '<|im_start|>' + m.role + '\n' + (m.content.split('</think>')[-1] if earlier else m.content) }}"
    "{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}"
    "{{ '' if enable_thinking else '\n</think>\n\n' }}{% endif %}"
)
# Trims each message, and ends with the assistant's header whether or not that is asked for.
LLAMA_3 = (
    "{% macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\n\n' }}{% endmacro %}{{ bos_token }}"
    "{% for m in messages %}{{ header(m.role) }}{{ m.content | trim }}<|eot_id|>{% endfor %}{{ header('assistant') }}"
)


def make_tokenizer(version, omni):
    if version == "2.0":
        backend = sentencepiece_tokenizer(TAGS)
        return LlamaTokenizerWrapper(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<unk>")
    if version == "2.5":
        backend = byte_level_tokenizer([*LLAMA_3_TOKENS, "<unk>", *TAGS])
        tokens = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>", "pad_token": "!"}
        return MiniCPMVTokenizer(tokenizer_object=backend, chat_template=LLAMA_3, **tokens)
    if version == "4.0":
        backend = sentencepiece_tokenizer([*CHATML_TOKENS, *TAGS])
        return MiniCPMVTokenizer(
            tokenizer_object=backend, chat_template=CHATML, bos_token="<s>", eos_token="<|im_end|>"
        )
    return (MiniCPMOTokenizer if omni else MiniCPMVTokenizer)(
        tokenizer_object=byte_level_tokenizer(
            ["<unk>", "<|endoftext|>", *CHATML_TOKENS, *TAGS], ["<think>", "</think>"]
        ),
        chat_template=THINKING if version == "4.5" else CHATML,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
    )


def build(version, omni=False):
    tokenizer = make_tokenizer(version, omni)
    config = {
        "architectures": ["MiniCPMO" if omni else "MiniCPMV"],
        "model_type": "minicpmo" if omni else "minicpmv",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "rope_theta": 1000.0,
        "query_num": 3,
        "patch_size": 14,
        "slice_mode": True,
        "drop_vision_last_layer": version == "2.0",
    }
    if version == "2.0":
        config |= {"vision_encoder": "vit_so400m_patch14_siglip_384.webli", "scale_resolution": 42}
        config |= {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 16}
        config["vision_encoder_args"] = {"img_size": 60, "embed_dim": 16, "depth": 3, "num_heads": 2, "mlp_ratio": 1.5}
    else:
        tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
        config["vision_config"] = tower | {"image_size": 140, "patch_size": 14, "model_type": "siglip"}
        config["version"] = version if version == "2.5" else float(version)
    if version in ("4.0", "4.5"):
        config["head_dim"] = 16
    if version == "4.0":
        factors = [1.0 + index for index in range(8)]
        config["rope_scaling"] = {"rope_type": "longrope", "factor": 1.0, "original_max_position_embeddings": 2048}
        config["rope_scaling"] |= {"long_factor": factors, "short_factor": factors}
    processor_class = MiniCPMOProcessor if omni else MiniCPMVProcessor
    return config, processor_class(
        MiniCPMVImageProcessor(image_feature_size=3, scale_resolution=42), tokenizer, version
    )


def tiny(version, hub_name, end_token, has_tensor_list=False):
    return Tiny(
        f"minicpm-v-{version}",
        partial(build, version),
        end_token,
        control_texts=(IMAGE_MARKER, "<unk>", "<image>", "</slice>", end_token),
        golden=f"minicpm-v-{version}",
        real_configs={hub_name: None} if has_tensor_list else {},
        hub_ids=(f"openbmb/{hub_name}",),
    )


MODELS = [
    tiny("2.0", "MiniCPM-V-2", "</s>", has_tensor_list=True),
    tiny("2.5", "MiniCPM-Llama3-V-2_5", "<|eot_id|>", has_tensor_list=True),
    tiny("2.6", "MiniCPM-V-2_6", "<|im_end|>"),
    tiny("4.0", "MiniCPM-V-4", "<|im_end|>", has_tensor_list=True),
    tiny("4.5", "MiniCPM-V-4_5", "<|im_end|>"),
    Tiny(
        "minicpm-o-2.6",
        partial(build, "2.6", omni=True),
        "<|im_end|>",
        control_texts=(IMAGE_MARKER, "<unk>", "<|im_end|>"),
        golden=None,
        hub_ids=("openbmb/MiniCPM-o-2_6",),
    ),
]
