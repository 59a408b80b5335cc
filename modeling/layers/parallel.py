"""Keeping distributed processes synchronized when their batches use different parts of the model."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import distributed, nn
from transformers.integrations import is_fsdp_managed_module
from transformers.modeling_layers import GradientCheckpointingLayer


def has_peers() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def is_sharded(model: nn.Module) -> bool:
    """Whether running a part of `model` may wait for other processes to run it too."""
    return has_peers() and any(map(is_fsdp_managed_module, model.modules()))


def reentrant_parameters(roots: Iterable[nn.Module]) -> set[nn.Parameter]:
    """The parameters under `roots` that reentrant checkpointing reaches in a backward pass of its own."""
    layers = (module for root in roots for module in root.modules() if _is_reentrant(module))
    return {parameter for layer in layers for parameter in layer.parameters()}


def _is_reentrant(module: nn.Module) -> bool:
    if not (isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing and module.training):
        return False
    # transformers keeps the kind of checkpointing nowhere else.
    return getattr(module._gradient_checkpointing_func, "keywords", {}).get("use_reentrant", False)


def attach_to_graph(hidden: torch.Tensor, sources: Sequence[torch.Tensor], zeros: bool) -> torch.Tensor:
    """`hidden`, such that a backward pass through it reaches `sources`.

    With `zeros` they get a gradient of zero. Otherwise they get none, which is free and tells DDP not to wait for one.
    """
    return _Attach.apply(hidden, zeros, *sources) if sources else hidden


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, zeros: bool, *sources: torch.Tensor) -> torch.Tensor:
        context.gradients = [source.new_zeros(()).expand_as(source) if zeros else None for source in sources]
        return hidden.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, None, *context.gradients
