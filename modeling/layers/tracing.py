"""Checks that also work where Python cannot read a tensor's values."""

import torch
from transformers.utils import is_tracing

from ...utils.errors import InputError


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is being compiled or exported, or is on the meta device."""
    return is_tracing(tensor) or tensor.is_meta


def require_all(condition: torch.Tensor, message: str) -> None:
    """Raise an `InputError` unless all of `condition` holds. A traced graph raises a `RuntimeError` when it runs."""
    if is_traced(condition):
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise InputError(message)
