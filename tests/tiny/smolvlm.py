from transformers import Idefics3ImageProcessor, SmolVLMImageProcessor, SmolVLMVideoProcessor, TokenizersBackend

from polyvlm.processors.smolvlm.processor import Idefics3Processor
from polyvlm.processors.smolvlm.version2 import SmolVLMProcessor

from .base import Tiny, byte_level_tokenizer, sizes

HUB_ID = "HuggingFaceTB/SmolVLM-256M-Instruct"
VIDEO_HUB_ID = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
# As in the released one, a finished reply follows a space that the generation prompt lacks.
TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    "{{ '<end_of_utterance>\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt else '' }}"
)


def build(tile=24, patch=4):
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    special = ["<|im_start|>", "<|im_end|>", "<global-img>", *places, "<fake_token_around_image>", "<image>"]
    tokenizer = TokenizersBackend(
        tokenizer_object=byte_level_tokenizer([*special, "<end_of_utterance>"]),
        bos_token="<|im_start|>",
        eos_token="<end_of_utterance>",
        pad_token="<|im_end|>",
    )
    images = Idefics3ImageProcessor(size={"longest_edge": 2 * tile}, max_image_size={"longest_edge": tile})
    processor = Idefics3Processor(images, tokenizer, (tile // patch // 2) ** 2, TEMPLATE)
    text = sizes(32, 48, 2, 4, num_key_value_heads=2, vocab_size=len(tokenizer), model_type="llama", rope_theta=1e5)
    return {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "image_token_id": processor.image_token_id,
        "scale_factor": 2,
        "text_config": text | {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id},
        "vision_config": sizes(16, 24, 2, 2, image_size=tile, patch_size=patch),
        "tie_word_embeddings": False,
    }, processor


def build_version2(tile=24, **changes):
    config, first = build(tile)
    tiling = {"size": {"longest_edge": 2 * tile}, "max_image_size": {"longest_edge": tile}}
    videos = SmolVLMVideoProcessor(**tiling, video_sampling={"fps": 1, "max_frames": 64})
    processor = SmolVLMProcessor(
        SmolVLMImageProcessor(**tiling), first.tokenizer, videos, first.image_seq_len, TEMPLATE
    )
    config["vision_config"]["model_type"] = "smolvlm_vision"
    return config | {"architectures": ["SmolVLMForConditionalGeneration"], "model_type": "smolvlm"} | changes, processor


MODELS = [
    Tiny(
        name,
        builder,
        end_token="<end_of_utterance>",
        control_texts=("<image>", "<video>", "<end_of_utterance>", "<fake_token_around_image>", "<row_1_col_1>"),
        golden=None,
        hub_ids=(hub_id,),
        reply_prefix=" ",
    )
    for name, builder, hub_id in [("smolvlm", build, HUB_ID), ("smolvlm2", build_version2, VIDEO_HUB_ID)]
]
