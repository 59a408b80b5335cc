"""The fields of a task: the names that a reply gives values for, as one line of JSON."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from ...utils.errors import InputError

# With these options llguidance allows only the white space that `json.dumps` writes, which training teaches.
_SEPARATORS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def field_names(fields: object) -> list[str]:
    """The checked names, without spaces around them and in the normal form that a dataset's texts have."""
    if not isinstance(fields, list | tuple) or not fields or not all(isinstance(n, str) and n.strip() for n in fields):
        raise InputError(f"`fields` is {fields!r}. Give a list of column names, none of them empty.")
    names = [unicodedata.normalize("NFC", name.strip()) for name in fields]
    keys = field_keys(names)
    if repeated := next((name for name, key in zip(names, keys, strict=True) if keys.count(key) > 1), None):
        raise InputError(f"`fields` names `{repeated}` twice. Name each column once.")
    return names


def field_keys(names: Sequence[str]) -> list[str]:
    """The names in the form in which they are compared: case and the kind of space between words do not count."""
    return [" ".join(unicodedata.normalize("NFKC", name).lower().replace("_", " ").split()) for name in names]


def fields_prompt(names: Sequence[str]) -> str:
    return f"Extract these fields as JSON: {', '.join(names)}."


def fields_schema(names: Sequence[str]) -> dict[str, Any]:
    """Each field is a text that is not empty, or null where it is absent."""
    return {
        "type": "object",
        "properties": {name: {"type": ["string", "null"], "minLength": 1} for name in names},
        "required": list(names),
        "additionalProperties": False,
        "x-guidance": dict(_SEPARATORS),
    }
