"""Multiplying the one or few rows of a decoding step as plain dot products, on a CPU by AMD.

There oneDNN and MKL read the weights at a third to two thirds of the memory's speed, and dot products come near it. On
Intel's CPUs those libraries are the faster way.
"""

from functools import cache, lru_cache
from typing import Any

import torch
from torch import nn

from .switches import is_on
from .widened_matmul import dtypes_without_onednn

MOST_ROWS = {torch.float32: 4, torch.bfloat16: 2, torch.float16: 2}  # With more, dot products are the slower way.
_FEWEST_WEIGHTS, _LEAST_WIDTH = 2**18, 512  # Below these, the cost of each call or of each dot product outweighs.

# For each pair of a row and an embedding, this gives their dot product. It is the one operation that reaches torch's
# own kernel for those while oneDNN is on, and that can be turned off only for the whole process.
_DOTS: Any = getattr(torch.ops.aten, "_embedding_bag_per_sample_weights_backward", None)


def is_amd_with_mkl() -> bool:
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return "AMD" in name and torch.backends.mkl.is_available()


@cache
def _dotted_dtypes() -> frozenset[torch.dtype]:
    """Without oneDNN, torch takes dot products by itself."""
    if _DOTS is None or not is_amd_with_mkl() or torch.__version__ < "2.13":
        return frozenset()
    return frozenset(MOST_ROWS) - dtypes_without_onednn()


def takes_dot_products(module: nn.Module, weight: torch.Tensor) -> bool:
    large = weight.ndim == 2 and weight.numel() >= _FEWEST_WEIGHTS and weight.shape[1] >= _LEAST_WIDTH
    return large and is_on(module, "dot_products") and weight.dtype in _dotted_dtypes()


@lru_cache(64)
def _pairs(rows: int, outputs: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each output's number beside each row's, in an order that reads the weights once."""
    numbers = torch.arange(outputs * rows, device="cpu")
    return numbers // rows, numbers % rows


def dotted_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    outputs, width = weight.shape
    rows = inputs.reshape(-1, width).contiguous()
    # In float32 the dot product is MKL's, which is three times slower off a 16-byte boundary, as in a mapped file.
    aligned = weight.dtype != torch.float32 or (weight.data_ptr() | rows.data_ptr() | 4 * width) % 16 == 0
    if not (aligned and weight.is_contiguous()):
        return nn.functional.linear(inputs, weight, bias)
    count = rows.shape[0]
    of_weight, of_rows = _pairs(count, outputs)
    result = _DOTS.default(rows, weight, of_weight, of_rows, of_rows, 0)
    if count > 1:
        result = result.view(outputs, count).T.contiguous()
    result = result.view(*inputs.shape[:-1], outputs)
    return result if bias is None else result.add_(bias)
