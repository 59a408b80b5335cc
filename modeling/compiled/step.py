"""The decoding steps of one call of `generate`, run by `step.cpp`."""

import warnings
from collections.abc import Hashable
from ctypes import Structure, byref, c_int64, c_void_p
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import MultimodalMoeCausalLMOutputWithPast

from ..core.causal_lm import MultimodalForCausalLM
from ..layers.packing import is_padding_mask
from ..optimizations.switches import RECORDING_HOOKS, has_user_hooks
from .build import Unavailable, kernel
from .weights import KINDS, KernelWeights, fields, has_kernel

MAX_SEQUENCES = 64  # With more, a step is large matmuls, which torch runs well.
_SPARE_TOKENS = 256
_USED_INPUTS = {"input_ids", "attention_mask", "position_ids", "cache", "mm_token_type_ids"}
_INPUTS_WITHOUT_EFFECT = {"use_cache", "logits_to_keep", "return_dict"}
# How far the logits may be from the plain step's, relative to their norm. In 16 bits or with quantized weights the
# plain step rounds its activations, which the kernel does not.
_FLOAT32_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.25
# For each model, the layouts of its weights and cache with which the kernel has matched the plain step.
_VERIFIED: WeakKeyDictionary[MultimodalForCausalLM, set[Hashable]] = WeakKeyDictionary()


class _Step(Structure):
    _fields_ = fields(
        (c_int64, "batch length"),
        (c_void_p, "hidden cosines sines mask cache"),
        (c_int64, "cache_kind capacity"),
        (c_void_p, "logits"),
        (c_int64, "threads"),
    )


class KernelSteps:
    """Replaces the model after the prompt. It passes on to the model any call that the kernel cannot run.

    The cache remains a `DynamicCache`, but its tensors become views of one buffer that has room to grow.
    """

    def __init__(
        self,
        model: MultimodalForCausalLM,
        quantize_head: bool = True,
        warn: bool = True,
        max_sequences: int | None = None,
    ) -> None:
        self.model, self.quantize_head, self.warn = model, quantize_head, warn
        self.max_sequences = max_sequences or MAX_SEQUENCES
        self._buffer = torch.empty(0)
        self._views: tuple[torch.Tensor, ...] = ()
        self._is_verified = self._is_refused = False

    def __call__(self, **inputs: Any) -> MultimodalMoeCausalLMOutputWithPast:
        try:
            if (
                not self._is_refused
                and _is_decoding_step(inputs, self.max_sequences)
                and self._can_use(inputs["cache"], inputs["input_ids"])
            ):
                logits = self._run_kernel(inputs) if self._is_verified else self._run_and_verify(inputs)
                return MultimodalMoeCausalLMOutputWithPast(logits=logits, cache=inputs["cache"])
        except Unavailable as reason:
            self._is_refused = True
            if self.warn:
                warnings.warn(f"The model decodes without its compiled step: {reason}.", stacklevel=1)
        return self.model(**inputs)

    @cached_property
    def _weights(self) -> KernelWeights:
        """Checked and read for each call of `generate`, since modules, adapters and weights may have changed."""
        if not has_kernel(self.model):
            raise Unavailable("its decoder was replaced, reconfigured or moved off the CPU")
        if has_user_hooks([self.model], but=RECORDING_HOOKS):
            raise Unavailable("it has hooks")
        if self.model.training or torch.is_autocast_enabled("cpu"):
            raise Unavailable("it runs in training mode or under autocast")
        self._kernel = kernel()
        return KernelWeights(self.model, self.quantize_head)

    def _run_and_verify(self, inputs: dict[str, Any]) -> torch.Tensor:
        """Run the kernel. The first time that the model has this layout, compare its logits with the plain step's."""
        cache, layout = inputs["cache"], tuple(self._weights.layout)
        dtypes = {cache.layers[0].keys.dtype, *(dtype for dtype, _ in layout)}
        verified, key = _VERIFIED.setdefault(self.model, set()), (layout, cache.layers[0].keys.dtype)
        if key in verified:
            self._is_verified = True
            return self._run_kernel(inputs)

        expected = self.model(**inputs).logits.float()
        cache.crop(-1)
        logits = self._run_kernel(inputs)
        error = _relative_error(logits, expected)
        if not error <= (_FLOAT32_TOLERANCE if dtypes == {torch.float32} else _ROUNDED_TOLERANCE):
            cache.crop(-1)
            raise Unavailable(f"the logits of that step differ from the plain step's by {error:.1%}")
        verified.add(key)
        return logits

    def _run_kernel(self, inputs: dict[str, Any]) -> torch.Tensor:
        weights, backbone = self._weights, self.model.base_model
        cache, mask, batch = inputs["cache"], inputs.get("attention_mask"), len(inputs["input_ids"])
        hidden = (backbone.embed(inputs["input_ids"]).float() * weights.embedding_multiplier).contiguous()
        tables = backbone.get_decoder().rotary_emb(hidden, inputs["position_ids"])
        table_shapes = {(1, 1, weights.head_size), (batch, 1, weights.head_size)}
        if hidden.shape != (batch, 1, weights.width) or not {table.shape for table in tables} <= table_shapes:
            raise Unavailable("its embeddings or rotary tables have an unexpected shape")
        cosines, sines = (table.float().expand(batch, 1, weights.head_size).contiguous() for table in tables)
        mask = None if mask is None else mask.long().contiguous()
        logits = hidden.new_empty(batch, 1, weights.decoder.head.weight.rows)
        length = cache.get_seq_length() + 1
        self._make_room(cache, length)

        tensors = hidden, cosines, sines, mask, self._buffer
        pointers = (None if tensor is None else tensor.data_ptr() for tensor in tensors)
        cache_format = KINDS[self._buffer.dtype], self._buffer.shape[-2]
        step = _Step(batch, length, *pointers, *cache_format, logits.data_ptr(), torch.get_num_threads())
        self._kernel(byref(weights.decoder), byref(step))

        self._show(cache, length)
        scaling = getattr(self.model.config.get_text_config(), "logits_scaling", None)
        return logits if scaling is None else logits / scaling

    def _can_use(self, cache: Any, input_ids: torch.Tensor) -> bool:
        """Whether each layer of `cache` has the keys and values that the kernel expects."""
        if any(type(layer) is not DynamicLayer or layer.keys is None for layer in cache.layers):
            return False
        weights = self._weights
        shape = (len(input_ids), weights.key_heads, cache.get_seq_length(), weights.head_size)
        tensors = _tensors_of(cache)[: 1 if self._is_in_buffer(cache) else None]
        dtype = tensors[0].dtype
        fits = all(tensor.shape == shape and tensor.dtype == dtype and tensor.is_cpu for tensor in tensors)
        return fits and dtype in KINDS and dtype.is_floating_point and len(cache.layers) == weights.decoder.depth

    def _is_in_buffer(self, cache: DynamicCache) -> bool:
        return list(map(id, _tensors_of(cache))) == list(map(id, self._views))

    def _make_room(self, cache: Any, length: int) -> None:
        """Move the cache into a buffer with room for `length` tokens, unless it is in one.

        Pages that are never written take no memory, and each old tensor is freed as soon as it is copied.
        """
        if self._is_in_buffer(cache) and length <= self._buffer.shape[-2]:
            return
        batch, heads, _, head_size = cache.layers[0].keys.shape
        shape = 2 * len(cache.layers), batch, heads, 2 * length + _SPARE_TOKENS, head_size
        self._buffer = cache.layers[0].keys.new_empty(shape)
        for layer, (keys, values) in zip(cache.layers, self._buffer[..., : length - 1, :].split(2), strict=True):
            layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)

    def _show(self, cache: Any, length: int) -> None:
        """Point the cache at the first `length` tokens of the buffer."""
        self._views = self._buffer[..., :length, :].unbind()
        for layer, keys, values in zip(cache.layers, self._views[::2], self._views[1::2], strict=True):
            layer.keys, layer.values = keys, values


def _is_decoding_step(inputs: dict[str, Any], max_sequences: int) -> bool:
    """Whether the call adds one token to each sequence of an ordinary cache, and asks only for the logits."""
    ids, cache, mask = inputs.get("input_ids"), inputs.get("cache"), inputs.get("attention_mask")
    others = (
        value for name, value in inputs.items() if name not in _USED_INPUTS and name not in _INPUTS_WITHOUT_EFFECT
    )
    if any(torch.is_tensor(value) or value for value in others) or inputs.get("position_ids") is None:
        return False
    if ids is None or ids.shape[1] != 1 or len(ids) > max_sequences or type(cache) is not DynamicCache:
        return False
    if not (length := cache.get_seq_length()) or cache.offloading:
        return False
    return mask is None or (is_padding_mask(mask) and mask.shape == (len(ids), length + 1))


def _tensors_of(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _relative_error(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Leaves out what changes no probability: the mean of the logits, and tokens that an infinite bias bans."""
    both = torch.stack([logits, expected]).where(expected.isfinite(), 0)
    logits, expected = both - both.mean(-1, keepdim=True)
    return float((logits - expected).norm() / expected.norm())
