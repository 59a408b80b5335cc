"""Full-precision tensors from those of an FP8 or bitsandbytes checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from ..modeling.quantization.fp8 import SCALE_SUFFIXES
from ..utils.errors import InputError
from .tensors import LazyTensor

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

_REMEDY = "Name the unquantized model with `--base-model`."
_FOUR_BIT_STATES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")
_FOUR_BIT_TABLES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def dequantize(tensors: Mapping[str, LazyTensor], config: PreTrainedConfig) -> dict[str, LazyTensor]:
    """`tensors` with each quantized weight in the type that `config` names, and without its scales."""
    result, dtype = dict(tensors), config.dtype if isinstance(config.dtype, torch.dtype) else torch.bfloat16
    if packed := [name for name in tensors if name.endswith((".qweight", ".weight_packed", ".weight_scale"))]:
        raise InputError(f"`{packed[0]}` is in neither block FP8 nor bitsandbytes, and cannot be restored. {_REMEDY}")
    for name, weight in tensors.items():
        if not name.endswith(".weight"):
            continue
        module = name.removesuffix("weight")
        load: Callable[[], torch.Tensor]
        if four_bit := _take(result, f"{name}.", (*_FOUR_BIT_STATES, *_FOUR_BIT_TABLES)):
            state = _quant_state(four_bit)
            shape, load, is_exact = tuple(state.shape), partial(_from_four_bit, weight, four_bit), state.dtype == dtype
        elif eight_bit := _take(result, module, ("SCB", "weight_format")):
            shape, load, is_exact = weight.shape, partial(_from_eight_bit, weight, eight_bit["SCB"]), False
        elif weight.dtype.itemsize == 1 and (scales := _take(result, module.removesuffix("."), SCALE_SUFFIXES)):
            per_byte = 2 if weight.dtype == torch.int8 else 1  # A byte holds two FP4 values.
            shape = (*weight.shape[:-1], per_byte * weight.shape[-1])
            load = partial(_from_fp8, weight, *scales.values())
            is_exact = dtype == torch.bfloat16 and all(scale.dtype.itemsize == 1 for scale in scales.values())
        elif weight.dtype.itemsize == 1:
            raise InputError(f"`{name}` is quantized and has no scales. {_REMEDY}")
        else:
            continue
        result[name] = replace(weight, dtype=dtype, shape=shape, load=load, may_round=not is_exact)
    if left := [name for name, tensor in result.items() if tensor.dtype == torch.float8_e4m3fn]:  # Fused experts.
        raise InputError(f"`{left[0]}` is quantized in a form that cannot be restored. {_REMEDY}")
    return result


def _take(tensors: dict[str, LazyTensor], prefix: str, names: tuple[str, ...]) -> dict[str, LazyTensor]:
    return {name: tensors.pop(prefix + name) for name in names if prefix + name in tensors}


def _quant_state(parts: Mapping[str, LazyTensor]) -> "QuantState":
    from bitsandbytes.functional import QuantState

    return QuantState.from_dict({name: part.load() for name, part in parts.items()}, torch.device("cpu"))


def _from_four_bit(weight: LazyTensor, parts: Mapping[str, LazyTensor]) -> torch.Tensor:
    from bitsandbytes.functional import dequantize_4bit

    state = _quant_state(parts)
    return dequantize_4bit(weight.load(), state).reshape(state.shape)


def _from_eight_bit(weight: LazyTensor, largest: LazyTensor) -> torch.Tensor:
    from bitsandbytes.functional import int8_vectorwise_dequant

    return int8_vectorwise_dequant(weight.load(), largest.load())


def _from_fp8(weight: LazyTensor, scales: LazyTensor) -> torch.Tensor:
    # The result has the type of the scales. Scales stored as bytes are powers of two, which bfloat16 holds exactly.
    factors = scales.load() if scales.dtype == torch.uint8 else scales.load().float()
    return Fp8Dequantize(None).convert({"weight": weight.load(), "weight_scale_inv": factors})["weight"]  # type: ignore[return-value]
