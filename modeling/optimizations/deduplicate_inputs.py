"""Encoding equal tiles, views or frames of one call once.

They are common: one image with several questions or replies, a still stretch of a video, or a small square image,
whose overview is also its only tile.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import nn

from ..layers.encoder import PackedAttention
from .switches import is_on, is_watched

Forward = Callable[..., Any]


def deduplicate_inputs(key: Callable[[Any], Hashable] = tuple) -> Callable[[Forward], Forward]:
    """For a tower's `forward(tiles)`, or its `forward(patches, layouts)` with each segment's rows and columns first.

    A segment's outputs must follow from its values and the `key` of its layout, and be in proportion to its length.
    """

    def decorate(forward: Forward) -> Forward:
        @functools.wraps(forward)
        def without_repeats(tower: nn.Module, values: torch.Tensor, *layouts: Sequence[Any]) -> Any:
            if torch.compiler.is_compiling() or values.requires_grad or values.is_meta or not _may_skip(tower):
                return forward(tower, values, *layouts)
            lengths = [layout[0] * layout[1] for layout in layouts[0]] if layouts else [1] * len(values)
            segments = values.split(lengths)
            sources = _first_equals(segments, list(map(key, layouts[0])) if layouts else lengths)
            kept = sorted(set(sources))
            if len(kept) == len(sources):
                return forward(tower, values, *layouts)
            distinct = torch.cat([segments[index] for index in kept])
            outputs = forward(tower, distinct, *([table[index] for index in kept] for table in layouts))

            def repeat(output: torch.Tensor) -> torch.Tensor:
                parts = output.split([lengths[index] * len(output) // len(distinct) for index in kept])
                by_source = dict(zip(kept, parts, strict=True))
                return torch.cat([by_source[index] for index in sources])

            return tuple(map(repeat, outputs)) if isinstance(outputs, tuple) else repeat(outputs)

        return without_repeats

    return decorate


def _first_equals(segments: Sequence[torch.Tensor], keys: Sequence[Hashable]) -> list[int]:
    """For each segment, the number of an earlier one with the same key and values, or its own."""
    if len(set(keys)) == len(keys):
        return list(range(len(keys)))
    sums = torch.stack([segment.sum(dtype=torch.float32) for segment in segments]).tolist()
    latest: dict[Hashable, int] = {}  # One candidate per sum keeps this linear, also where many differ and share it.
    sources = []
    for index, mark in enumerate(zip(keys, sums, strict=True)):
        if mark not in latest or not segments[index].equal(segments[latest[mark]]):
            latest[mark] = index
        sources.append(latest[mark])
    return sources


def _may_skip(tower: nn.Module) -> bool:
    return is_on(tower, "deduplicate_inputs") and not _draws_random_numbers(tower) and not is_watched(tower.children())


def _draws_random_numbers(tower: nn.Module) -> bool:
    rates = {nn.Dropout: "p", PackedAttention: "dropout"}
    training = [module for module in tower.modules() if module.training]
    return any(getattr(module, name) for module in training for kind, name in rates.items() if isinstance(module, kind))
