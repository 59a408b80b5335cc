"""LLaVA-OneVision's config, and its rule for how many tokens an image or a video takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec
from transformers.image_processing_utils import select_best_resolution

from .base import UNSET, MultimodalConfig

_RELEASED_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 26,
    "num_attention_heads": 16,
    "image_size": 384,
    "patch_size": 14,
    "vision_use_head": False,
}


# transformers' registries look configs up by class name, so this name keeps its tokenizer and preprocessors working.
class LlavaOnevisionConfig(MultimodalConfig):
    """The keys of the `llava-hf/llava-onevision-*` checkpoints."""

    model_type = "llava_onevision"
    official_architecture = "LlavaOnevisionForConditionalGeneration"
    attribute_map = {"image_token_id": "image_token_index", "video_token_id": "video_token_index"}
    sub_configs_defaults = {
        "text_config": SubConfigSpec(AutoConfig, "qwen2"),
        "vision_config": SubConfigSpec(AutoConfig, "siglip_vision_model", _RELEASED_TOWER),
    }

    text_config: PreTrainedConfig = UNSET
    vision_config: PreTrainedConfig = UNSET
    image_token_index: int = 151646
    video_token_index: int = 151647
    image_grid_pinpoints: list[list[int]] | None = None
    vision_aspect_ratio: str = "anyres_max_9"
    vision_feature_layer: int | list[int] = -1
    vision_feature_select_strategy: str = "full"
    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = True
    tie_word_embeddings: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        if self.image_grid_pinpoints is None:
            sides = [self.vision_config.image_size * tiles for tiles in range(1, 7)]
            self.image_grid_pinpoints = [[height, width] for height in sides for width in sides]
        # The 0.5B has no head on disk, and says so in `text_config` only.
        self.tie_word_embeddings = self.tie_word_embeddings or self.text_config.tie_word_embeddings

    @property
    def supported_modalities(self) -> tuple[str, ...]:
        return ("image", "video")

    @property
    def geometry(self) -> "Geometry":
        tile = self.vision_config.image_size
        side = tile // self.vision_config.patch_size
        return Geometry(tile, side, self.image_grid_pinpoints or [], self.vision_aspect_ratio)


class Tiling(NamedTuple):
    """How the features of an image's tiles become tokens. Each pair is (rows, columns)."""

    tiles: tuple[int, int]
    content: tuple[slice, slice]  # The part of the joined feature map that is not padding.
    size: tuple[int, int]  # What that part is resized to.


class Geometry(NamedTuple):
    """The sizes that decide token counts, for the processor and the model alike."""

    tile_size: int  # In pixels.
    side: int  # Patches along one side of a tile.
    pinpoints: Sequence[Sequence[int]]
    aspect_ratio: str

    def tiling(self, height: int, width: int) -> Tiling:
        canvas_height, canvas_width = select_best_resolution((height, width), list(self.pinpoints))
        tiles = (canvas_height // self.tile_size, canvas_width // self.tile_size)
        rows, columns = tiles[0] * self.side, tiles[1] * self.side
        top = left = 0
        if width / height > columns / rows:
            top = _margin(rows, height * (columns / width))
        else:
            left = _margin(columns, width * (rows / height))
        content = (slice(top, rows - top), slice(left, columns - left))
        size = (rows - 2 * top, columns - 2 * left)

        max_tiles = int(self.aspect_ratio.removeprefix("anyres_max_"))
        excess = math.sqrt(size[0] * size[1] / (max_tiles * self.side**2))
        if excess > 1.1:
            size = (int(size[0] // excess), int(size[1] // excess))
        return Tiling(tiles, content, size)

    def image_tokens(self, height: int, width: int, tiled: bool) -> int:
        """The whole image, then either its tiles' rows with a newline each, or one newline."""
        if not tiled:
            return self.side**2 + 1
        rows, columns = self.tiling(height, width).size
        return self.side**2 + rows * (columns + 1)

    @property
    def pooled_side(self) -> int:
        return math.ceil(self.side / 2)

    def video_tokens(self, frames: int) -> int:
        return frames * self.pooled_side**2 + 1


def _margin(total: int, filled: float) -> int:
    # Rounding first keeps a product such as 26.999999999999996 from losing a row.
    return (total - int(round(filled, 7))) // 2
