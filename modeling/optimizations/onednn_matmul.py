"""Multiplying float32 with oneDNN, on a CPU by AMD that has AVX512.

torch gives float32 to MKL, which reaches less than half of oneDNN's speed there.
"""

from functools import cache

import torch
from torch import nn

from .switches import is_on

_FEWEST_WEIGHTS = 2**18  # Below this, the overhead of a call outweighs the gain.


@cache
def is_faster() -> bool:
    has_onednn = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    is_amd_with_mkl = "AMD" in name and torch.backends.mkl.is_available()
    return has_onednn and is_amd_with_mkl and torch.backends.cpu.get_cpu_capability() == "AVX512"


def takes_onednn(module: nn.Module, weight: torch.Tensor) -> bool:
    large = weight.ndim == 2 and weight.numel() >= _FEWEST_WEIGHTS
    return large and weight.dtype == torch.float32 and is_on(module, "onednn_matmul") and is_faster()


def onednn_linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    dense = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, dense, bias if bias is None else bias.contiguous(), "none", [], "")
