"""From a row of a table to a record in the layout of a question and its reply."""

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from ..configs.base import MEDIA_KEYS, TOKEN_TYPES
from ..processors.core.unread import leaves, modality_of
from ..utils.errors import InputError
from .columns import Columns
from .ignored import is_said
from .turns import CONVERSATION_KEYS, QUESTION_KEYS, REPLY_KEYS, as_text, fields_of, keyword, without_blanks

REFERENCES = "_references"
_ALTERNATIVES = re.compile(r"answers|responses|references|captions")
_LISTS = re.compile("|".join((*CONVERSATION_KEYS, "history|choices|options|file_?names", *MEDIA_KEYS)))
# What a column that was given a role takes the place of.
_DISPLACED = {"prompt": ("prompt", "query", "question"), "response": REPLY_KEYS, "system": ("system",)}
_DISPLACED |= {modality: (modality, f"{modality}s") for modality in TOKEN_TYPES}


def read_row(row: Any, columns: Columns, prompt: str | None, scored: bool, root: Path) -> dict[str, Any]:
    """The fields of `row` under the keys that the layouts read. Any list of texts is right answers if `scored`."""
    cells = {key: unpacked(key, value) for key, value in fields_of(row, "an example").items()}
    columns = {role: names for role, names in columns.items() if _needs_moving(role, columns, row)}
    taken = {*leaves(columns), *(key for role in columns for key in _DISPLACED.get(role, ()))}
    fields = {key: value for key, value in cells.items() if key not in taken}

    def values(role: str) -> list[Any]:
        return list(without_blanks({name: cells[name] for name in columns.get(role, ()) if name in cells}).values())

    for role in ("file", *TOKEN_TYPES):
        for cell in values(role):
            for source in cell if isinstance(cell, list | tuple) else [cell]:
                found = role if role != "file" else _modality(source, root)
                fields[f"{found}s"] = [*fields.get(f"{found}s", ()), source]
    if system := values("system"):
        fields["system"] = as_text(system[0])
    if prompt is not None and not values("prompt") and not without_blanks(fields).keys() & MEDIA_KEYS:
        raise InputError("it has no media for `--prompt` to ask about. Fill its cell, or name it with `--columns`.")
    if prompt is not None or "prompt" in columns:
        texts = [*([] if prompt is None else [prompt]), *values("prompt")]
        fields["prompt"] = texts[0] if len(texts) == 1 else "\n".join(str(as_text(text)) for text in texts)

    key = next((key for key in REPLY_KEYS if key in without_blanks(fields)), "response")
    [column] = columns.get("response", [key])
    if column in cells and not without_blanks(fields).keys() & CONVERSATION_KEYS:
        fields[key], *others = _replies(column, cells[column], scored)
        fields |= {REFERENCES: [fields[key], *others]} if others else {}
    elif values("response"):
        raise InputError(f"it has both a conversation and a reply in `{column}`. Keep one.")
    if options := values("choices"):
        listed = [cells.get(name, "") for name in columns["choices"]] if len(columns["choices"]) > 1 else options[0]
        _add_options(fields, key, listed, columns["choices"][0], _is_integer(cells.get(column)))
    return fields


def _needs_moving(role: str, columns: Columns, row: Mapping[str, Any]) -> bool:
    """Media under the layouts' own keys stays there, since some layouts tell `image` from `images`."""
    if role not in TOKEN_TYPES:
        return True
    is_in_place = columns[role] in ([role], [f"{role}s"]) and "file" not in columns
    return not is_in_place and any(keyword(key) in columns[role] for key in row)


def unpacked(key: str, value: Any) -> Any:
    """A list that a cell holds as text, as JSON or as pandas writes it."""
    if isinstance(value, str) and value.startswith("[") and (_LISTS.fullmatch(key) or _ALTERNATIVES.fullmatch(key)):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _modality(source: object, root: Path) -> str:
    """A name that is no media is taken for an image's, whose error then says what is wrong with it."""
    return next(filter(None, (modality_of(leaf, root) for leaf in leaves(source))), "image")


def _replies(column: str, value: Any, scored: bool) -> list[Any]:
    """The reply to learn, and then any other right answers. Data that is no text and no message becomes JSON."""
    entries = list(value) if isinstance(value, list | tuple) else [value]
    if all(isinstance(as_text(entry), str) for entry in entries):
        counts = Counter(map(as_text, entries))
        may_be_several = scored or _ALTERNATIVES.fullmatch(column)
        return [text for text, _ in counts.most_common()] or [""] if may_be_several or len(entries) < 2 else [value]
    if _ALTERNATIVES.fullmatch(column):
        raise InputError(f"`{column}` holds something other than texts. Give a list of the right answers.")
    if isinstance(value, date | time | Decimal):
        return [str(value)]
    is_message = any(isinstance(one, Mapping) and fields_of(one, column).keys() & {"role", "from"} for one in entries)
    is_data = all(isinstance(leaf, str | int | float | date | time | Decimal) for leaf in leaves(value))
    return [json.dumps(value, ensure_ascii=False, default=str) if is_data and not is_message else value]


def _add_options(fields: dict[str, Any], reply_key: str, listed: Any, column: str, is_number: bool) -> None:
    """Write lettered options into the question, and make the reply the letter of the right one."""
    key = next((key for key in QUESTION_KEYS if isinstance(fields.get(key), str)), None)
    listed = listed.get("text", listed) if isinstance(listed, Mapping) else listed
    if (
        key
        and all(is_said(str(option), fields[key]) for option in leaves(listed))
        and not _is_letter(fields, reply_key)
    ):
        return
    texts = [as_text(option) for option in listed] if isinstance(listed, list | tuple) else [None]
    if not key or len(texts) > len(ascii_uppercase) or not all(isinstance(text, str) for text in texts):
        raise InputError(
            f"its `{column}` would be ignored. Give a list of up to 26 texts beside one question, or pass "
            f"`--columns ignore={column}`."
        )
    options = {letter: str(text).strip() for letter, text in zip(ascii_uppercase, texts, strict=False) if text}
    if not all(re.search(rf"\b{one}\W+{re.escape(text)}", fields[key]) for one, text in options.items()):
        lines = (f"{letter}. {text}" for letter, text in options.items())
        fields[key] = "\n".join([fields[key], *lines, "Answer with the letter."])
    if reply := str(fields.get(reply_key, "")).strip():
        letters = [letter for letter, text in options.items() if text.casefold() == reply.casefold()]
        letter = reply.upper() if reply.upper() in options else letters[0] if len(letters) == 1 else None
        if is_number and 0 <= int(reply) <= len(options):
            raise InputError(f"its reply is the number {reply}, which could count from 0 or from 1. Give the letter.")
        if letter is None:
            raise InputError(f"its reply {reply!r} is neither the letter nor the text of one option. Give the letter.")
        right_text = [] if _is_letter(options, letter) else [options[letter]]
        fields |= {reply_key: letter, REFERENCES: [letter, *right_text]}


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _is_letter(fields: Mapping[str, Any], key: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z]", str(fields.get(key, "")).strip()))
