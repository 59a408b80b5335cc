"""Putting a function of ours behind one model's "sdpa", and the one that most attention layers get."""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from .kernels import in_float32, is_emulated

TUNED_SDPA = "tuned_sdpa"


class ConfigView:
    """A config as an attention layer sees it: where that says "sdpa", this names another registered function."""

    def __init__(self, config: Any, sdpa: str) -> None:
        self.config, self.sdpa = config, sdpa

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "config":  # Copying asks for these before there is a config.
            raise AttributeError(name)
        return getattr(self.config, name)

    @property
    def _attn_implementation(self) -> str | None:
        chosen = self.config._attn_implementation
        return self.sdpa if chosen == "sdpa" else chosen


def route_sdpa(model: nn.Module, sdpa: str = TUNED_SDPA) -> None:
    """Give `sdpa` to the attention layers in `model` that have no function of ours yet."""
    for layer in model.modules():
        config = getattr(layer, "config", None)
        if hasattr(layer, "is_causal") and config is not None and not isinstance(config, ConfigView):
            layer.__dict__["config"] = ConfigView(config, sdpa)


def tuned_sdpa(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """transformers' SDPA function, but for two cases in which a CPU runs that several times slower than it need."""
    stock = AttentionInterface._global_mapping["sdpa"]
    if not query.is_cpu:
        return stock(module, query, key, value, mask, **kwargs)
    batch, heads, length, _ = query.shape
    if length == 1 and mask is None and kwargs.get("position_bias") is None:
        # The heads that share a key become the rows of one query, so that the cache is read once for all of them.
        rows = query.reshape(batch, key.shape[1], -1, query.shape[-1])
        options = {"dropout_p": kwargs.get("dropout", 0.0), "scale": kwargs.get("scaling")}
        return nn.functional.scaled_dot_product_attention(rows, key, value, **options).reshape(
            batch, 1, heads, -1
        ), None
    if is_emulated(query) and (query.requires_grad or key.requires_grad or value.requires_grad):
        return in_float32(lambda *tensors: stock(module, *tensors, **kwargs)[0], query, key, value, mask), None
    return stock(module, query, key, value, mask, **kwargs)


AttentionInterface.register(TUNED_SDPA, tuned_sdpa)
