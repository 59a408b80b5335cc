"""In a decoding step on a CPU, the heads that share a key become the rows of one query.

The cache is then read once for all of them, and not once for each.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from ..layers.attention import route_sdpa
from ..layers.packing import AttentionMask
from .switches import is_on
from .widened_matmul import in_float32, widens

TUNED_SDPA = "tuned_sdpa"


def tune_attention(module: nn.Module) -> None:
    route_sdpa(module, TUNED_SDPA)


def tuned_sdpa(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: AttentionMask, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """transformers' SDPA function, but for two cases in which a CPU runs that several times slower than it need."""
    stock: Callable[..., Any] = AttentionInterface()["sdpa"]
    if not query.is_cpu:
        return stock(module, query, key, value, mask, **kwargs)
    batch, heads, length, _ = query.shape
    if length == 1 and mask is None and kwargs.get("position_bias") is None and is_on(module, "folded_query"):
        rows = query.reshape(batch, key.shape[1], -1, query.shape[-1])
        options = {"dropout_p": kwargs.get("dropout", 0.0), "scale": kwargs.get("scaling")}
        output = nn.functional.scaled_dot_product_attention(rows, key, value, **options)
        return output.reshape(batch, 1, heads, -1), None
    if widens(module, query.dtype) and (query.requires_grad or key.requires_grad or value.requires_grad):
        return in_float32(lambda *tensors: stock(module, *tensors, **kwargs)[0], query, key, value, mask), None
    return stock(module, query, key, value, mask, **kwargs)


AttentionInterface.register(TUNED_SDPA, tuned_sdpa)
