"""Merging into stored tensors that transformers splits, joins or transposes while it loads them.

Its own conversion is run on the positions of their values. That shows where in the files each value of a weight lies,
so the export keeps the layout that other programs expect.
"""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from ..modeling.layers.names import Slot
from ..utils.errors import InputError
from .lora import MERGE_WITH_PEFT, Change
from .tensors import LazyTensor


@dataclass(eq=False)
class Conversion:
    """One use of a `rule`. `first_name` is the first of the model's tensors that it gives."""

    model: PreTrainedModel
    rule: WeightConverter
    first_name: str
    patterns: dict[str, str]  # For each stored tensor, the pattern of the rule that its name matches.
    tensors: dict[str, LazyTensor]

    def names(self) -> list[str]:
        """Those of the model's tensors that come from the stored ones."""
        return list(self.convert(torch.empty(sum(self._sizes()), device="meta")))

    def convert(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        """The model's tensors, if the stored ones held `values` one after the other."""
        rule = deepcopy(self.rule)
        for stored, tensor in self.split(values).items():
            rule.add_tensor(self.first_name, stored, self.patterns[stored], tensor)  # type: ignore[arg-type]
        converted = rule.convert(self.first_name, model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}

    def split(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = zip(self.tensors.items(), values.split(self._sizes()), strict=True)
        return {stored: part.view(tensor.shape) for (stored, tensor), part in parts}

    def _sizes(self) -> list[int]:
        return [math.prod(tensor.shape) for tensor in self.tensors.values()]


def find_conversions(
    model: PreTrainedModel, tensors: Mapping[str, LazyTensor], slots: Mapping[str, Slot]
) -> list[Conversion]:
    """The conversions of the `tensors` that have `slots`, except the stacking of experts, which slots describe."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    rule_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    found: dict[str, Conversion] = {}
    for stored, slot in slots.items():
        if (pattern := rename_source_key(stored, renamings, converters)[1]) is None:
            continue
        steps = [type(operation) for operation in rule_of[pattern].operations]
        if slot.expert is None or steps not in ([MergeModulelist], [MergeModulelist, Concatenate]):
            conversion = found.setdefault(slot.name, Conversion(model, rule_of[pattern], slot.name, {}, {}))
            conversion.patterns[stored], conversion.tensors[stored] = pattern, tensors[stored]
    return list(found.values())


def merge_converted(conversions: list[Conversion], changes: Mapping[str, Change]) -> dict[str, LazyTensor]:
    """The stored tensors of those `conversions` that `changes` reach, with the changes merged in."""

    @lru_cache(maxsize=2)  # A layer's experts have two conversions, whose tensors are written in turns.
    def merged(conversion: Conversion) -> dict[str, torch.Tensor]:
        values = torch.cat([tensor.load().float().flatten() for tensor in conversion.tensors.values()])
        weights = conversion.convert(values)
        for name, positions in conversion.convert(torch.arange(len(values))).items():
            if name not in changes:
                continue
            if positions.is_floating_point() or not values[positions].equal(weights[name]):
                raise InputError(f"the adapter changes `{name}`, which is computed while loading. {MERGE_WITH_PEFT}")
            values[positions] = changes[name].apply(weights[name], Slot(name))
        return conversion.split(values)

    return {
        stored: replace(tensor, load=partial(_pick, merged, conversion, stored), may_round=True)
        for conversion in conversions
        if not changes.keys().isdisjoint(conversion.names())
        for stored, tensor in conversion.tensors.items()
    }


def _pick(merged: Callable[[Conversion], dict[str, torch.Tensor]], conversion: Conversion, stored: str) -> torch.Tensor:
    return merged(conversion)[stored]
