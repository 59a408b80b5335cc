"""SmolVLM: a SigLIP tower per tile or frame, squares of patches projected to tokens, and Llama.

SmolVLM2 computes the same. The modules have the names of transformers' classes, so checkpoints and adapters fit both.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from transformers import AutoModel
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from ...configs.smolvlm import Idefics3Config, SmolConfig, SmolVLMConfig
from ..core.backbone import MAIN_INPUTS, MultimodalModel
from ..core.causal_lm import MultimodalForCausalLM
from ..core.spans import as_tiles, encoder_output, require_layout
from .vision import SmolVLMConnector, SmolVLMTower


class SmolModel(MultimodalModel):
    config_class: type[SmolConfig] = Idefics3Config
    layout_inputs = {"image": ("image_num_tiles", "pixel_attention_mask"), "video": ("video_num_frames",)}
    parts = {"language": ("text_model",), "vision": ("vision_model",), "connector": ("connector",)}
    stop_tokens = ("<end_of_utterance>",)

    def __init__(self, config: SmolConfig) -> None:
        super().__init__(config)
        if config.loaded_modalities:
            self.vision_model = SmolVLMTower(config.vision_config)
            self.connector = SmolVLMConnector(config)
        self.text_model = AutoModel.from_config(config.text_config)
        self.post_init()

    def dummy_media(self, modality: str) -> dict[str, torch.Tensor]:
        return {MAIN_INPUTS[modality]: torch.zeros(1, 3, self.config.token_size, self.config.token_size)}

    def get_token_types(
        self, tokens: torch.Tensor, token_types: torch.Tensor | None, modalities: Collection[str]
    ) -> torch.Tensor:
        if token_types is not None and token_types.shape == tokens.shape:
            placeholders = (tokens == self.config.image_token_id).to(token_types.device)
            if token_types[placeholders].all():  # transformers' processor also marks the tags around the placeholders.
                token_types = token_types * placeholders
        return super().get_token_types(tokens, token_types, modalities)

    @can_return_tuple
    def get_image_features(
        self, pixel_values: torch.Tensor, image_num_tiles: torch.Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """One (tokens, width) tensor per image, in `pooler_output`; without `image_num_tiles`, one per tile.

        `pixel_values` is all images' tiles (tiles, 3, size, size). From transformers' processor it has a first axis
        for the sequence and tiles of zeros as padding; all images of a sequence then count as one.
        """
        counts = None if image_num_tiles is None else image_num_tiles.tolist()
        if pixel_values.ndim == 5:
            real = pixel_values.flatten(2).any(-1)
            pixel_values, counts = pixel_values[real], [count for count in real.sum(1).tolist() if count]
        return self._encode("image", pixel_values, counts, kwargs)

    @can_return_tuple
    def get_video_features(
        self, pixel_values_videos: torch.Tensor, video_num_frames: torch.Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """As `get_image_features`, for all videos' frames."""
        counts = None if video_num_frames is None else video_num_frames.tolist()
        return self._encode("video", pixel_values_videos, counts, kwargs)

    def _encode(
        self, modality: str, pixels: torch.Tensor, counts: list[int] | None, options: dict[str, Any]
    ) -> BaseModelOutputWithPooling:
        self.require_encoder(modality)
        counts = [1] * len(pixels) if counts is None else counts
        size = math.isqrt(pixels.shape[1:].numel() // 3)
        require_layout(size // self.config.vision_config.patch_size % self.config.scale_factor == 0, modality)
        output = self.run_tower(modality, as_tiles(pixels, sum(counts), (size, size), modality), options=options)
        features = [tiles.flatten(0, 1) for tiles in self.connector(output.last_hidden_state).split(counts)]
        return encoder_output(features, output)


class SmolForCausalLM(MultimodalForCausalLM):
    config_class: type[SmolConfig] = Idefics3Config
    backbone_class = SmolModel


class Smol2Model(SmolModel):
    config_class = SmolVLMConfig


class Smol2ForCausalLM(SmolForCausalLM):
    config_class = SmolVLMConfig
    backbone_class = Smol2Model
