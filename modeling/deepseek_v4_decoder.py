"""transformers' DeepSeek-V4 decoder with the two changes for pictures: their own routing, and spans seen whole."""

from typing import Any

import torch
from torch import nn
from transformers import Cache, DeepseekV4Model, DynamicCache
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.masking_utils import create_compression_mask, create_sliding_window_causal_mask
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RMSNorm
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import OutputRecorder, capture_outputs

from ..configs.deepseek_v4 import GROUP, DeepseekV4VisionConfig, Slot
from ..configs.errors import InputError
from .attention import ConfigView, route_sdpa
from .base import is_padding_mask
from .deepseek_v4_attention import SDPA_WITH_SINKS, AttentionWithSinks

# What the checkpoint stores in float32.
FLOAT32_WEIGHTS = ("attn_hc", "ffn_hc", "hc_head", "sinks", "position_bias", "e_score_correction_bias", "bias_vl")


class Router(nn.Module):
    """Picks each token's experts. For a picture's tokens, `bias_vl` replaces whatever decides for text."""

    def __init__(self, config: DeepseekV4VisionConfig) -> None:
        super().__init__()
        self.config, self.score = config, ACT2FN[config.scoring_func]
        self.weight = nn.Parameter(torch.empty(config.n_routed_experts, config.hidden_size))
        self.e_score_correction_bias, self.bias_vl = (
            nn.Buffer(torch.zeros(config.n_routed_experts, dtype=torch.float32)) for _ in range(2)
        )

    def forward(self, hidden: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The logits of all experts, and the weights and numbers of the chosen ones, for (tokens, width)."""
        logits = nn.functional.linear(hidden.float(), self.weight.float())
        scores = self.score(logits)
        chosen = self.choose(scores, ids.to(scores.device)[:, None])
        weights = scores.gather(1, chosen)
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20) * self.config.routed_scaling_factor
        return logits, weights.to(hidden.dtype), chosen

    def choose(self, scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        bias = torch.where(ids >= self.config.vocab_size, self.bias_vl, self.e_score_correction_bias)
        return (scores + bias).topk(self.config.num_experts_per_tok, sorted=False).indices


class ScoreRouter(Router):
    """Text goes by its scores, too. Only these routers' logits are recorded for the balance loss."""


class HashRouter(Router):
    """Text goes by a table of its ids."""

    def __init__(self, config: DeepseekV4VisionConfig) -> None:
        super().__init__(config)
        self.tid2eid = nn.Buffer(torch.zeros(config.vocab_size, config.num_experts_per_tok, dtype=torch.long))

    def choose(self, scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        in_picture = ids >= self.config.vocab_size
        return torch.where(in_picture, super().choose(scores, ids), self.tid2eid[ids.masked_fill(in_picture, 0)[:, 0]])


class RoutedByIds(nn.Module):
    """The experts of one of transformers' blocks, behind a router that gets the ids in every layer."""

    def __init__(self, block: Any, config: DeepseekV4VisionConfig) -> None:
        super().__init__()
        self.gate = HashRouter(config) if block.is_hash else ScoreRouter(config)
        self.experts, self.shared_experts = block.experts, block.shared_experts

    def forward(self, hidden: torch.Tensor, input_ids: torch.Tensor) -> torch.Tensor:
        tokens = hidden.flatten(0, 1)
        _, weights, chosen = self.gate(tokens, input_ids.flatten())
        return self.experts(tokens, chosen, weights).view_as(hidden) + self.shared_experts(hidden)


class DeepseekDecoder(AttentionWithSinks, DeepseekV4Model):
    config_class = DeepseekV4VisionConfig
    _can_record_outputs = DeepseekV4Model._can_record_outputs | {"router_logits": OutputRecorder(ScoreRouter)}
    _no_split_modules = [*DeepseekV4Model._no_split_modules, "DeepseekV4HyperHead"]
    _keep_in_fp32_modules_strict = FLOAT32_WEIGHTS

    def __init__(self, config: DeepseekV4VisionConfig) -> None:
        super().__init__(config)
        for layer in self.layers:
            layer.mlp = RoutedByIds(layer.mlp, config)
        for module in self.modules():
            if isinstance(module, DeepseekV4RMSNorm):  # They compute in float32 anyway, and are saved as they came.
                module.to(torch.get_default_dtype())
        route_sdpa(self, SDPA_WITH_SINKS)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Router):
            init.normal_(module.weight, std=self.config.initializer_range)
            for buffer in module.buffers():
                init.zeros_(buffer)

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: torch.Tensor,
        inputs_embeds: torch.Tensor,
        attention_mask: Any = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """A token's position is the number of real tokens before it. The compressor allows no other."""
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        length = input_ids.shape[1]
        slots = input_ids.to(inputs_embeds.device) - self.config.vocab_size
        has_pictures = length > 1 and bool((slots >= 0).any())
        masks = self.masks(inputs_embeds, attention_mask, cache, slots if has_pictures else None)
        positions = (masks["compression"][:, -length:] - 1).clamp(min=0)
        if has_pictures:
            _check_blocks(slots, positions)

        rotations = {kind: self.rotary_emb(inputs_embeds, positions, kind) for kind in ("main", "compress")}
        streams = inputs_embeds[:, :, None].repeat(1, 1, self.config.hc_mult, 1)
        shared = {"attention_mask": masks, "position_ids": positions, "position_embeddings": rotations}
        for layer in self.layers:
            streams = layer(streams, input_ids=input_ids, cache=cache, **shared, **kwargs)
        return MoeModelOutputWithPast(last_hidden_state=self.norm(self.hc_head(streams)), cache=cache)

    def masks(
        self, embeds: torch.Tensor, mask: Any, cache: Cache | None, slots: torch.Tensor | None = None
    ) -> dict[str, Any]:
        """The window's mask, opened within each span of `slots`, and the running count of real tokens."""
        if isinstance(mask, dict) and slots is None:
            return mask
        if mask is not None and not is_padding_mask(mask):
            raise InputError("DeepSeek-V4 builds its own attention masks. Pass the processor's `attention_mask`.")
        spans = None
        if slots is not None:
            opened, closed = (slots == Slot.START).cumsum(1), (slots == Slot.END).cumsum(1)
            spans = torch.where((opened > closed) | (slots == Slot.END), opened, -1)
            spans = nn.functional.pad(spans, (0 if cache is None else int(cache.get_seq_length()), 0), value=-1)
        config = ConfigView(self.config, SDPA_WITH_SINKS)
        arguments = {"config": config, "inputs_embeds": embeds, "attention_mask": mask, "cache": cache}
        compressed = [index for index, kind in enumerate(self.config.layer_types) if kind != "sliding_attention"]
        return {
            "sliding_attention": create_sliding_window_causal_mask(**arguments, block_sequence_ids=spans),
            "compression": create_compression_mask(**arguments, layer_idx=min(compressed, default=0)),
        }


def _check_blocks(slots: torch.Tensor, positions: torch.Tensor) -> None:
    starts = slots == Slot.START
    depth = starts.cumsum(1) - (slots == Slot.END).cumsum(1)
    cut = (depth[:, -1] != 0) | ((slots == Slot.IMAGE) & (depth != 1)).any(1)
    if cut.any():
        raise InputError(
            f"row {int(cut.nonzero()[0])}: a picture's tokens see each other in both directions, so they must run in "
            "one forward pass. Do not cut them, and do not use `prefill_chunk_size` with pictures."
        )
    shifted = (starts & (positions % GROUP != GROUP - 1)).any(1)
    if shifted.any():
        raise InputError(
            f"row {int(shifted.nonzero()[0])}: a picture's block was laid out for another place in the prompt. Give "
            "the processor the whole conversation, and pass its `attention_mask`."
        )
