"""Which fields of a reply are right. A field is a key of the JSON object that is the reference."""

import json
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from .answers import Json, count_fields, parse_json, without_reasoning


class Field(NamedTuple):
    """The two values are spelled out for a reader."""

    expected: str
    found: str
    is_right: bool


def compare_fields(reply: str, references: Sequence[str], normalize: bool = False) -> dict[str, Field]:
    """Each field of the closest reference beside the reply's. A list or an object is right if all its values are."""
    found = _fields_of(reply)

    def compare(name: str, value: Json) -> Field:
        if name not in found:
            return Field(_spelled(value), "(not in the reply)", False)
        right, total = count_fields(value, found[name], normalize)
        return Field(_spelled(value), _spelled(found[name]), right == total)

    results = [{name: compare(name, value) for name, value in _fields_of(text).items()} for text in references]
    return max(results, key=lambda fields: fmean([field.is_right for field in fields.values()] or [0]))


def field_accuracy(examples: Sequence[dict[str, Field]]) -> dict[str, float]:
    """For each field, the share of right values among the examples whose reference has it."""
    results: dict[str, list[bool]] = {}
    for fields in examples:
        for name, field in fields.items():
            results.setdefault(name, []).append(field.is_right)
    return {name: fmean(values) for name, values in results.items()}


def _fields_of(text: str) -> dict[str, Json]:
    try:
        value = parse_json(without_reasoning(text))
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _spelled(value: Json) -> str:
    if value is None:
        return "(absent)"
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, default=float)
