"""Pointers to a model's weights, in the structures that `step.cpp` declares. It checks no shape, so this file does."""

from ctypes import POINTER, Structure, c_double, c_int64, c_void_p
from math import ceil
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import nn

from ..core.causal_lm import MultimodalForCausalLM
from . import allowed
from .allowed import class_name, require_class, require_original, require_original_attention
from .build import Unavailable

KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3, torch.uint8: 4}  # `Kind` in `matmul.h`
_BLOCK, _SCALE_BLOCK, _INT8_LIMIT = 64, 256, 127
_PROJECTIONS = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"
_TENSORS = {"torch.Tensor", "torch.nn.parameter.Parameter"}
_TENSORS |= {"bitsandbytes.nn.modules.Int8Params", "bitsandbytes.nn.modules.Params4bit"}
_HEAD_ROWS_AT_ONCE = 1024


def fields(*groups: tuple[type, str]) -> list[tuple[str, type]]:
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
        (Linear, _PROJECTIONS),
        (Norm, "input_layernorm post_attention_layernorm q_norm k_norm"),
        (c_double, "scaling residual_multiplier"),
    )


class Decoder(Structure):
    _fields_ = fields((POINTER(Layer), "layers"), (c_int64, "depth head_size"), (Norm, "norm"), (Linear, "head"))


class _Int8Head(NamedTuple):
    checksum: bytes  # Of the weight that this is a copy of.
    rows: torch.Tensor
    scales: torch.Tensor


_INT8_HEADS: WeakKeyDictionary[nn.Module, _Int8Head] = WeakKeyDictionary()


def has_kernel(model: MultimodalForCausalLM) -> bool:
    """Whether the model is on the CPU and has a kind of decoder that `step.cpp` is written for."""
    config = model.config.get_text_config()
    is_sliding = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    is_known = class_name(model.get_decoder()) in allowed.DECODERS and config.hidden_act == "silu"
    return is_known and not is_sliding and model.device.type == "cpu"


class KernelWeights:
    """A model as `step.cpp` reads it. Raises `Unavailable` for any module or shape that the kernel would get wrong.

    `decoder` points into tensors that this object keeps alive. `layout` lists each tensor's dtype and shape.
    With `quantize_head`, a decoder that is quantized gets an 8-bit copy of its head.
    """

    def __init__(self, model: MultimodalForCausalLM, quantize_head: bool = True) -> None:
        self._tensors: list[torch.Tensor] = []
        self.layout: list[tuple[torch.dtype, tuple[int, ...]]] = []
        self.is_quantized = False
        decoder = model.base_model.get_decoder()
        require_original(model, "forward", "_score")
        require_original(model.base_model, "forward", "decode")
        require_class(decoder, allowed.DECODERS)

        config = decoder.config
        if not 0 < len(decoder.layers) == config.num_hidden_layers:
            raise Unavailable(f"it has {len(decoder.layers)} layers, but its config says {config.num_hidden_layers}")
        self.width, self.heads, self.key_heads = (
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
        )
        self.head_size = getattr(config, "head_dim", None) or self.width // self.heads
        if self.head_size % 2 or self.heads % self.key_heads:
            raise Unavailable("its attention heads have an unusual size or number")
        self.embedding_multiplier = decoder.embedding_multiplier if _is_from(decoder, "Granite") else 1

        layers = (Layer * len(decoder.layers))(
            *(self._layer(layer, index) for index, layer in enumerate(decoder.layers))
        )
        has_quantized_layers = self.is_quantized
        head = self._linear(model.lm_head, None, self.width)
        if quantize_head and has_quantized_layers and class_name(model.lm_head) == allowed.LINEAR:
            head.weight = self._int8_matrix(*_int8_copy(model.lm_head))
        self.decoder = Decoder(layers, len(layers), self.head_size, self._norm(decoder.norm, self.width), head)

    def _layer(self, layer: Any, index: int) -> Layer:
        require_class(layer, allowed.LAYERS)
        require_class(attention := layer.self_attn, allowed.ATTENTIONS)
        require_class(mlp := layer.mlp, allowed.MLPS)
        require_class(mlp.act_fn, allowed.ACTIVATIONS)
        require_original_attention(attention, attention.config._attn_implementation)
        settings = attention.layer_idx, attention.head_dim, attention.num_key_value_groups
        if settings != (index, self.head_size, self.heads // self.key_heads):
            raise Unavailable(f"the attention of layer {index} has another index or other heads than the config gives")
        if getattr(attention, "sliding_window", None) or (attention.training and attention.attention_dropout):
            raise Unavailable(f"the attention of layer {index} has a sliding window or dropout")

        width, queries, keys = self.width, self.heads * self.head_size, self.key_heads * self.head_size
        gate = self._linear(mlp.gate_proj, None, width)  # After pruning, each MLP has a width of its own.
        description = Layer(
            q_proj=self._linear(attention.q_proj, queries, width),
            k_proj=self._linear(attention.k_proj, keys, width),
            v_proj=self._linear(attention.v_proj, keys, width),
            o_proj=self._linear(attention.o_proj, width, queries),
            gate_proj=gate,
            up_proj=self._linear(mlp.up_proj, gate.weight.rows, width),
            down_proj=self._linear(mlp.down_proj, width, gate.weight.rows),
            input_layernorm=self._norm(layer.input_layernorm, width),
            post_attention_layernorm=self._norm(layer.post_attention_layernorm, width),
            scaling=float(attention.scaling),
            residual_multiplier=float(layer.residual_multiplier) if _is_from(layer, "Granite") else 1,
        )
        if _is_from(attention, "Qwen3"):
            description.q_norm = self._norm(attention.q_norm, self.head_size)
            description.k_norm = self._norm(attention.k_norm, self.head_size)
        return description

    def _norm(self, norm: Any, width: int) -> Norm:
        require_class(norm, allowed.NORMS)
        return Norm(self._pointer(norm.weight, (width,)), float(norm.variance_epsilon))

    def _linear(self, layer: Any, rows: int | None, columns: int) -> Linear:
        """A layer that must have this shape. With `rows` None it may have any number of outputs."""
        if (name := class_name(layer)) in allowed.LORA_LAYERS:
            return self._with_lora(layer, rows, columns)
        require_class(layer, (allowed.LINEAR, allowed.LINEAR_8BIT, allowed.LINEAR_4BIT))
        if name == allowed.LINEAR_4BIT:
            weight = self._4bit_matrix(layer.weight)
        elif name == allowed.LINEAR_8BIT:
            maxima = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
            if maxima is None or layer.weight.dtype != torch.int8:
                raise Unavailable("an 8-bit layer has weights that are not quantized")
            weight = self._int8_matrix(layer.weight, maxima / _INT8_LIMIT)
        else:
            weight = self._float_matrix(layer.weight)
        _require_shape((weight.rows, weight.columns), (weight.rows if rows is None else rows, columns))
        self.is_quantized |= name != allowed.LINEAR
        return Linear(weight, None if layer.bias is None else self._pointer(layer.bias, (weight.rows,)))

    def _with_lora(self, layer: Any, rows: int | None, columns: int) -> Linear:
        require_original(layer, "forward")
        linear = self._linear(layer.base_layer, rows, columns)
        names = [name for name in layer.active_adapters if name in layer.lora_A]
        if layer.merged or layer.disable_adapters or not names:  # The prompt's pass has unmerged a disabled adapter.
            return linear
        [name, *others] = names
        require_class(dropout := layer.lora_dropout[name], allowed.DROPOUTS)
        if dropout.training and getattr(dropout, "p", 0):
            raise Unavailable("its adapter is in training mode")
        lora_a = self._linear(layer.lora_A[name], None, columns)
        lora_b = self._linear(layer.lora_B[name], linear.weight.rows, lora_a.weight.rows)
        has_extras = any(half.bias or half.lora_a.rows for half in (lora_a, lora_b))
        if others or has_extras or name in layer.lora_variant or linear.lora_a.rows:
            raise Unavailable("it has several active adapters, or a variant of LoRA such as DoRA. Merge them")
        linear.lora_a, linear.lora_b, linear.lora_scaling = lora_a.weight, lora_b.weight, float(layer.scaling[name])
        return linear

    def _float_matrix(self, weight: torch.Tensor) -> Matrix:
        if weight.dtype not in KINDS or not weight.is_floating_point():
            raise Unavailable(f"a weight is in {weight.dtype}")
        shape = len(weight), weight.shape[-1]
        return Matrix(KINDS[weight.dtype], *shape, self._pointer(weight, shape, weight.dtype))

    def _int8_matrix(self, weight: torch.Tensor, scales: torch.Tensor) -> Matrix:
        shape = len(weight), weight.shape[-1]
        data = self._pointer(weight, shape, torch.int8)
        return Matrix(KINDS[torch.int8], *shape, data, self._pointer(scales, shape[:1]))

    def _4bit_matrix(self, weight: Any) -> Matrix:
        if (state := getattr(weight, "quant_state", None)) is None or getattr(state, "packing_format_for_cpu", False):
            raise Unavailable("a 4-bit layer is not in bitsandbytes' usual format")
        if state.blocksize != _BLOCK or (state.nested and state.state2.blocksize != _SCALE_BLOCK):
            raise Unavailable(f"its 4-bit blocks do not have {_BLOCK} weights each")
        rows, columns = state.shape
        blocks = ceil(rows * columns / _BLOCK)
        codes = self._pointer(weight.data.view(torch.uint8).flatten(), (ceil(rows * columns / 2),), torch.uint8)
        matrix = Matrix(KINDS[torch.uint8], rows, columns, codes, table=self._pointer(state.code, (16,)))
        if state.nested:
            matrix.scales = self._pointer(state.state2.absmax, (ceil(blocks / _SCALE_BLOCK),))
            matrix.scale_codes = self._pointer(state.absmax, (blocks,), torch.uint8)
            matrix.scale_table, matrix.offset = self._pointer(state.state2.code, (256,)), float(state.offset)
        else:
            matrix.scales = self._pointer(state.absmax, (blocks,))
        return matrix

    def _pointer(self, tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
        """The address of `tensor`, or of a copy if it is not contiguous and in `dtype`."""
        if class_name(tensor) not in _TENSORS or not tensor.is_cpu or tensor.layout != torch.strided:
            raise Unavailable("some weights are offloaded, sharded or in a custom format")
        tensor = tensor.data
        _require_shape(tuple(tensor.shape), shape)
        self.layout.append((tensor.dtype, shape))
        self._tensors.append(
            tensor if tensor.dtype == dtype and tensor.is_contiguous() else tensor.to(dtype).contiguous()
        )
        return self._tensors[-1].data_ptr()


def _is_from(module: nn.Module, family: str) -> bool:
    return type(module).__name__.startswith(family)


def _require_shape(shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected or 0 in shape:
        raise Unavailable(f"a weight has the shape {list(shape)} where the decoder needs {list(expected)}")


def _int8_copy(head: nn.Linear) -> tuple[torch.Tensor, torch.Tensor]:
    """The head's rows in 8 bits, and their scales.

    bitsandbytes does not quantize the head, which in a small model would then be most of what a step reads. An edit
    through `.data` leaves no trace on a tensor, so only a checksum of all bytes shows whether the copy is current.
    """
    weight = head.weight.data
    checksum = xxhash.xxh3_128(weight.contiguous().view(torch.uint8).numpy().data).digest()
    stored = _INT8_HEADS.get(head)
    if stored is None or stored.checksum != checksum or stored.rows.shape != weight.shape:
        rows, scales = (
            weight.new_empty(weight.shape, dtype=torch.int8),
            weight.new_empty(len(weight), dtype=torch.float32),
        )
        for start in range(0, len(weight), _HEAD_ROWS_AT_ONCE):
            part = slice(start, start + _HEAD_ROWS_AT_ONCE)
            scales[part] = weight[part].abs().amax(1).float().clamp(min=1e-30) / _INT8_LIMIT
            rows[part] = (weight[part] / scales[part, None]).round()
        stored = _INT8_HEADS[head] = _Int8Head(checksum, rows, scales)
    return stored.rows, stored.scales
