"""LLaVA-OneVision: a SigLIP tower per tile or frame, a two-layer projector, and Qwen2."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from ...configs.llava_onevision import LlavaOnevisionConfig, Tiling
from ...utils.errors import InputError
from ..core.backbone import MultimodalModel
from ..core.causal_lm import MultimodalForCausalLM
from ..core.spans import MediaInputs, as_tiles, encoder_output, require_layout
from ..layers.encoder import make_mlp
from .vision import OneVisionNewline, OneVisionTower

# transformers' class takes these per call too, where its processor cannot follow them.
_CONFIG_ONLY = ("vision_feature_layer", "vision_feature_select_strategy", "vision_aspect_ratio")


class OneVisionModel(MultimodalModel):
    config_class = LlavaOnevisionConfig
    checkpoint_names = (
        (r"^language_model\.model\.", "^language_model."),
        (r"^vision_tower\.vision_model\.", "^vision_tower."),
        (r"image_newline(?!\.)", "image_newline.weight"),
    )
    layout_inputs = {
        "image": ("image_sizes", "image_num_tiles", "batch_num_images"),
        "video": ("video_num_frames", "image_sizes_videos"),
    }
    parts = {
        "language": ("language_model",),
        "vision": ("vision_tower",),
        "connector": ("multi_modal_projector", "image_newline"),
    }
    stop_tokens = ("<|im_end|>",)
    _keys_to_ignore_on_load_unexpected = [r"vision_tower\.head\."]

    def __init__(self, config: LlavaOnevisionConfig) -> None:
        super().__init__(config)
        if config.vision_config.model_type != "siglip_vision_model" or config.vision_feature_select_strategy != "full":
            raise InputError(
                "Only a SigLIP tower with `vision_feature_select_strategy='full'` is supported, as in the released "
                "checkpoints. Load this one with transformers' `LlavaOnevisionForConditionalGeneration`."
            )
        if config.loaded_modalities:
            self.vision_tower = OneVisionTower(config.vision_config, config.vision_feature_layer)
            width, bias = config.text_config.hidden_size, config.multimodal_projector_bias
            sizes = (config.vision_config.hidden_size * len(self.vision_tower.taps), width, width)
            self.multi_modal_projector = make_mlp(sizes, config.projector_hidden_act, "linear_", bias)
            self.image_newline = OneVisionNewline(width)
        self.language_model = AutoModel.from_config(config.text_config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, OneVisionNewline):
            init.normal_(module.weight, std=len(module.weight) ** -0.5)

    def take_media(self, kwargs: dict[str, Any]) -> MediaInputs:
        for name in _CONFIG_ONLY:
            if kwargs.pop(name, None) not in (None, getattr(self.config, name)):
                raise InputError(f"`{name}` cannot change per call. Pass it to `from_pretrained`.")
        return super().take_media(kwargs)

    def dummy_media(self, modality: str) -> dict[str, torch.Tensor]:
        size = self.config.geometry.tile_size
        tile, one = torch.zeros(1, 3, size, size), torch.tensor([1])
        if modality == "video":
            return {"pixel_values_videos": tile, "video_num_frames": one}
        return {"pixel_values": tile, "image_sizes": torch.tensor([[size, size]]), "image_num_tiles": one}

    @can_return_tuple
    def get_image_features(
        self,
        pixel_values: torch.Tensor,
        image_sizes: torch.Tensor | None = None,
        image_num_tiles: torch.Tensor | None = None,
        batch_num_images: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """One (tokens, width) tensor per image, in `pooler_output`.

        `pixel_values` is all images' tiles (tiles, 3, size, size), or transformers' padded form with a first axis
        for the image. `image_sizes` has each image's (height, width).
        """
        self.require_encoder("image")
        if image_sizes is None:
            raise InputError("`pixel_values` came without `image_sizes`. Pass the processor's whole output.")
        tilings = [self.config.geometry.tiling(*size) for size in torch.as_tensor(image_sizes).tolist()]
        if image_num_tiles is not None:
            tiled = [count > 1 for count in image_num_tiles.tolist()]
        elif batch_num_images is not None:
            tiled = [count == 1 for count in map(int, batch_num_images) for _ in range(count)]
        else:
            tiled = [True] * len(tilings)
        require_layout(len(tiled) == len(tilings), "image")
        counts = [1 + t.tiles[0] * t.tiles[1] if is_tiled else 1 for t, is_tiled in zip(tilings, tiled, strict=True)]
        if pixel_values.ndim == 5:
            require_layout(len(pixel_values) == len(counts), "image")
            pixel_values = torch.cat([tiles[:count] for tiles, count in zip(pixel_values, counts, strict=True)])

        output, maps = self._encode(pixel_values, counts, "image", kwargs)
        features = [self._lay_out(image_maps, tiling) for image_maps, tiling in zip(maps, tilings, strict=True)]
        return encoder_output(features, output)

    @can_return_tuple
    def get_video_features(
        self, pixel_values_videos: torch.Tensor, video_num_frames: torch.Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """One (tokens, width) tensor per video, in `pooler_output`.

        `pixel_values_videos` is all videos' frames (frames, 3 * size * size), or transformers' form for videos of
        one length (videos, frames, 3, size, size).
        """
        self.require_encoder("video")
        if pixel_values_videos.ndim == 5:
            counts = [pixel_values_videos.shape[1]] * len(pixel_values_videos)
            pixel_values_videos = pixel_values_videos.flatten(0, 1)
        else:
            counts = [] if video_num_frames is None else video_num_frames.tolist()
        output, maps = self._encode(pixel_values_videos, counts, "video", kwargs)
        side = self.config.geometry.pooled_side
        features = [self.image_newline(_resize(frames, (side, side)).flatten(0, 2)[None]) for frames in maps]
        return encoder_output(features, output)

    def _encode(
        self, pixels: torch.Tensor, counts: list[int], modality: str, options: dict[str, Any]
    ) -> tuple[BaseModelOutputWithPooling, list[torch.Tensor]]:
        """The tower's output, and per item its projected feature maps (tiles, side, side, width)."""
        size, side = self.config.geometry.tile_size, self.config.geometry.side
        output = self.run_tower(modality, as_tiles(pixels, sum(counts), (size, size), modality), options=options)
        return output, self.multi_modal_projector(output.last_hidden_state).unflatten(1, (side, side)).split(counts)

    def _lay_out(self, maps: torch.Tensor, tiling: Tiling) -> torch.Tensor:
        whole, tiles = maps[0].flatten(0, 1), maps[1:]
        if len(tiles) == 0:
            return self.image_newline(whole[None])
        joined = tiles.unflatten(0, tiling.tiles).transpose(1, 2).flatten(2, 3).flatten(0, 1)[tiling.content]
        if joined.shape[:2] != tiling.size:
            joined = _resize(joined[None], tiling.size)[0]
        rows = self.image_newline(joined)
        return torch.cat([whole.to(rows.device), rows])


def _resize(maps: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    """Bilinear resizing of (count, rows, columns, width)."""
    return nn.functional.interpolate(maps.permute(0, 3, 1, 2), size, mode="bilinear").permute(0, 2, 3, 1)


class OneVisionForCausalLM(MultimodalForCausalLM):
    config_class = LlavaOnevisionConfig
    backbone_class = OneVisionModel
    checkpoint_names = (
        (r"^language_model\.lm_head\.", "^lm_head."),
        *((rf"^{name}", f"^model.{name}") for names in OneVisionModel.parts.values() for name in names),
    )
