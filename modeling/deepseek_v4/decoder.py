"""transformers' DeepSeek-V4 decoder with the two changes: images have their own routing and attend both ways."""

from typing import Any

import torch
from torch import nn
from transformers import Cache, DeepseekV4Model, DynamicCache, DynamicLayer
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.masking_utils import create_compression_mask, create_sliding_window_causal_mask
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4GroupedLinear, DeepseekV4RMSNorm
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import OutputRecorder, capture_outputs

from ...configs.deepseek_v4 import GROUP, BlockToken, DeepseekV4VisionConfig
from ...utils.errors import InputError
from ..layers.attention import ConfigView, route_sdpa
from ..layers.hooks import mark_as_ours
from ..layers.packing import AttentionMask, is_padding_mask
from ..layers.tracing import require_all
from ..quantization.fp8 import method_of
from .attention import SDPA_WITH_SINKS, AttentionWithSinks

# What the checkpoint stores in float32.
FLOAT32_WEIGHTS = ("attn_hc", "ffn_hc", "hc_head", "sinks", "position_bias", "e_score_correction_bias", "bias_vl")
NO_VIRTUAL_TOKENS = (
    "DeepSeek-V4 picks experts by token id, so embeddings are not enough, and it takes only a cache made with its "
    "config. Pass `input_ids`. Instead of prompt tuning, p-tuning or prefix tuning, use LoRA."
)


class Router(nn.Module):
    """Picks each token's experts. For an image's tokens, `bias_vl` replaces the bias or the table of text."""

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
        top_k_index = self.choose(scores, ids.to(scores.device)[:, None])
        weights = scores.gather(1, top_k_index)
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20) * self.config.routed_scaling_factor
        return logits, weights.to(hidden.dtype), top_k_index

    def choose(self, scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        bias = torch.where(ids >= self.config.vocab_size, self.bias_vl, self.e_score_correction_bias)
        return (scores + bias).topk(self.config.num_experts_per_tok, sorted=False).indices


class ScoreRouter(Router):
    """Routes text by its scores, too. Only these routers' logits are recorded for the balance loss."""


class HashRouter(Router):
    """Routes text by a table of token ids."""

    def __init__(self, config: DeepseekV4VisionConfig) -> None:
        super().__init__(config)
        self.tid2eid = nn.Buffer(torch.zeros(config.vocab_size, config.num_experts_per_tok, dtype=torch.long))

    def choose(self, scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        in_image = ids >= self.config.vocab_size
        return torch.where(in_image, super().choose(scores, ids), self.tid2eid[ids.masked_fill(in_image, 0)[:, 0]])


class RoutedByIds(nn.Module):
    """The experts of one of transformers' blocks, behind a router that gets the ids in every layer."""

    def __init__(self, block: Any, config: DeepseekV4VisionConfig) -> None:
        super().__init__()
        self.gate = HashRouter(config) if block.is_hash else ScoreRouter(config)
        self.experts, self.shared_experts = block.experts, block.shared_experts

    def forward(self, hidden: torch.Tensor, input_ids: torch.Tensor) -> torch.Tensor:
        tokens = hidden.flatten(0, 1)
        _, weights, top_k_index = self.gate(tokens, input_ids.flatten())
        return self.experts(tokens, top_k_index, weights).view_as(hidden) + self.shared_experts(hidden)


class GroupedProjection(nn.Module):
    """transformers' grouped layer, which is no `nn.Linear` here, so that PEFT's "all-linear" passes over it."""

    forward = DeepseekV4GroupedLinear.forward

    def __init__(self, grouped: DeepseekV4GroupedLinear) -> None:
        super().__init__()
        self.weight, self.n_groups = grouped.weight, grouped.n_groups


class DeepseekDecoder(AttentionWithSinks, DeepseekV4Model):
    config_class = DeepseekV4VisionConfig
    _can_record_outputs = DeepseekV4Model._can_record_outputs | {"router_logits": OutputRecorder(ScoreRouter)}
    _no_split_modules = [*DeepseekV4Model._no_split_modules, "DeepseekV4HyperHead"]
    _keep_in_fp32_modules_strict = list(FLOAT32_WEIGHTS)

    def __init__(self, config: DeepseekV4VisionConfig) -> None:
        super().__init__(config)
        stored = getattr(config, "quantization_config", None)
        stays_fp8 = method_of(stored) == "fp8" and not getattr(stored, "dequantize", False)
        layer: Any
        for layer in self.layers:
            layer.mlp = RoutedByIds(layer.mlp, config)
            if not stays_fp8:  # That quantizer knows the layer by its class.
                layer.self_attn.o_a_proj = GroupedProjection(layer.self_attn.o_a_proj)
        self.embed_tokens.register_forward_pre_hook(_refuse_image_ids)
        for module in self.modules():
            if isinstance(module, DeepseekV4RMSNorm):  # They compute in float32 anyway, and are saved as they came.
                module.to(torch.get_default_dtype())
            route_sdpa(module, SDPA_WITH_SINKS)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Router | GroupedProjection):
            init.normal_(module.weight, std=self.config.initializer_range)
            for buffer in module.buffers():
                init.zeros_(buffer)

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: torch.Tensor,
        inputs_embeds: torch.Tensor,
        attention_mask: AttentionMask = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        has_images: bool = False,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """A token's position is the number of real tokens before it. The compressor allows no other."""
        if cache is not None and any(type(layer) is DynamicLayer for layer in cache.layers):
            raise InputError(NO_VIRTUAL_TOKENS)
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        length = input_ids.shape[1]
        slots = input_ids.to(inputs_embeds.device) - self.config.vocab_size
        masks = self.masks(inputs_embeds, attention_mask, cache, slots if has_images else None)
        positions = (masks["compression"][:, -length:] - 1).clamp(min=0)
        if has_images:
            _check_blocks(slots, positions)

        rotations = {kind: self.rotary_emb(inputs_embeds, positions, kind) for kind in ("main", "compress")}
        streams = inputs_embeds[:, :, None].repeat(1, 1, self.config.hc_mult, 1)
        shared = {"attention_mask": masks, "position_ids": positions, "position_embeddings": rotations}
        for layer in self.layers:
            streams = layer(streams, input_ids=input_ids, cache=cache, **shared, **kwargs)
        return MoeModelOutputWithPast(last_hidden_state=self.norm(self.hc_head(streams)), cache=cache)

    def masks(
        self, embeds: torch.Tensor, mask: AttentionMask, cache: Cache | None, slots: torch.Tensor | None = None
    ) -> dict[str, Any]:
        """The window's mask, opened within each span of `slots`, and the running count of real tokens."""
        if isinstance(mask, dict) and slots is None:
            return mask
        if mask is not None and not is_padding_mask(mask):
            raise InputError("DeepSeek-V4 builds its own attention masks. Pass the processor's `attention_mask`.")
        spans = None
        if slots is not None:
            opened, closed = (slots == BlockToken.START).cumsum(1), (slots == BlockToken.END).cumsum(1)
            spans = torch.where((opened > closed) | (slots == BlockToken.END), opened, -1)
            spans = nn.functional.pad(spans, (0 if cache is None else int(cache.get_seq_length()), 0), value=-1)
        config = ConfigView(self.config, SDPA_WITH_SINKS)
        arguments: dict[str, Any] = {"config": config, "inputs_embeds": embeds, "attention_mask": mask, "cache": cache}
        compressed = [index for index, kind in enumerate(self.config.layer_types or ()) if kind != "sliding_attention"]
        return {
            "sliding_attention": create_sliding_window_causal_mask(**arguments, block_sequence_ids=spans),
            "compression": create_compression_mask(**arguments, layer_idx=min(compressed, default=0)),
        }


@mark_as_ours
def _refuse_image_ids(embeddings: nn.Embedding, args: tuple[torch.Tensor, ...]) -> None:
    """PEFT embeds the prompt itself when it adds virtual tokens."""
    if args and args[0].ndim == 2 and args[0].shape[1] > 1:
        require_all(args[0] < embeddings.num_embeddings, NO_VIRTUAL_TOKENS)


def _check_blocks(slots: torch.Tensor, positions: torch.Tensor) -> None:
    starts = slots == BlockToken.START
    depth = starts.cumsum(1) - (slots == BlockToken.END).cumsum(1)
    cut = (depth[:, -1] != 0) | ((slots == BlockToken.IMAGE) & (depth != 1)).any(1)
    if cut.any():
        raise InputError(
            f"sequence {int(cut.nonzero()[0])}: an image's tokens see each other in both directions, so they must "
            "run in one forward pass. Do not cut them, and do not use `prefill_chunk_size` with images."
        )
    shifted = (starts & (positions % GROUP != GROUP - 1)).any(1)
    if shifted.any():
        raise InputError(
            f"sequence {int(shifted.nonzero()[0])}: an image's block was laid out for another place in the prompt. "
            "Give the processor the whole conversation, and pass its `attention_mask`."
        )
