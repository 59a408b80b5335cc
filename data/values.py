"""The values of a record, as JSON, CSV, pandas and `datasets` each give them."""

import ast
import json
import re
import unicodedata
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, Self

import numpy as np

from ..utils.errors import InputError

Fields = dict[str, Any]  # A record or a message, under lower-case keys.

# The end of an item in a list that NumPy printed. It writes no commas, and Python would join the texts.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[}\d.])(\s+(?=['"{\d-]))?""")
_PANDAS_NULLS = ("NAType", "NaTType")


class WrittenNumber(float):
    """A number that knows how the file spells it, since the reply 2.50 is not the reply 2.5."""

    def __init__(self, written: str) -> None:
        self.written = written


class SheetCell(str):
    """The text for a cell that holds something else, such as a date. The cell itself is kept, to be written again."""

    value: object
    number_format: str

    def __new__(cls, text: str, value: object = None, number_format: str = "General") -> Self:
        cell = super().__new__(cls, text)
        cell.value, cell.number_format = value, number_format
        return cell


class BadCell(SheetCell):
    """Describes a cell that cannot be read. It makes its row a bad example only if its column is used."""


def keyword(text: object) -> str:
    return unicodedata.normalize("NFKC", str(text)).strip().lower()


def fields_of(entry: object, what: str, wanted: Container[str] | None = None) -> Fields:
    """The `wanted` fields of an object, or all of them, without those that are None or NaN."""
    if not isinstance(entry, Mapping):
        raise InputError(f"{what} must be an object with keys, not a {type(entry).__name__}. Write it in braces.")
    keys = [key for key in entry if (wanted is None or keyword(key) in wanted) and not is_absent(entry[key])]
    fields = {keyword(key): _from_pandas(entry[key]) for key in keys}
    if len(fields) < len(keys):
        raise InputError(f"{what} has keys that differ only in case or spaces: {keys}. Keep one.")
    return fields


def is_filled(value: object) -> bool:
    value = _from_pandas(value)
    return bool(value) if isinstance(value, str | list | tuple | dict) else not is_absent(value)


def as_text(value: object) -> Any:
    """A number as the text that the file has for it. Any other value is returned as it is."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return getattr(value, "written", str(value)) if is_number else value


def as_list(value: object) -> list[Any]:
    value = _from_pandas(value)
    return list(value) if isinstance(value, list | tuple) else [value]


def parse_list(cell: object) -> Any:
    """The list that a text cell spells, as JSON, Python or NumPy writes it. Any other cell is returned as it is."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(cell, parse_float=WrittenNumber)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_ITEM_END.sub(lambda end: end[1] + ("," if end[2] else ""), cell))
    return cell


def leaves(value: object) -> Iterator[Any]:
    """What nested lists and objects hold, except for numbers. Decoded audio counts as one value."""
    if isinstance(value, Mapping) and "array" not in value:
        value = list(value.values())
    if isinstance(value := _from_pandas(value), list | tuple):
        yield from (leaf for entry in value if not isinstance(entry, int | float) for leaf in leaves(entry))
    elif value is not None:
        yield value


def is_within(part: object, whole: object) -> bool:
    """Whether each text of `part` stands in the texts of `whole`, apart from white space and tags."""
    parts, wholes = ([re.sub(r"<\w+>|\s", "", str(leaf)) for leaf in leaves(value)] for value in (part, whole))
    return all(text in "".join(wholes) for text in parts)


def is_absent(value: object) -> bool:
    return value is None or (isinstance(value, Real) and value != value) or type(value).__name__ in _PANDAS_NULLS


def _from_pandas(value: object) -> object:
    """pandas gives a list as an array of objects."""
    return list(value) if isinstance(value, np.ndarray) and value.dtype.kind in "OU" else value
