"""Intern-S1: InternViT per tile or frame, pixel shuffle, a projector, and Qwen3 or Qwen3-MoE."""

from typing import Any

import torch
from transformers import AutoModel
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from ...configs.intern_s1 import InternS1Config
from ...utils.errors import InputError
from ..core.backbone import MAIN_INPUTS, MultimodalModel
from ..core.causal_lm import MultimodalForCausalLM
from ..core.spans import as_tiles, encoder_output
from .vision import InternS1Projector, InternS1Tower

_BLOCK_NAMES = {
    r"attention\.(?!projection_layer)": "self_attn",
    r"attention\.projection_layer\.": "self_attn.out_proj",
    r"layernorm_before\.": "layer_norm1",
    r"layernorm_after\.": "layer_norm2",
}


class InternS1Model(MultimodalModel):
    config_class = InternS1Config
    checkpoint_names = tuple(
        (rf"vision_tower\.encoder\.layer\.(\d+)\.{old}", rf"vision_tower.encoder.layer.\1.{new}.")
        for old, new in _BLOCK_NAMES.items()
    )
    layout_inputs = {"image": ("image_num_tiles",), "video": ("video_num_frames",)}
    parts = {"language": ("language_model",), "vision": ("vision_tower",), "connector": ("multi_modal_projector",)}
    stop_tokens = ("<|im_end|>",)

    def __init__(self, config: InternS1Config) -> None:
        super().__init__(config)
        tower = config.vision_config
        if config.vision_feature_select_strategy != "default" or not tower.use_absolute_position_embeddings:
            raise InputError(
                "Only `vision_feature_select_strategy='default'` with `use_absolute_position_embeddings` is supported, "
                "as in the released checkpoints."
            )
        if config.loaded_modalities:
            self.vision_tower = InternS1Tower(tower, config.vision_feature_layer)
            self.multi_modal_projector = InternS1Projector(config)
        self.language_model = AutoModel.from_config(config.text_config)
        self.post_init()

    def dummy_media(self, modality: str) -> dict[str, torch.Tensor]:
        return {MAIN_INPUTS[modality]: torch.zeros(1, 3, *self.config.vision_config.tile_shape)}

    @can_return_tuple
    def get_image_features(
        self, pixel_values: torch.Tensor, image_num_tiles: torch.Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """One (tokens, width) tensor per image, in `pooler_output`; without `image_num_tiles`, one per tile.

        `pixel_values` is all images' tiles, (tiles, 3, height, width).
        """
        return self._encode("image", pixel_values, image_num_tiles, kwargs)

    @can_return_tuple
    def get_video_features(
        self, pixel_values_videos: torch.Tensor, video_num_frames: torch.Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """As `get_image_features`, for all videos' frames, (frames, 3 * height * width)."""
        return self._encode("video", pixel_values_videos, video_num_frames, kwargs)

    def _encode(
        self, modality: str, pixels: torch.Tensor, counts: torch.Tensor | None, options: dict[str, Any]
    ) -> BaseModelOutputWithPooling:
        self.require_encoder(modality)
        sizes = [1] * len(pixels) if counts is None else counts.tolist()
        tiles = as_tiles(pixels, sum(sizes), self.config.vision_config.tile_shape, modality)
        output = self.run_tower(modality, tiles, options=options)
        cells = self.multi_modal_projector(output.last_hidden_state[:, 1:])
        return encoder_output([item.flatten(0, 1) for item in cells.split(sizes)], output)


class InternS1ForCausalLM(MultimodalForCausalLM):
    config_class = InternS1Config
    backbone_class = InternS1Model
