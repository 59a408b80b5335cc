"""MiniCPM-V, every version: a tower per view, a resampler, and the version's decoder."""

from collections.abc import Callable, Collection
from itertools import groupby
from typing import Any

import torch
from torch import nn
from transformers import AutoModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from ...configs.minicpm_v import NO_TIME, PLACEHOLDER, MiniCPMOConfig, MiniCPMVConfig, View
from ...utils.errors import InputError
from ..core.backbone import MAIN_INPUTS, MultimodalModel
from ..core.causal_lm import MultimodalForCausalLM
from ..core.spans import encoder_output, require_layout
from ..layers.encoder import Encoder
from .chat import ModelCardChat
from .resampler import Resampler, ResamplerAttention
from .vision import BucketTower, TimmTower

_OPENING_TAGS = ("<image>", "<slice>")
_TIMM_BLOCK_NAMES = {"norm1": "layer_norm1", "norm2": "layer_norm2"}
_TIMM_BLOCK_NAMES |= {"attn.qkv": "self_attn.qkv_proj", "attn.proj": "self_attn.out_proj"}


class ScaledEmbedding(nn.Embedding):
    """2.0 scales text embeddings, but not the vectors of an image."""

    def __init__(self, table: nn.Embedding, scale: float) -> None:
        super().__init__(table.num_embeddings, table.embedding_dim, table.padding_idx, _weight=table.weight)
        self.embed_scale = scale  # PEFT looks for this name when it adapts the table.

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return super().forward(input_ids) * self.embed_scale


class MiniCPMVModel(MultimodalModel):
    config_class = MiniCPMVConfig
    base_model_prefix = "llm"
    _no_split_modules = ["Resampler"]
    checkpoint_names = (
        (r"^vpm\.encoder\.layers\.", "^vpm.encoder.blocks."),
        (r"^vpm\.patch_embed\.proj\.", "^vpm.patch_embed."),
        (r"^vpm\.pos_embed(?!\.)", "^vpm.pos_embed.weight"),
        *((rf"^vpm\.blocks\.(\d+)\.{old}\.", rf"^vpm.blocks.\1.{new}.") for old, new in _TIMM_BLOCK_NAMES.items()),
    )
    layout_inputs = {"image": ("image_views", "image_num_views"), "video": ("video_views", "video_num_views")}
    parts = {"language": ("model",), "vision": ("vpm",), "connector": ("resampler",)}

    def __init__(self, config: MiniCPMVConfig) -> None:
        super().__init__(config)
        version = config.release.name
        self.model = AutoModel.from_config(config.text_config)
        if version == "2.0":
            self.model.embed_tokens = ScaledEmbedding(self.model.embed_tokens, config.scale_emb)
        if config.loaded_modalities:
            depth = config.vision_config.num_hidden_layers - config.drop_vision_last_layer
            if version == "2.0":
                self.vpm: Encoder = TimmTower(config.vision_config, depth)
            else:
                strip = version == "2.5"
                self.vpm = BucketTower(config.vision_config, depth, strip, padded=strip and config.batch_vision_input)
            self.resampler = Resampler(config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Resampler):
            init.normal_(module.query, std=0.02)
            init.normal_(module.proj, std=len(module.proj) ** -0.5)
            if module.pos_embed is not None:
                init.zeros_(module.pos_embed)
        elif isinstance(module, ResamplerAttention):
            init.xavier_uniform_(module.in_proj_weight)
            init.zeros_(module.in_proj_bias)

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        return self.config.release.stop_tokens

    def tokens_to_look_up(self) -> tuple[str, ...]:
        return (*self.stop_tokens, PLACEHOLDER, *_OPENING_TAGS)

    def placeholder_ids(self) -> dict[str, int]:
        if PLACEHOLDER not in self.token_ids:
            return {}
        return dict.fromkeys(self.config.supported_modalities, self.token_ids[PLACEHOLDER])

    def find_spans(self, input_ids: torch.Tensor, modalities: Collection[str]) -> torch.Tensor:
        """A span is a run of `<unk>` right after an opening tag. Elsewhere that token is text, or 2.0's padding."""
        known = all(token in self.token_ids for token in (PLACEHOLDER, *_OPENING_TAGS))
        if modalities and not known:
            raise InputError("the ids do not show where the media goes. Pass the processor's `mm_token_type_ids`.")
        if not known:
            return torch.zeros_like(input_ids)
        filler = input_ids == self.token_ids[PLACEHOLDER]
        columns = torch.arange(input_ids.shape[1], device=input_ids.device)
        before_run = input_ids.gather(1, (columns * ~filler).cummax(dim=1).values)
        opened = torch.isin(before_run, input_ids.new_tensor([self.token_ids[tag] for tag in _OPENING_TAGS]))
        return super().find_spans(input_ids, modalities) * opened

    def dummy_media(self, modality: str) -> dict[str, torch.Tensor]:
        return {
            MAIN_INPUTS[modality]: torch.zeros(1, 3 * self.config.vision_config.patch_size**2),
            f"{modality}_views": torch.tensor([View(rows=1, columns=1, span=0, time=NO_TIME, padded_length=1)]),
            f"{modality}_num_views": torch.tensor([1]),
        }

    @can_return_tuple
    def get_image_features(
        self,
        pixel_values: torch.Tensor,
        image_views: torch.Tensor | None = None,
        image_num_views: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """One (tokens, width) tensor per image, in `pooler_output`.

        `pixel_values` is all views' patches (patches, 3 * size * size), and `image_views` has a `View` per row.
        """
        return self._encode("image", pixel_values, image_views, image_num_views, kwargs)

    @property
    def get_video_features(self) -> Callable[..., BaseModelOutputWithPooling]:  # type: ignore[override]
        """Only the versions that take video have this method."""
        if not self.config.release.takes_video:
            raise AttributeError("get_video_features")
        return self._get_video_features

    @can_return_tuple
    def _get_video_features(
        self,
        pixel_values_videos: torch.Tensor,
        video_views: torch.Tensor | None = None,
        video_num_views: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """As `get_image_features`, with one tensor per video."""
        return self._encode("video", pixel_values_videos, video_views, video_num_views, kwargs)

    def _encode(
        self,
        modality: str,
        patches: torch.Tensor,
        table: torch.Tensor | None,
        counts: torch.Tensor | None,
        options: dict[str, Any],
    ) -> BaseModelOutputWithPooling:
        self.require_encoder(modality)
        size = self.config.vision_config.patch_size
        views = [] if table is None else [View(*row) for row in table.tolist()]
        expected = (sum(view.length for view in views), 3 * size * size)
        sizes = [] if counts is None else counts.tolist()
        require_layout(sum(sizes) == len(views) and getattr(patches, "shape", None) == expected, modality)
        owners = [item for item, count in enumerate(sizes) for _ in range(count)]
        runs = groupby(zip(owners, views, strict=True), key=lambda pair: (pair[0], pair[1].span))
        spans = [(owner, [view for _, view in run]) for (owner, _), run in runs]

        output = self.run_tower(modality, patches.view(-1, 3, size, size), views, options=options)
        vectors = self.resampler(output.last_hidden_state, [span for _, span in spans])
        per_item = vectors.split([len(list(run)) for _, run in groupby(owner for owner, _ in spans)])
        return encoder_output([item.flatten(0, 1) for item in per_item], output)


class MiniCPMVForCausalLM(ModelCardChat, MultimodalForCausalLM):
    config_class = MiniCPMVConfig
    backbone_class = MiniCPMVModel
    # With this name the decoder is `llm.model`, as in the authors' code, so their adapters' target patterns match.
    base_model_prefix = "llm"
    checkpoint_names = (
        (r"^llm\.lm_head\.", "^lm_head."),
        (r"^vpm\.", "^llm.vpm."),
        (r"^resampler\.", "^llm.resampler."),
    )


class MiniCPMOForCausalLM(MiniCPMVForCausalLM):
    """MiniCPM-o without its hearing and speech."""

    config_class = MiniCPMOConfig
    _keys_to_ignore_on_load_unexpected = [r"^apm\.", r"^audio_projection_layer\.", r"^tts\."]
