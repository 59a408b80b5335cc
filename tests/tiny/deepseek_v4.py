# ruff: noqa: RUF001 (the tokens are spelled with full-width bars)
from transformers import TokenizersBackend

from polyvlm.processors.deepseek_v4.processor import DeepseekV4VisionProcessor

from .base import Tiny, byte_level_tokenizer

START, END, IMAGE = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜deepseek_image｜>"
ROLES = ("<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>")


def build(**overrides):
    """Every kind of layer, a window shorter than an image, and an indexer that has to choose."""
    backend = byte_level_tokenizer([START, END, IMAGE], [*ROLES, "<think>", "</think>", "｜DSML｜"])
    tokenizer = TokenizersBackend(tokenizer_object=backend, bos_token=START, eos_token=END, pad_token=END)
    pictures = {
        "vocab_size": len(tokenizer) + 3,
        "vision_patch_size": 6,
        "vision_downsample_ratio": 3,
        "vision_max_n_token": 36,
        "vision_min_pixels": 900,
        "vision_max_wh_ratio": 4,
    }
    config = {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128, 0],
        "num_hash_layers": 1,
        "num_attention_heads": 4,
        "head_dim": 16,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 16,
        "sliding_window": 8,
        "index_n_heads": 24,
        "index_head_dim": 16,
        "index_topk": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 16,
        "hc_sinkhorn_iters": 2,
        "rms_norm_eps": 1e-20,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
        "vision_n_layers": 2,
        "vision_dim": 16,
        "vision_n_heads": 2,
        "vision_inter_dim": 24,
    }
    return config | pictures | overrides, DeepseekV4VisionProcessor(tokenizer, **pictures)


MODELS = [
    Tiny(
        "deepseek-v4-vision",
        build,
        end_token=END,
        control_texts=(IMAGE, END, START, *ROLES),
        golden="deepseek-v4-vision",
        hub_ids=("deepseek-ai/DeepSeek-V4-Flash-Vision-Exp",),
        routes_by_ids=True,
    )
]
