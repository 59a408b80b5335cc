"""Translating names between a checkpoint and the model in memory."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

_EXPERT_KEY = re.compile(r"(.+)\.(\d+)\.(\w+)\.weight")


def renamer(model: Any, reverse: bool = False, further: Sequence[tuple[str, str]] = ()) -> Callable[[str], str]:
    """A function from a name in the checkpoint to that in `model`, or the other way. `further` rules come last."""
    rules = [rule for rule in get_model_conversion_mapping(model, add_legacy=False) if isinstance(rule, WeightRenaming)]
    rules += [WeightRenaming(*names) for names in further]
    rules = [rule.reverse_transform() for rule in reversed(rules)] if reverse else rules

    def rename(key: str) -> str:
        for rule in rules:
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


def in_memory_form(model: Any, tensors: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """`tensors` for `load_state_dict`, where they are named as in a checkpoint.

    A shard may hold only some of a layer's experts, so each is written to its place in the model at once.
    """
    own = model.state_dict()
    if tensors.keys() <= own.keys():
        return tensors
    rename, layers = renamer(model), expert_layers(get_model_conversion_mapping(model))
    places = {layer: (fused, index) for fused, names in layers.items() for index, layer in enumerate(names)}
    result, written = {}, Counter[str]()
    for key, value in tensors.items():
        name = key if key in own else rename(key)
        if (expert := _EXPERT_KEY.fullmatch(name)) and expert[3] in places:
            fused, index = places[expert[3]]
            if (whole := f"{expert[1]}.{fused}") in own:
                own[whole][int(expert[2])].chunk(len(layers[fused]))[index].copy_(value)
                written[whole] += value.numel()
                continue
        result[name if name in own else key] = value
    return result | {name: own[name] for name, count in written.items() if count == own[name].numel()}
