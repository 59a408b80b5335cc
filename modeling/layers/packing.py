"""Several examples in one sequence, told apart by positions that start again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeGuard

import torch
from torch import nn
from transformers import Cache, PreTrainedConfig

from ...utils.errors import InputError

# A padding mask, one that is ready for the attention layers, or one of those for each kind of layer.
AttentionMask = torch.Tensor | dict[str, Any] | None


def is_padding_mask(mask: AttentionMask) -> TypeGuard[torch.Tensor]:
    """Whether `mask` is (batch, length), and not absent or already made for the attention layers."""
    return isinstance(mask, torch.Tensor) and mask.ndim == 2


def restarts(position_ids: torch.Tensor, attention_mask: AttentionMask, cache: Cache | None) -> torch.Tensor:
    """Whether the positions of any sequence start again, as a scalar tensor."""
    if attention_mask is not None and not is_padding_mask(attention_mask):
        return position_ids.new_zeros((), dtype=torch.bool)  # The caller's own mask decides who sees whom.
    starts = (position_ids.amax(0) if position_ids.ndim == 3 else position_ids) == 0
    if attention_mask is None and cache is not None and position_ids.ndim == 2:  # Prefix tuning shifts them all.
        starts = position_ids == position_ids[:, :1]
    if attention_mask is not None:
        starts = starts & attention_mask[:, -starts.shape[1] :].to(starts.device, torch.bool)
    return (starts.sum(-1) > 1).any()


def is_packed(position_ids: torch.Tensor, attention_mask: AttentionMask, cache: Cache | None) -> bool:
    """Whether the decoder must keep examples apart. Where it would let them see each other, this raises instead."""
    if not restarts(position_ids, attention_mask, cache):
        return False
    if attention_mask is not None or cache is not None or position_ids.ndim == 3:
        raise InputError(
            "`position_ids` start again within a sequence, but its examples would still see each other. Packed "
            "sequences take positions on one axis, and neither `attention_mask` nor a cache, as prefix tuning has."
        )
    return True


def example_lengths(position_ids: torch.Tensor) -> list[int] | None:
    """The lengths of all sequences' examples, if the positions (sequences, length) count up from 0 in each."""
    starts = position_ids == 0
    if not starts[:, 0].all() or not (starts[:, 1:] | (position_ids.diff() == 1)).all():
        return None
    return [end - start for start, end in pairwise([*starts.flatten().nonzero()[:, 0].tolist(), starts.numel()])]


def unpack(values: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    """(sequences, length, ...) to (examples, longest, ...), with zeros on the right."""
    return nn.utils.rnn.pad_sequence(list(values.flatten(0, 1).split(lengths)), batch_first=True)


class ExampleMask(torch.Tensor):
    """A packed sequence's example lengths, passed as its attention mask, which make SDPA run on each example alone.

    With a real mask, attention would take the square of the whole sequence's length, which is more than padding costs.
    Code that took this tensor for a real mask would fail on its integer type.
    """

    @classmethod
    @torch.compiler.disable  # The lengths differ in every batch.
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.Tensor.to:  # A `device_map` moves each layer's inputs, and reading them back would wait.
            return args[0] if isinstance(args[0], cls) else super().__torch_function__(func, types, args, kwargs)
        if func is not nn.functional.scaled_dot_product_attention or kwargs is None:
            return super().__torch_function__(func, types, args, kwargs)
        lengths = kwargs["attn_mask"].flatten().tolist()
        options = {**kwargs, "attn_mask": None, "is_causal": True}
        examples = zip(*(states.split(lengths, dim=-2) for states in args), strict=True)
        return torch.cat([func(*example, **options) for example in examples], dim=-2)


def attends_per_example(config: PreTrainedConfig) -> bool:
    attention = config._attn_implementation or ""
    return "flash" in attention or (attention == "sdpa" and getattr(config, "sliding_window", None) is None)


def pack(mask: torch.Tensor, inputs: Mapping[str, torch.Tensor | None]) -> dict[str, Any]:
    """Each of `inputs` under `mask` as one sequence, with `position_ids` that restart for each example."""
    inputs = {**inputs, "position_ids": mask.long().cumsum(-1) - 1}
    return {name: None if value is None else value[mask.to(value.device) != 0][None] for name, value in inputs.items()}


def flash_lengths(queries: Sequence[int], keys: Sequence[int], device: torch.device) -> dict[str, Any]:
    """The keywords that tell flash attention where each example or segment ends."""
    options: dict[str, Any] = {}
    for name, lengths in (("q", queries), ("k", keys)):
        ends = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)
        options |= {f"cu_seq_lens_{name}": ends, f"max_length_{name}": max(lengths)}
    return options


def packed_options(
    config: PreTrainedConfig, batch_size: int, lengths: list[int] | None, inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """What a decoder with `config` needs for packed sequences, besides their positions and the keywords `inputs`."""
    attention = config._attn_implementation or ""
    if batch_size > 1 and "flash" in attention and inputs.get("cu_seq_lens_q") is None:
        raise InputError("flash attention finds packed examples only in a batch of one sequence. Join them.")
    options: dict[str, Any] = {"use_cache": False}  # The decoder keeps the examples apart only without a cache.
    if lengths and "flash" in attention and inputs.get("cu_seq_lens_q") is None:
        options |= flash_lengths(lengths, lengths, inputs["position_ids"].device)  # Otherwise each layer derives them.
    if batch_size == 1 and lengths and attention == "sdpa" and attends_per_example(config):
        options["attention_mask"] = torch.tensor(lengths).view(1, 1, 1, -1).as_subclass(ExampleMask)
    return options
