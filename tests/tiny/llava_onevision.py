from transformers import LlavaOnevisionImageProcessor, LlavaOnevisionVideoProcessor, TokenizersBackend

from polyvlm.processors.llava_onevision.processor import LlavaOnevisionProcessor

from .base import Tiny, byte_level_tokenizer, sizes

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} "
    "{% for kind in ('image', 'video') %}{% for p in m.content if p.type == kind %}<{{ kind }}>{% endfor %}{% endfor %}"
    "{% for p in m.content if p.type == 'text' %}{{ '\n' + p.text }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def config(text, vision, tied, **rest):
    text = {"model_type": "qwen2", "rope_theta": 1e6, "tie_word_embeddings": tied} | text
    vision = {"model_type": "siglip_vision_model", "vision_use_head": False} | vision
    return {
        "architectures": ["LlavaOnevisionForConditionalGeneration"],
        "model_type": "llava_onevision",
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": False,
    } | rest


def build(tile=44, patch=14, **overrides):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>", "<video>"]
    tokenizer = TokenizersBackend(
        tokenizer_object=byte_level_tokenizer(special), eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    pinpoints = [[tile * rows, tile * columns] for rows in range(1, 7) for columns in range(1, 7)]
    pixels = {"size": {"height": tile, "width": tile}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    processor = LlavaOnevisionProcessor(
        LlavaOnevisionImageProcessor(image_grid_pinpoints=pinpoints, **pixels),
        tokenizer,
        LlavaOnevisionVideoProcessor(**pixels),
        num_image_tokens=(tile // patch) ** 2,
        chat_template=TEMPLATE,
    )
    return config(
        sizes(32, 48, 2, 4, num_key_value_heads=2, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id),
        sizes(16, 24, 2, 2, image_size=tile, patch_size=patch),
        tied=True,
        image_grid_pinpoints=pinpoints,
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        **overrides,
    ), processor


# No copy of the hub's config files is at hand, so these hold the published sizes.
TOWER = sizes(1152, 4304, 26, 16, image_size=384, patch_size=14)
REAL_CONFIGS = {
    "llava-onevision-qwen2-0.5b-ov-hf": config(
        sizes(896, 4864, 24, 14, num_key_value_heads=2, vocab_size=152000), TOWER, tied=True
    ),
    "llava-onevision-qwen2-7b-ov-hf": config(
        sizes(3584, 18944, 28, 28, num_key_value_heads=4, vocab_size=152128), TOWER, tied=False
    ),
}

MODELS = [
    Tiny(
        "llava-onevision",
        build,
        end_token="<|im_end|>",
        control_texts=("<image>", "<video>", "<|im_end|>", "<|im_start|>"),
        golden="llava-onevision",
        real_configs=REAL_CONFIGS,
        hub_ids=tuple(f"llava-hf/{name}" for name in REAL_CONFIGS),
    )
]
