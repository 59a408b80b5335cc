"""The decoding steps of one call of `generate`, run by `step.cpp`."""

import warnings
from ctypes import Structure, byref, c_int64, c_void_p
from functools import cached_property
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import MultimodalMoeCausalLMOutputWithPast

from ..core.causal_lm import MultimodalForCausalLM
from ..layers.packing import is_padding_mask
from ..optimizations.switches import has_user_hooks
from .build import Unavailable, kernel
from .weights import KINDS, Weights, fields, has_kernel

MOST_SEQUENCES = 64  # With more, a step is ordinary matmuls.
_SPARE_TOKENS = 256
_READ = {"input_ids", "attention_mask", "position_ids", "cache", "mm_token_type_ids"}
_WITHOUT_EFFECT = {"use_cache", "logits_to_keep", "return_dict"}
_RECORDERS = "transformers.utils.output_capturing"  # Its hooks stay after a call that asked for hidden states.


class _Step(Structure):
    _fields_ = fields(
        (c_int64, "batch length"),
        (c_void_p, "hidden cosines sines mask cache"),
        (c_int64, "cache_kind capacity"),
        (c_void_p, "logits"),
        (c_int64, "threads"),
    )


class KernelSteps:
    """Stands in for the model after the prompt. Any call that is no plain step goes to the model itself.

    The cache stays a `DynamicCache` to everyone else, but its tensors become views of one with room to grow.
    """

    def __init__(self, model: MultimodalForCausalLM) -> None:
        self.model = model
        self._views: tuple[torch.Tensor, ...] = ()

    @cached_property
    def _weights(self) -> Weights | None:
        """Read anew for each call of `generate`, since adapters and weights may have changed."""
        model = self.model
        try:
            if not has_kernel(model):
                raise Unavailable("it has left the CPU")
            if has_user_hooks([model], but=_RECORDERS) or model.training or torch.is_autocast_enabled("cpu"):
                raise Unavailable("it has hooks, or runs in training mode or under autocast")
            self._run = kernel()
            return Weights(model)
        except Unavailable as reason:
            warnings.warn(f"The model decodes without its compiled step: {reason}.", stacklevel=1)
            return None

    def __call__(self, **inputs: Any) -> Any:
        if not self._is_step(inputs) or (weights := self._weights) is None:
            return self.model(**inputs)
        backbone, cache, mask = self.model.base_model, inputs["cache"], inputs.get("attention_mask")
        decoder, length = backbone.get_decoder(), cache.get_seq_length() + 1
        hidden = backbone.embed(inputs["input_ids"]).float() * getattr(decoder, "embedding_multiplier", 1)
        tables = decoder.rotary_emb(hidden, inputs["position_ids"])
        cosines, sines = (table.expand(len(hidden), 1, weights.decoder.head_size).contiguous() for table in tables)
        mask = None if mask is None else mask.long().contiguous()
        logits = hidden.new_empty(len(hidden), 1, weights.decoder.head.weight.rows)
        room = self._room_for(cache, length)

        places = (None if one is None else one.data_ptr() for one in (hidden, cosines, sines, mask, room))
        sizes = KINDS[room.dtype], room.shape[-2]
        step = _Step(len(hidden), length, *places, *sizes, logits.data_ptr(), torch.get_num_threads())
        self._run(byref(weights.decoder), byref(step))

        self._show(cache, room, length)
        scaling = getattr(decoder.config, "logits_scaling", None)
        return MultimodalMoeCausalLMOutputWithPast(logits=logits if scaling is None else logits / scaling, cache=cache)

    def _is_step(self, inputs: dict[str, Any]) -> bool:
        """The kernel checks no shape, so this does."""
        ids, cache, mask = inputs.get("input_ids"), inputs.get("cache"), inputs.get("attention_mask")
        others = (value for name, value in inputs.items() if name not in _READ and name not in _WITHOUT_EFFECT)
        if any(torch.is_tensor(value) or value for value in others) or inputs.get("position_ids") is None:
            return False
        if ids is None or ids.shape[1] != 1 or len(ids) > MOST_SEQUENCES or type(cache) is not DynamicCache:
            return False
        if not (length := cache.get_seq_length()) or cache.offloading:
            return False
        fits = mask is None or (is_padding_mask(mask) and mask.shape == (len(ids), length + 1))
        return fits and (self._holds(cache) or self._can_hold(cache, len(ids), length))

    def _holds(self, cache: DynamicCache) -> bool:
        return bool(self._views) and cache.layers[0].keys is self._views[0]  # type: ignore[union-attr]

    def _can_hold(self, cache: Any, batch: int, length: int) -> bool:
        layers = self.model.base_model.get_decoder().layers
        shape = (batch, layers[0].self_attn.config.num_key_value_heads, length, layers[0].self_attn.head_dim)
        return len(cache.layers) == len(layers) and all(
            type(one) is DynamicLayer and one.keys is not None and one.keys.shape == shape and one.keys.dtype in KINDS
            for one in cache.layers
        )

    def _room_for(self, cache: Any, length: int) -> torch.Tensor:
        """Pages that are never written take no memory. Each old tensor is freed as soon as it is copied."""
        if not self._holds(cache) or length > self._room.shape[-2]:
            first = cache.layers[0].keys
            room = first.new_empty(2 * len(cache.layers), *first.shape[:2], 2 * length + _SPARE_TOKENS, first.shape[-1])
            for layer, (keys, values) in zip(cache.layers, room[..., : length - 1, :].split(2), strict=True):
                layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)
            self._room: torch.Tensor = room
        return self._room

    def _show(self, cache: Any, room: torch.Tensor, length: int) -> None:
        self._views = room[..., :length, :].unbind()
        for layer, keys, values in zip(cache.layers, self._views[::2], self._views[1::2], strict=True):
            layer.keys, layer.values = keys, values
