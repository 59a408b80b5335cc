"""Multiplying in float32 on a CPU that has no instructions for half precision.

There bfloat16 matmuls take three times as long as float32 ones with AVX512, and eight times with AVX2. Their gradients
are slower still. So the weights stay as they are, and each matmul converts a block of them at a time.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import nn
from torch.nn import functional

from .switches import is_on

FEWEST_ROWS = 6  # With fewer, converting the weights costs more than it saves.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**18, 2**22  # In weights. A few rows gain from a block that stays in the cache.


@cache
def dtypes_without_onednn() -> frozenset[torch.dtype]:
    if not torch.backends.mkldnn.is_available():
        return frozenset()
    checks = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    return frozenset(dtype for dtype, name in checks.items() if not getattr(torch.ops.mkldnn, name)())


@cache
def emulated_dtypes() -> frozenset[torch.dtype]:
    """With any AVX512, oneDNN takes bfloat16, and emulates the instructions if they are missing."""
    lacks = torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu._is_avx512_bf16_supported()
    return dtypes_without_onednn() | ({torch.bfloat16} if lacks else set())


def widens(module: nn.Module, dtype: torch.dtype) -> bool:
    """Whether `module` multiplies CPU tensors of `dtype` in float32. The compiler makes its own choice."""
    return not torch.compiler.is_compiling() and is_on(module, "widened_matmul") and dtype in emulated_dtypes()


def in_float32(function: Callable[..., torch.Tensor], inputs: torch.Tensor, *others: object) -> torch.Tensor:
    """Call `function` with its tensors in float32, and return the result in the dtype of the first."""

    def widen(value: object) -> object:
        return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    with torch.autocast("cpu", enabled=False):
        return function(inputs.float(), *map(widen, others)).to(inputs.dtype)


def widened_linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    block_size = min(max(len(rows) * 2**13, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    step = max(-(-len(weight) // max(round(weight.numel() / block_size), 1)), 64)
    wide, blocks = rows.float(), (slice(start, start + step) for start in range(0, len(weight), step))
    with torch.autocast("cpu", enabled=False):
        parts = [
            functional.linear(wide, weight[block].float(), None if bias is None else bias[block].float()).to(rows)
            for block in blocks
        ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
