"""Qwen2.5-Omni's thinker: a vision tower, an audio tower, and Qwen2 with time-aligned positions."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from ...configs.base import TOKEN_TYPES
from ...configs.qwen2_5_omni import Qwen2_5OmniConfig, Qwen2_5OmniThinkerConfig, audio_tokens, patch_times
from ...utils.errors import InputError
from ..core.backbone import MAIN_INPUTS, MultimodalModel
from ..core.causal_lm import MultimodalForCausalLM
from ..core.spans import MediaInputs, encoder_output, require_layout
from ..layers.packing import AttentionMask, is_padding_mask
from ..layers.tracing import require_all
from .audio import OmniAudioTower
from .decoder import OmniDecoder, next_positions
from .positions import MISSING_GRIDS, grid_positions, sequence_positions
from .vision import OmniVisionTower

_TOWERS = ("visual", "audio_tower")
_DECODER = rf"^model\.(?!language_model|{'|'.join(_TOWERS)})"  # Where a checkpoint of the thinker alone keeps it.
_BLOCK_NAMES = {
    "visual.blocks": {
        "norm1": "layer_norm1",
        "norm2": "layer_norm2",
        "attn.proj": "self_attn.out_proj",
        **{f"attn.{name}": f"self_attn.{name}_proj" for name in "qkv"},
    },
    "audio_tower.layers": {
        "self_attn_layer_norm": "layer_norm1",
        "final_layer_norm": "layer_norm2",
        **{name: f"mlp.{name}" for name in ("fc1", "fc2")},
    },
}


class OmniThinkerModel(MultimodalModel):
    config_class = Qwen2_5OmniThinkerConfig
    checkpoint_names = (
        *((rf"^thinker\.{name}\.", f"^{name}.") for name in ("model", *_TOWERS)),
        (_DECODER, "^language_model."),
        *(
            (rf"{blocks}\.(\d+)\.{old}\.", rf"{blocks}.\1.{new}.")
            for blocks, names in _BLOCK_NAMES.items()
            for old, new in names.items()
        ),
    )
    layout_inputs = {
        "image": ("image_grid_thw",),
        "video": ("video_grid_thw", "video_patch_times", "video_second_per_grid"),
        "audio": ("audio_num_frames", "feature_attention_mask"),
    }
    parts = {
        "language": ("language_model",),
        "vision": ("visual",),
        "audio": ("audio_tower",),
        "connector": ("visual.merger", "audio_tower.proj"),
    }
    stop_tokens = ("<|im_end|>",)
    _keys_to_ignore_on_load_unexpected = [r"\btalker\.", r"\btoken2wav\."]

    def __init__(self, config: Qwen2_5OmniThinkerConfig) -> None:
        super().__init__(config)
        if {"image", "video"} & set(config.loaded_modalities):
            self.visual = OmniVisionTower(config.vision_config)
        if "audio" in config.loaded_modalities:
            self.audio_tower = OmniAudioTower(config.audio_config)
        self.language_model = OmniDecoder(config.text_config)
        self.post_init()

    @classmethod
    def media_input_names(cls) -> list[str]:
        # transformers' class needs this flag. Here the token types show which videos have audio.
        return [*super().media_input_names(), "use_audio_in_video"]

    def dummy_media(self, modality: str) -> dict[str, torch.Tensor]:
        if modality == "audio":
            mel = torch.zeros(4, self.config.audio_config.num_mel_bins)
            return {"input_features": mel, "audio_num_frames": torch.tensor([len(mel)])}
        side = self.config.vision_config.spatial_merge_size
        patches = torch.zeros(side**2, 3 * math.prod(self.visual.patch_shape))
        return {MAIN_INPUTS[modality]: patches, f"{modality}_grid_thw": torch.tensor([[1, side, side]])}

    @can_return_tuple
    def get_image_features(
        self, pixel_values: torch.Tensor, image_grid_thw: torch.Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """One (tokens, width) tensor per image, in `pooler_output`. The inputs are those of transformers."""
        return self._encode_frames("image", pixel_values, image_grid_thw, kwargs)

    @can_return_tuple
    def get_video_features(
        self, pixel_values_videos: torch.Tensor, video_grid_thw: torch.Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """As `get_image_features`, with one tensor per video."""
        return self._encode_frames("video", pixel_values_videos, video_grid_thw, kwargs)

    @can_return_tuple
    def get_audio_features(
        self,
        input_features: torch.Tensor,
        feature_attention_mask: torch.Tensor | None = None,
        audio_num_frames: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """One (tokens, width) tensor per audio clip or video track, in `pooler_output`.

        `input_features` is all audio clips' mel frames (frames, bins), or transformers' padded (clips, bins, frames).
        """
        self.require_encoder("audio")
        if feature_attention_mask is not None:
            audio_num_frames = feature_attention_mask.sum(-1)
            input_features = input_features.mT[feature_attention_mask.bool()]
        clips = [] if audio_num_frames is None else audio_num_frames.tolist()
        require_layout(input_features.shape == (sum(clips), self.config.audio_config.num_mel_bins), "audio")
        if not all(map(audio_tokens, clips)):
            raise InputError("an audio clip is too short for one token. Pass more than 20 ms.")
        output = self.run_tower("audio", input_features, clips, options=kwargs)
        return encoder_output(output.pooler_output.split([audio_tokens(frames) for frames in clips]), output)

    def _encode_frames(
        self, modality: str, patches: torch.Tensor, grid: torch.Tensor | None, options: dict[str, Any]
    ) -> BaseModelOutputWithPooling:
        self.require_encoder(modality)
        grids = [] if grid is None else grid.tolist()
        sizes = list(map(math.prod, grids))
        require_layout(patches.shape == (sum(sizes), 3 * math.prod(self.visual.patch_shape)), modality)
        frames = [(rows, columns) for time, rows, columns in grids for _ in range(time)]
        output = self.run_tower(modality, patches, frames, options=options)
        cell = self.config.vision_config.spatial_merge_size**2
        return encoder_output(output.pooler_output.split([size // cell for size in sizes]), output)

    def get_position_ids(
        self, token_types: torch.Tensor, attention_mask: AttentionMask, media: MediaInputs, cache: Cache | None
    ) -> torch.Tensor:
        """(3, batch, length). Padding repeats the position before it."""
        batch_size, length = token_types.shape
        cached = 0 if cache is None else int(cache.get_seq_length())
        real = token_types.new_ones(batch_size, cached + length, dtype=torch.bool)
        if is_padding_mask(attention_mask):
            real = attention_mask.to(real)
        starts = None if cache is None else next_positions(cache, batch_size)
        starts = real[:, :-length].sum(-1) if starts is None else starts.to(real.device)
        if "image_grid_thw" not in media and "video_grid_thw" not in media:  # Text and audio count up on all axes.
            require_all((token_types == 0) | (token_types == TOKEN_TYPES["audio"]), MISSING_GRIDS)
            return (starts[:, None] + real[:, -length:].cumsum(-1) - 1).clamp(min=0).repeat(3, 1, 1)

        grids = {TOKEN_TYPES[modality]: self._grids(modality, media) for modality in ("image", "video")}
        positions = []
        for types, kept, start in zip(token_types.cpu(), real[:, -length:].cpu(), starts.tolist(), strict=True):
            before = torch.full((1, 3), max(start - 1, 0))
            positions.append(torch.cat([before, sequence_positions(types[kept], start, grids)])[kept.cumsum(0)])
        if any(next(remaining, None) is not None for remaining in grids.values()):
            raise InputError("`image_grid_thw` or `video_grid_thw` has an item without placeholders. Leave it out.")
        return torch.stack(positions).permute(2, 0, 1).to(token_types.device)

    def _grids(self, modality: str, media: MediaInputs) -> Iterator[torch.Tensor]:
        side, done = self.config.vision_config.spatial_merge_size, 0
        for index, grid in enumerate(media.get(f"{modality}_grid_thw", ())):
            patches, rows, columns = grid.tolist()
            if modality == "image":
                times = torch.zeros(patches, dtype=torch.long)
            elif "video_patch_times" in media:
                times = media["video_patch_times"][done : done + patches]
            elif "video_second_per_grid" in media:
                times = patch_times(patches, media["video_second_per_grid"][index], self.config.position_id_per_seconds)
            else:
                raise InputError("the video came without its times. Pass the processor's whole output.")
            done += patches
            yield grid_positions(times, rows // side, columns // side)

    def check_position_ids(self, position_ids: torch.Tensor, modalities: Collection[str]) -> None:
        if position_ids.ndim == 2 and {"image", "video"} & set(modalities):
            raise InputError("images and videos need positions on three axes. Leave `position_ids` out.")


class OmniModel(OmniThinkerModel):
    config_class = Qwen2_5OmniConfig


class OmniThinkerForCausalLM(MultimodalForCausalLM):
    config_class = Qwen2_5OmniThinkerConfig
    backbone_class = OmniThinkerModel
    checkpoint_names = (
        (r"^thinker\.lm_head\.", "^lm_head."),
        (_DECODER, "^model.model."),
        *((rf"^{name}\.", f"^model.{name}.") for name in (*_TOWERS, "thinker")),
    )

    def generate(self, *args: Any, return_audio: bool | None = None, **kwargs: Any) -> Any:
        """This also takes the keywords that ask transformers' class for text, such as `thinker_do_sample`."""
        if return_audio or kwargs.pop("generation_mode", None) not in (None, "text"):
            raise InputError(
                "`return_audio` needs the talker, and this is the thinker alone. For speech, load the checkpoint with "
                "`AutoModelForTextToWaveform`."
            )
        kwargs |= {
            name.removeprefix("thinker_"): kwargs.pop(name) for name in list(kwargs) if name.startswith("thinker_")
        }
        return super().generate(*args, **kwargs)


class OmniForCausalLM(OmniThinkerForCausalLM):
    """The thinker of a full checkpoint. Its talker is never allocated."""

    config_class = Qwen2_5OmniConfig
    backbone_class = OmniModel
