"""The attention function that sends a layer's call to `widened_matmul` or `onednn_attention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from ..layers.attention import route_sdpa
from . import onednn_attention, widened_matmul

_NAME = "cpu_sdpa"
_LEFT_TO_SDPA = ("dropout", "softcap", "output_attentions")


def cpu_sdpa(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """transformers' SDPA function, by the fastest kernel that `module` may use."""
    stock: Callable[..., tuple[torch.Tensor, None]] = AttentionInterface()["sdpa"]
    states = query, key, value
    # Only the backward pass is slow in an emulated dtype.
    if query.is_cpu and widened_matmul.widens(module, query.dtype) and any(tensor.requires_grad for tensor in states):
        widened = widened_matmul.in_float32(lambda *wide: stock(module, *wide, **kwargs)[0], *states, attention_mask)
        return widened, None
    is_plain = kwargs.get("position_bias") is None and not any(map(kwargs.get, _LEFT_TO_SDPA))
    if is_plain and onednn_attention.takes_attention(module, states, attention_mask):
        scaling = kwargs.get("scaling") or query.shape[-1] ** -0.5
        is_causal = module.is_causal if kwargs.get("is_causal") is None else kwargs["is_causal"]
        return onednn_attention.onednn_attention(*states, attention_mask, scaling, bool(is_causal)), None
    return stock(module, *states, attention_mask, **kwargs)


def choose_attention(module: nn.Module) -> None:
    if widened_matmul.emulated_dtypes() or onednn_attention.is_faster():
        route_sdpa(module, _NAME)


AttentionInterface.register(_NAME, cpu_sdpa)
