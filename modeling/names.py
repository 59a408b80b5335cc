"""Translating names between a checkpoint and the model in memory."""

from collections.abc import Callable, Sequence
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming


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
