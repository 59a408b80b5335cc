"""Encoding equal tiles, views or frames of one call once.

They are common: one image with several questions or replies, a still stretch of a video, or a small square image,
whose overview is also its only tile.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import nn
from transformers.utils import ModelOutput

from ..layers.encoder import Encoder, PackedAttention
from .overrides import set_override
from .switches import has_user_hooks


class _WithoutRepeats(nn.Module):
    """For a tower's `forward(tiles)`, or its `forward(patches, layouts)` with each segment's rows and columns first."""

    layout_key: Any

    def forward(self, values: torch.Tensor, *layouts: Sequence[Any], **kwargs: Any) -> ModelOutput:
        run = super().forward
        if torch.compiler.is_compiling() or kwargs or values.requires_grad or values.is_meta or not _may_skip(self):
            return run(values, *layouts, **kwargs)
        lengths = [layout[0] * layout[1] for layout in layouts[0]] if layouts else [1] * len(values)
        segments = values.split(lengths)
        sources = _first_equals(segments, list(map(self.layout_key, layouts[0])) if layouts else lengths)
        kept = sorted(set(sources))
        if len(kept) == len(sources):
            return run(values, *layouts)
        distinct = torch.cat([segments[index] for index in kept])
        outputs = run(distinct, *([table[index] for index in kept] for table in layouts))

        def repeat(output: torch.Tensor) -> torch.Tensor:
            parts = output.split([lengths[index] * len(output) // len(distinct) for index in kept])
            by_source = dict(zip(kept, parts, strict=True))
            return torch.cat([by_source[index] for index in sources])

        return type(outputs)(**{name: repeat(output) for name, output in outputs.items()})


def deduplicate_tower(module: nn.Module) -> None:
    if isinstance(module, Encoder) and module.main_input_name == "pixel_values":
        set_override(module, _WithoutRepeats)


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
    return not _draws_random_numbers(tower) and not has_user_hooks(tower.children())


def _draws_random_numbers(tower: nn.Module) -> bool:
    rates = {nn.Dropout: "p", PackedAttention: "dropout"}
    training = [module for module in tower.modules() if module.training]
    return any(getattr(module, name) for module in training for kind, name in rates.items() if isinstance(module, kind))
