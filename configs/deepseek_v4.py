"""The config of DeepSeek-V4-Flash-Vision, and the layout of an image's block of tokens."""

from enum import IntEnum
from typing import Any

from transformers import DeepseekV4Config

from .base import MultimodalConfig

IMAGE_MARKER = "<\uff5cdeepseek_image\uff5c>"
GROUP = 4  # An image's body lies on the groups that the finer compressor pools.
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": GROUP, "heavily_compressed_attention": 128}


class BlockToken(IntEnum):
    """What a position of a block holds. Its id is the vocabulary's size plus this."""

    START = 0
    PAD = 1
    IMAGE = 2
    NEWLINE = 3
    END = 4


def lead_pads(position: int) -> int:
    """The pads that make a block at `position` of its row open on the last place of a group."""
    return GROUP - 1 - position % GROUP


def block_length(rows: int, columns: int) -> int:
    """The tokens of a grid of cells, from START to END."""
    body = (rows + rows % 2) * (columns + 1)
    return 2 + body + -body % GROUP


def block_layout(rows: int, columns: int, lead: int) -> list[int]:
    """A block, position by position: a marker's `BlockToken`, or `len(BlockToken)` plus the number of a cell."""
    lines = [
        [*range(len(BlockToken) + row * columns, len(BlockToken) + (row + 1) * columns), BlockToken.NEWLINE]
        for row in range(rows)
    ]
    lines += [[BlockToken.PAD] * (columns + 1)] * (rows % 2)
    pairs = zip(lines[::2], lines[1::2], strict=True)
    body = [entry for pair in pairs for column in zip(*pair, strict=True) for entry in column]
    return [*[BlockToken.PAD] * lead, BlockToken.START, *body, *[BlockToken.PAD] * (-len(body) % GROUP), BlockToken.END]


class DeepseekV4VisionConfig(MultimodalConfig, DeepseekV4Config):
    """The text model's flat config with the `vision_*` keys.

    Both models have one `model_type`, so without `vision_n_layers` this class hands over to transformers' own.
    """

    official_architecture = "DeepseekV4ForCausalLM"
    image_token = IMAGE_MARKER

    vision_n_layers: int = 0
    vision_dim: int = 1024
    vision_n_heads: int = 16
    vision_inter_dim: int = 2816
    vision_patch_size: int = 14
    vision_rope_theta: float = 10000.0
    vision_downsample_ratio: int = 3
    vision_max_n_token: int = 384
    vision_min_pixels: int = 147456
    vision_max_wh_ratio: float | None = 8

    def __new__(cls, **kwargs: Any) -> Any:
        return super().__new__(cls) if _has_vision(kwargs) else DeepseekV4Config(**kwargs)

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, int]]:
        return (), {"vision_n_layers": self.vision_n_layers}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        read = super().from_dict if _has_vision(config_dict | kwargs) else DeepseekV4Config.from_dict
        return read(config_dict, **kwargs)

    @property
    def supported_modalities(self) -> tuple[str, ...]:
        return ("image",)

    def to_dict(self) -> dict[str, Any]:
        """transformers turns several official keys into its own on reading. This turns them back."""
        values = super().to_dict()
        values["compress_ratios"] = [_RATIOS[kind] for kind in values.pop("layer_types")]
        if values["compress_rates"] == self.default_compress_rates:
            del values["compress_rates"]
        kinds = values["mlp_layer_types"]
        if kinds == sorted(kinds):  # The hash layers come first.
            values["num_hash_layers"] = values.pop("mlp_layer_types").count("hash_moe")
        rope = values.pop("rope_parameters")["compress"]
        derived = ("rope_theta", "rope_type", "partial_rotary_factor")
        scaling = {key: value for key, value in rope.items() if key not in derived} | {"type": rope["rope_type"]}
        if scaling.get("attention_factor") == 1:
            del scaling["attention_factor"]
        values["rope_scaling"] = None if scaling["type"] == "default" else scaling
        del values["partial_rotary_factor"]
        if (values.get("quantization_config") or {}).get("quant_method") != "fp8":
            values.pop("expert_dtype", None)
        return values


def _has_vision(values: dict[str, Any]) -> bool:
    return (values.get("vision_n_layers") or 0) > 0
