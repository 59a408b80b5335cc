"""Recognising several samples in one row, by positions that start again."""

from typing import Any

import torch
from transformers import Cache

from ..configs.errors import InputError
from .base import is_padding_mask


def is_packed(position_ids: torch.Tensor, attention_mask: Any, cache: Cache | None) -> bool:
    """Whether the decoder must keep samples apart. Where it would let them see each other, this raises instead."""
    if attention_mask is not None and not is_padding_mask(attention_mask):
        return False  # The caller's own mask decides who sees whom.
    starts = (position_ids.amax(0) if position_ids.ndim == 3 else position_ids) == 0
    if attention_mask is not None:
        starts = starts & attention_mask[:, -starts.shape[1] :].to(starts.device, torch.bool)
    if not (starts.sum(-1) > 1).any():
        return False
    if attention_mask is not None or cache is not None or position_ids.ndim == 3:
        raise InputError(
            "`position_ids` start again within a row, but its samples would still see each other. Packed rows take "
            "positions on one axis, and neither `attention_mask` nor a cache; otherwise give each sample a row."
        )
    return True
