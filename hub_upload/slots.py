"""Where each tensor of a checkpoint lies in the model."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

_EXPERT = re.compile(r"\.(\d+)\.\w+\.weight$")


class Slot(NamedTuple):
    """A tensor of the model, or one `expert`'s matrix in a fused one. That may hold several `parts`, row upon row."""

    name: str
    expert: int | None = None
    part: int = 0
    parts: int = 1

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self.expert is None else whole[self.expert].chunk(self.parts)[self.part]


def find_slots(model: Any, stored_names: Iterable[str]) -> dict[str, Slot]:
    """The slot of each name that `model` loads. The others are scales, or belong to parts that it skips."""
    rules, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    siblings = {pattern: rule.source_patterns for rule in converters for pattern in rule.source_patterns}
    slots = {}
    for stored in stored_names:
        name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, state)
        if name in state and pattern and (expert := _EXPERT.search(stored)):
            slots[stored] = Slot(name, int(expert[1]), siblings[pattern].index(pattern), len(siblings[pattern]))
        elif name in state or stored in state:
            slots[stored] = Slot(name if name in state else stored)
    return slots
