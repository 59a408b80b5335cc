"""Several samples in one row, told apart by positions that start again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers import Cache

from ..configs.errors import InputError
from .base import is_padding_mask

_LEAST_PADDING = 1 / 16  # Below this share, attending to each sample alone costs about what it saves.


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


def sample_lengths(position_ids: torch.Tensor) -> list[int] | None:
    """The lengths of all rows' samples, if the positions (rows, length) count up from 0 in each."""
    starts = position_ids == 0
    if not starts[:, 0].all() or not (starts[:, 1:] | (position_ids.diff() == 1)).all():
        return None
    return starts.flatten().nonzero()[:, 0].diff(append=position_ids.new_tensor([starts.numel()])).tolist()


def unpack(values: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    """(rows, length, ...) to (samples, longest, ...), with zeros on the right."""
    return nn.utils.rnn.pad_sequence(list(values.flatten(0, 1).split(lengths)), batch_first=True)


class SampleMask(torch.Tensor):
    """A packed row's sample lengths, in the place of its attention mask: SDPA then runs on each sample alone.

    With a real mask, attention would take the square of the whole row's length, which is more than padding costs.
    Code that took this tensor for a real mask would fail on its integer type.
    """

    @classmethod
    @torch.compiler.disable  # The lengths differ in every batch.
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is not nn.functional.scaled_dot_product_attention or kwargs is None:
            return super().__torch_function__(func, types, args, kwargs)
        lengths = kwargs["attn_mask"].flatten().tolist()
        options = {**kwargs, "attn_mask": None, "is_causal": True}
        samples = zip(*(states.split(lengths, dim=-2) for states in args), strict=True)
        return torch.cat([func(*sample, **options) for sample in samples], dim=-2)


def _attends_per_sample(config: Any) -> bool:
    attention = config._attn_implementation or ""
    return "flash" in attention or (attention == "sdpa" and getattr(config, "sliding_window", None) is None)


def gains_from_packing(config: Any, mask: Any, labelled: torch.Tensor) -> bool:
    """Whether a decoder with `config` gives the same at the `labelled` positions sooner without the padding."""
    if torch.compiler.is_compiling() or not is_padding_mask(mask) or not _attends_per_sample(config):
        return False
    if mask.shape != labelled.shape:
        return False
    padding = mask.to(labelled.device) == 0
    return bool(
        padding.float().mean() >= _LEAST_PADDING and not (padding & labelled).any() and not padding.all(1).any()
    )


def join_rows(mask: torch.Tensor, inputs: Mapping[str, torch.Tensor | None]) -> dict[str, Any]:
    """The tokens under `mask` of each of `inputs` as one row, with `position_ids` that start again for each sample."""
    inputs = {**inputs, "position_ids": mask.long().cumsum(-1) - 1}
    return {name: None if rows is None else rows[mask.to(rows.device) != 0][None] for name, rows in inputs.items()}


def packed_options(config: Any, rows: int, lengths: list[int] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """What a decoder with `config` needs for packed rows, besides their positions and the keywords `given`."""
    attention = config._attn_implementation or ""
    if rows > 1 and "flash" in attention and given.get("cu_seq_lens_q") is None:
        raise InputError("flash attention finds packed samples only in a batch of one row. Join the rows into one.")
    options: dict[str, Any] = {"use_cache": False}  # Only without a cache does it keep the samples apart.
    if rows == 1 and lengths and attention == "sdpa" and _attends_per_sample(config):
        options["attention_mask"] = torch.tensor(lengths).view(1, 1, 1, -1).as_subclass(SampleMask)
    return options
