"""Translating names between a checkpoint and the model in memory."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

_EXPERT = re.compile(r"\.(\d+)\.\w+\.weight$")


def renamer(
    model: PreTrainedModel, reverse: bool = False, further: Sequence[tuple[str, str]] = ()
) -> Callable[[str], str]:
    """A function from a name in the checkpoint to that in `model`, or the other way. `further` rules come last."""
    rules = [rule for rule in get_model_conversion_mapping(model, add_legacy=False) if isinstance(rule, WeightRenaming)]
    rules += [WeightRenaming(*names) for names in further]
    steps = [rule.reverse_transform() for rule in reversed(rules)] if reverse else rules

    def rename(key: str) -> str:
        for rule in steps:
            key = rule.rename_source_key(key)[0]
        return key

    return rename


def expert_layers(conversions: Sequence[Any]) -> dict[str, list[str]]:
    """For each fused tensor of the experts, the names that its layers have in a checkpoint."""
    return {
        rule.target_patterns[0].split(".")[-1]: [source.split(".")[-2] for source in rule.source_patterns]
        for rule in conversions
        if isinstance(rule, WeightConverter)
    }


class Slot(NamedTuple):
    """A tensor of the model, or one `expert`'s matrix in a fused one. That may hold several `parts`, row upon row."""

    name: str
    expert: int | None = None
    part: int = 0
    parts: int = 1

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self.expert is None else whole[self.expert].chunk(self.parts)[self.part]


def find_slots(model: PreTrainedModel, stored_names: Iterable[str]) -> dict[str, Slot]:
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


def in_memory_form(model: PreTrainedModel, tensors: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """`tensors` for `load_state_dict`, where they are named as in a checkpoint.

    A shard may hold only some of a layer's experts, so each is written to its place in the model at once.
    """
    state = model.state_dict()
    if tensors.keys() <= state.keys():
        return tensors
    slots, result, written = find_slots(model, tensors.keys() - state.keys()), {}, Counter[str]()
    for key, value in tensors.items():
        slot = slots.get(key, Slot(key))
        if slot.expert is None:
            result[slot.name] = value
        else:
            slot.cut(state[slot.name]).copy_(value)
            written[slot.name] += value.numel()
    return result | {name: state[name] for name, count in written.items() if count == state[name].numel()}
