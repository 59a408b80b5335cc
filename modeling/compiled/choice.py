"""What `compile=True` does to a model, and what the commands do by default."""

import sys
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers import CompileConfig

from ..core.adapters import unwrap
from ..optimizations.widened_matmul import emulated_dtypes
from .build import Unavailable, compiler, kernel, run_compiler
from .step import KernelSteps
from .weights import KernelWeights, has_kernel

# The step multiplies in float32. With more sequences, a decoder that is wider is faster by bfloat16 instructions.
_NARROW_DECODER, _WIDE_SEQUENCES = 1024, 16


def compile_decoding(wrapped: Any) -> None:
    """Set up the C++ step or `torch.compile`. If neither can run, print why and leave the model as it is."""
    model = unwrap(wrapped)
    try:
        if wrapped is not model:
            raise Unavailable("its adapter has virtual tokens")
        if has_kernel(model):
            KernelWeights(model)
            kernel()
            model.compiled_steps = KernelSteps
        else:
            use_torch_compile(model)
    except Unavailable as reason:
        print(f"The model decodes without compiling: {reason}.", file=sys.stderr)


def compile_if_possible(model: Any) -> None:
    """Set up the C++ step where it can run, and say nothing where it cannot.

    No one has asked for it, so it must change no more than the rounding. A quantized model keeps its head as it is.
    """
    if unwrap(model) is model and has_kernel(model):
        with suppress(Unavailable):
            weights = KernelWeights(model, quantize_head=False)
            kernel()
            is_native = (
                model.dtype == torch.bfloat16 and model.dtype not in emulated_dtypes() and not weights.is_quantized
            )
            limit = _WIDE_SEQUENCES if is_native and weights.width > _NARROW_DECODER else None
            model.compiled_steps = partial(KernelSteps, quantize_head=False, warn=False, max_sequences=limit)


def use_torch_compile(model: Any) -> None:
    devices = {weight.device for weight in model.parameters()}
    if len(devices) > 1 or any(device.type == "meta" for device in devices):
        raise Unavailable("it is spread over several devices")
    if (quantizer := getattr(model, "hf_quantizer", None)) and not quantizer.is_compileable:
        raise Unavailable("`torch.compile` does not support its quantized layers")
    run_compiler(compiler(), "--version")
    # CUDA graphs would be recorded again for each length.
    settings: Any = CompileConfig(dynamic=True, mode="default")
    settings._compile_all_devices = True
    model.compile_options = {"cache_implementation": "static", "compile_config": settings}
    print(
        "The first reply waits for `torch.compile`, which can take minutes. Later runs reuse its code.", file=sys.stderr
    )
