"""Describing a model's weights to `step.cpp`, where they lie. It has the same structures."""

from ctypes import POINTER, Structure, c_double, c_int64, c_void_p
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..core.causal_lm import MultimodalForCausalLM
from ..optimizations.overrides import stock_type
from .build import Unavailable

KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3, torch.uint8: 4}
_BLOCK, _SCALE_BLOCK, _INT8_LIMIT = 64, 256, 127
_LAYERS = {f"{name}DecoderLayer" for name in ("Llama", "Qwen2", "Qwen3", "Granite")}
_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
_NORMS, _HEAD_NORMS = ("input_layernorm", "post_attention_layernorm"), ("q_norm", "k_norm")
_HEAD_ROWS, _HEAD_SAMPLES = 1024, 4096
# For each head: a sample of its weight, which shows a change, and its rows in 8 bits with their scales.
_HEADS: WeakKeyDictionary[nn.Module, tuple[torch.Tensor, ...]] = WeakKeyDictionary()


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Matrix(Structure):
    _fields_ = fields(
        (c_int64, "kind rows columns"), (c_void_p, "data scales table scale_codes scale_table"), (c_double, "offset")
    )


class Linear(Structure):
    _fields_ = fields((Matrix, "weight"), (c_void_p, "bias"), (Matrix, "lora_a lora_b"), (c_double, "lora_scaling"))


class Norm(Structure):
    _fields_ = fields((c_void_p, "weight"), (c_double, "epsilon"))


class Layer(Structure):
    _fields_ = fields(
        (Linear, " ".join((*_ATTENTION, *_MLP))),
        (Norm, " ".join((*_NORMS, *_HEAD_NORMS))),
        (c_double, "scaling residual_multiplier"),
    )


class Decoder(Structure):
    _fields_ = fields((POINTER(Layer), "layers"), (c_int64, "depth head_size"), (Norm, "norm"), (Linear, "head"))


def has_kernel(model: MultimodalForCausalLM) -> bool:
    """Whether `step.cpp` is written for this kind of decoder, where it is."""
    config, decoder = model.config.get_text_config(), model.base_model.get_decoder()
    is_sliding = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    is_known = all(type(layer).__name__ in _LAYERS for layer in decoder.layers) and config.hidden_act == "silu"
    return is_known and not is_sliding and model.device.type == "cpu"


class Weights:
    """`decoder` points into tensors that live as long as this does."""

    def __init__(self, model: MultimodalForCausalLM) -> None:
        self._kept: list[torch.Tensor] = []
        self._is_quantized = False
        stock = model.base_model.get_decoder()
        layers = (Layer * len(stock.layers))(*map(self._layer, stock.layers))
        head = self._linear(model.lm_head)
        if self._is_quantized and stock_type(model.lm_head) is nn.Linear:
            head.weight = self._matrix(*_in_8_bits(model.lm_head))
        self.decoder = Decoder(layers, len(layers), stock.layers[0].self_attn.head_dim, self._norm(stock.norm), head)

    def _pointer(self, tensor: torch.Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
        if tensor is None:
            return None
        if type(tensor := tensor.data) is not torch.Tensor or not tensor.is_cpu:
            raise Unavailable("some weights are offloaded, sharded or in a format of their own")
        self._kept.append(tensor if tensor.dtype == dtype and tensor.is_contiguous() else tensor.to(dtype).contiguous())
        return self._kept[-1].data_ptr()

    def _layer(self, layer: Any) -> Layer:
        attention = layer.self_attn
        linears = [*(getattr(attention, name) for name in _ATTENTION), *(getattr(layer.mlp, name) for name in _MLP)]
        norms = [*(getattr(layer, name) for name in _NORMS), *(getattr(attention, name, None) for name in _HEAD_NORMS)]
        factors = attention.scaling, getattr(layer, "residual_multiplier", 1)
        return Layer(*map(self._linear, linears), *map(self._norm, norms), *factors)

    def _norm(self, norm: Any) -> Norm:
        if norm is not None and not type(norm).__name__.endswith("RMSNorm"):
            raise Unavailable(f"a norm is a {type(norm).__name__}")
        return Norm() if norm is None else Norm(self._pointer(norm.weight), norm.variance_epsilon)

    def _linear(self, layer: Any) -> Linear:
        if type(layer).__module__.startswith("peft.tuners.lora.") and hasattr(layer, "base_layer"):
            return self._with_lora(layer)
        if (kind := type(layer).__name__) == "Linear4bit":
            weight = self._in_4_bits(layer)
        elif kind == "Linear8bitLt" and layer.weight.dtype == torch.int8:
            largest = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
            weight = self._matrix(layer.weight, largest / _INT8_LIMIT)
        elif stock_type(layer) is nn.Linear and layer.weight.is_floating_point():
            weight = self._matrix(layer.weight)
        else:
            raise Unavailable(f"a layer is a {type(layer).__module__}.{kind}")
        self._is_quantized |= stock_type(layer) is not nn.Linear
        return Linear(weight, self._pointer(layer.bias))

    def _with_lora(self, layer: Any) -> Linear:
        linear = self._linear(layer.base_layer)
        names = [name for name in layer.active_adapters if name in layer.lora_A]
        if layer.merged or layer.disable_adapters or not names:  # The prompt's pass has unmerged a disabled one.
            return linear
        [name, *others] = names
        if others or name in layer.lora_variant or layer.lora_B[name].bias is not None or linear.lora_a.rows:
            raise Unavailable("it has several active adapters, or a variant of LoRA such as DoRA. Merge them")
        linear.lora_a, linear.lora_b = (self._matrix(half[name].weight) for half in (layer.lora_A, layer.lora_B))
        linear.lora_scaling = layer.scaling[name]
        return linear

    def _matrix(self, weight: torch.Tensor, scales: torch.Tensor | None = None) -> Matrix:
        if weight.dtype not in KINDS:
            raise Unavailable(f"a weight is in {weight.dtype}")
        return Matrix(KINDS[weight.dtype], *weight.shape, self._pointer(weight, weight.dtype), self._pointer(scales))

    def _in_4_bits(self, layer: Any) -> Matrix:
        state = layer.weight.quant_state
        if state.blocksize != _BLOCK or (state.nested and state.state2.blocksize != _SCALE_BLOCK):
            raise Unavailable(f"its 4-bit blocks are not of {_BLOCK} weights")
        codes = self._pointer(layer.weight.data.view(torch.uint8), torch.uint8)
        scales = self._pointer((state.state2 if state.nested else state).absmax)
        matrix = Matrix(KINDS[torch.uint8], *state.shape, codes, scales, self._pointer(state.code))
        if state.nested:
            matrix.scale_codes = self._pointer(state.absmax, torch.uint8)
            matrix.scale_table, matrix.offset = self._pointer(state.state2.code), float(state.offset)
        return matrix


def _in_8_bits(head: nn.Linear) -> tuple[torch.Tensor, ...]:
    """bitsandbytes leaves the head alone, and in a small model it would then be most of what a step reads."""
    weight = head.weight.data
    version = weight.new_tensor([0 if head.weight.is_inference() else head.weight._version], dtype=torch.float32)
    sample = torch.cat([weight.flatten()[:: (weight.numel() // _HEAD_SAMPLES) | 1].float(), version])
    if head not in _HEADS or not _HEADS[head][0].equal(sample) or _HEADS[head][1].shape != weight.shape:
        rounded, scales = torch.empty_like(weight, dtype=torch.int8), weight.new_empty(len(weight), dtype=torch.float32)
        for rows, place, scale in zip(*(one.split(_HEAD_ROWS) for one in (weight, rounded, scales)), strict=True):
            scale.copy_(rows.abs().amax(1).float().clamp(min=1e-30) / _INT8_LIMIT)
            place.copy_((rows / scale[:, None]).round())
        _HEADS[head] = sample, rounded, scales
    return _HEADS[head][1:]
