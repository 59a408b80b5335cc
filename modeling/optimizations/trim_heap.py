"""Handing the holes in glibc's heap back to the system while a model trains on the CPU.

The small objects of a graph come to lie between freed tensors, and glibc cannot fit an aligned tensor into a hole of
its own size. So the process grows with every layer, though checkpointing has freed the activations.
"""

import mmap
from pathlib import Path

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..layers.heap import trim
from ..layers.hooks import mark_as_ours

_SLACK = 2**29  # The bytes that the process may grow by between trims. Getting pages back from the system costs time.
_STATUS = Path("/proc/self/statm")
_HAS_STATUS = _STATUS.exists()
_least = 0  # The least resident memory since the last trim.


def _resident() -> int:
    return int(_STATUS.read_text().split()[1]) * mmap.PAGESIZE


def trim_before_layer(module: nn.Module) -> None:
    """Checkpointing calls a layer's hooks again when it runs the layer again."""
    is_layer = isinstance(module, GradientCheckpointingLayer)
    if is_layer and _HAS_STATUS and _before_layer not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_before_layer)


@mark_as_ours
def _before_layer(layer: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
    if args:
        trim_if_grown(args[0])


def trim_if_grown(hidden: torch.Tensor) -> None:
    global _least
    if torch.compiler.is_compiling() or not hidden.is_cpu or not hidden.requires_grad or not _HAS_STATUS:
        return
    if (resident := _resident()) > _least + _SLACK:
        trim()
        _least = _resident()
    else:
        _least = min(_least, resident)
