"""Between the cells of a row and a reply that has them as its fields."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal

from ..processors.core.fields import field_keys
from ..utils.errors import InputError
from .number_formats import format_date
from .values import SheetCell, WrittenNumber, as_text, leaves


def field_columns(fields: Sequence[str], columns: Collection[str]) -> dict[str, str]:
    """The column of each field that has one."""
    found: dict[str, str] = {}
    keys = field_keys(list(columns))
    for field, wanted in zip(fields, field_keys(fields), strict=True):
        matches = [column for column, key in zip(columns, keys, strict=True) if key == wanted]
        if len(matches) > 1:
            raise InputError(f"each of its columns {matches} could hold the field `{field}`. Rename one.")
        if matches:
            found[field] = matches[0]
    return found


def fields_reply(cells: Mapping[str, object]) -> str:
    """One line of JSON, with the text of each field's cell, or null for an empty one."""
    return json.dumps({field: _text(field, cell) for field, cell in cells.items()}, ensure_ascii=False)


def field_values(reply: str | None, fields: Sequence[str]) -> dict[str, str | None] | None:
    """The value of each field in `reply`, or None if that is not a JSON object, as when it was cut off."""
    with suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(reply or "", parse_float=WrittenNumber), dict):
            return {field: _text(field, values.get(field)) for field in fields}
    return None


def completed_values(reply: str, fields: Sequence[str]) -> dict[str, str | None]:
    """`field_values`, or of a reply that was cut off, those of the fields that were complete by then."""
    if (values := field_values(reply, fields)) is not None:
        return values
    for match in reversed(list(re.finditer(r',\s*(?:"|$)', reply))):
        if values := field_values(closed := reply[: match.start()] + "}", fields):
            return {field: values[field] for field in json.loads(closed) if field in values}
    return {}


def _text(field: str, cell: object) -> str | None:
    if isinstance(cell, SheetCell) and isinstance(cell.value, date):
        return format_date(cell.value, cell.number_format) or str(cell)
    if isinstance(cell, datetime) and cell.time() == time():  # pandas has no other type for a day.
        cell = cell.date()
    text = str(cell) if isinstance(cell, date | time | Decimal) else as_text(cell)
    if not all(isinstance(leaf, str | int | float | date | time | Decimal) for leaf in leaves(text)):
        raise InputError(f"its field `{field}` holds something other than text. Leave it out of `--fields`.")
    if text is None or isinstance(text, str):
        return (text or "").strip() or None
    return json.dumps(text, ensure_ascii=False, default=str)
