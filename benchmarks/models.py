"""Checkpoints with the real widths and random weights. Their processors are the tests', at the real image sizes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from polyvlm.processors.minicpm_v.slicing import MiniCPMVImageProcessor
from tests.tiny import deepseek_v4, intern_s1, llava_onevision, minicpm_v, qwen2_5_omni
from tests.tiny.base import sizes

SHALLOW_VOCABULARY = 16384


@dataclass
class Setup:
    folder: Path
    device: str
    dtype: torch.dtype
    size: str  # Of OneVision.
    scale: float  # The share of OneVision's layers and vocabulary, which keeps the proportions of its work.
    depth: int  # The layers of the other families' decoders and towers.

    def build(self, config: dict[str, Any], processor: Any) -> tuple[Any, Any]:
        """Our model, loaded from `folder` as a user would, and the processor."""
        torch.manual_seed(0)
        with torch.device(self.device):
            parsed = CONFIG_MAPPING[config["model_type"]].from_dict(config)
            model = AutoModelForCausalLM.from_config(parsed, dtype=torch.bfloat16)  # As the official files are.
            for name, table in model.named_buffers():
                if name.endswith("tid2eid"):
                    table.copy_(torch.rand(len(table), parsed.n_routed_experts).topk(table.shape[1]).indices)
        model.save_pretrained(self.folder)
        processor.save_pretrained(self.folder)
        del model
        return self.load(AutoModelForCausalLM), processor

    def load(self, model_class: Any, **options: Any) -> Any:
        return model_class.from_pretrained(self.folder, dtype=self.dtype, device_map=self.device, **options)


def onevision(setup: Setup) -> tuple[Any, Any]:
    config, processor = llava_onevision.build(tile=384)
    real = llava_onevision.REAL_CONFIGS[f"llava-onevision-qwen2-{setup.size}-ov-hf"]
    for section, keys in (
        ("text_config", ("num_hidden_layers", "vocab_size")),
        ("vision_config", ("num_hidden_layers",)),
    ):
        config[section] |= real[section] | {key: max(1, round(real[section][key] * setup.scale)) for key in keys}
    return setup.build(config, processor)


def intern(setup: Setup) -> tuple[Any, Any]:
    """Intern-S1-mini."""
    config, processor = intern_s1.build(experts=False, tile=448)
    config["text_config"] |= sizes(4096, 12288, setup.depth, 32, num_key_value_heads=8, head_dim=128)
    config["text_config"]["vocab_size"] = SHALLOW_VOCABULARY
    config["vision_config"] |= sizes(1024, 4096, setup.depth, 16)
    return setup.build(config, processor)


def omni(setup: Setup) -> tuple[Any, Any]:
    """Qwen2.5-Omni-3B's thinker. The tower's last block attends to whole frames."""
    config, processor = qwen2_5_omni.build(thinker_only=True)
    config["text_config"] |= sizes(2048, 11008, setup.depth, 16, num_key_value_heads=2, vocab_size=SHALLOW_VOCABULARY)
    config["text_config"]["rope_scaling"]["mrope_section"] = [16, 24, 24]
    config["vision_config"] |= {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "depth": setup.depth}
    config["vision_config"] |= {"out_hidden_size": 2048, "fullatt_block_indexes": [setup.depth - 1]}
    config["audio_config"] |= {"d_model": 1280, "encoder_ffn_dim": 5120, "encoder_attention_heads": 20}
    config["audio_config"] |= {"encoder_layers": setup.depth, "output_dim": 2048}
    processor.image_processor.size["longest_edge"] = 448 * 448
    return setup.build(config, processor)


def minicpm(setup: Setup) -> tuple[Any, Any]:
    """MiniCPM-V 2.6."""
    config, processor = minicpm_v.build("2.6")
    config |= sizes(3584, 18944, setup.depth, 28, num_key_value_heads=4, vocab_size=SHALLOW_VOCABULARY, query_num=64)
    config["vision_config"] |= sizes(1152, 4304, setup.depth, 16, image_size=980)
    processor.image_processor = MiniCPMVImageProcessor(image_feature_size=64, scale_resolution=448)
    return setup.build(config, processor)


def deepseek(setup: Setup) -> tuple[Any, Any]:
    """With 8 of the 256 experts, since one real layer takes 13 GB."""
    tiny, processor = deepseek_v4.build()
    processor.vocab_size = SHALLOW_VOCABULARY
    config = {key: value for key, value in tiny.items() if key.startswith(("vision", "rope", "model_type"))}
    config |= {"vocab_size": SHALLOW_VOCABULARY, "num_hidden_layers": setup.depth, "n_routed_experts": 8}
    return setup.build(config | {"compress_ratios": [4, 128] * setup.depth, "num_hash_layers": 1}, processor)
