"""Which columns of a table hold the question, the reply and the media."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..configs.base import MEDIA_KEYS, TOKEN_TYPES
from ..processors.core.unread import leaves, modality_of
from ..utils.errors import InputError
from .turns import CONVERSATION_KEYS, HISTORY_KEY, PAIR_HINT, QUESTION_KEYS, REPLY_KEYS, SYSTEM_KEY, keyword

ColumnNames = str | list[str] | Mapping[str, str | Sequence[str]]
Columns = dict[str, list[str]]  # For each of `ROLES` that is in use, its columns under their lower-case names.

MEDIA_ROLES = (*TOKEN_TYPES, "file")  # A `file` is of whichever modality each row names.
PAIR_ROLES = ("chosen", "rejected")
ROLES = ("prompt", "response", *PAIR_ROLES, "system", "choices", *MEDIA_ROLES, "ignore")
_SYNONYMS = {"question": "prompt", "answer": "response", "completion": "response", "options": "choices", **MEDIA_KEYS}
_FILE = r"(_?(path|file|file_?name|file_?path|url|name)s?)?(_?\d+)?"
# The usual names besides those of the JSON layouts, with underscores for spaces and hyphens.
_USUAL = {
    "prompt": r"questions|problem|user|(question|prompt|input)_text",
    "response": r"answers|responses|reply|assistant|(label|class|category)(_name)?|target|ground_?truth|gt|references?"
    r"|captions?|transcript(ion)?|sentence|solution|expected(_answer|_output)?|(correct|gold)_answer"
    r"|(answer|response|output|target)_text",
    "image": rf"(image|img|picture|photo)s?{_FILE}",
    "video": rf"videos?{_FILE}",
    "audio": rf"(audio|sound|wav|recording)s?{_FILE}",
    "file": r"(\w+_)?file_?names?|(file|path|file_?path|url|media)s?",
    "choices": r"choices|options",
}
_OPTION = re.compile(r"((option|choice)_?)?([a-j])")


def parse_columns(columns: ColumnNames | None) -> Columns:
    """`columns` is a dict, or a text such as "prompt=q,response=a". A role may be given several columns."""
    pairs: Iterable[tuple[str, Any]]
    if isinstance(columns, str | list):
        text = columns if isinstance(columns, str) else ",".join(columns)
        pairs = (entry.partition("=")[::2] for entry in text.split(",") if entry.strip())
    else:
        pairs = (columns or {}).items()
    parsed: Columns = {}
    for key, value in pairs:
        role = _SYNONYMS.get(keyword(key), keyword(key))
        names = [keyword(name) for name in (value if isinstance(value, list | tuple) else [value])]
        if role not in ROLES or not all(names):
            raise InputError(
                f"`columns` has {key.strip()!r} with {value!r}. Write a role and then its column, as in "
                f"prompt=q,response=a. The roles are: {', '.join(ROLES)}."
            )
        parsed[role] = [*parsed.get(role, ()), *names]
    for role in ("response", "system", *PAIR_ROLES):
        if len(parsed.get(role, ())) > 1:
            raise InputError(f"`columns` names {parsed[role]} as the {role}. Name one.")
    return parsed


def is_known(given: Columns, name: str) -> bool:
    """Whether a column called `name` would be read."""
    name = keyword(name)
    listed = (*CONVERSATION_KEYS, *QUESTION_KEYS, *REPLY_KEYS, *PAIR_ROLES, "text", *leaves(given))
    is_usual = any(_named(role, [name]) for role in _USUAL)
    return name in listed or is_usual or bool(SYSTEM_KEY.fullmatch(name) or HISTORY_KEY.fullmatch(name))


def find_columns(
    sample: Sequence[Mapping[str, Any]], given: Columns, has_prompt: bool, needs_reply: bool, is_table: bool, root: Path
) -> Columns:
    """`given`, and what the names and the values in a `sample` of the records say about the other roles.

    It is decided once for a source, so that a row with an empty reply does not fall back on another column.
    """
    values: dict[str, list[Any]] = {}
    for key, value in (pair for record in sample for pair in record.items()):
        values.setdefault(keyword(key), []).append(value)
    if is_table and (missing := [name for name in leaves(given) if name not in values]):
        raise InputError(f"it has no column `{missing[0]}`. Its columns are {list(values)}.")
    free = [name for name in values if name not in leaves(given) and not name.startswith("_")]
    is_conversation = any(key in free for key in CONVERSATION_KEYS)
    if is_conversation and has_prompt:
        raise InputError("it holds whole conversations, so `--prompt` has no place in them. Leave it out.")
    found = _find_media(free, values, given, root) if is_table or not is_conversation else {}
    if is_conversation:
        return found | given

    questions = given.get("prompt") or [name for name in free if name in QUESTION_KEYS]
    if not questions and (questions := _named("prompt", free)):
        found["prompt"] = _only(questions, "prompt")
    if has_prompt and questions and "prompt" not in given:
        raise InputError(
            f"it has questions in `{questions[0]}`, and `--prompt` gives another. Leave out `--prompt`, or pass "
            f"`--columns ignore={questions[0]}`, or `--columns prompt={questions[0]}` to ask both."
        )
    replies = given.get("response") or [name for name in free if name in REPLY_KEYS]
    if "response" not in given and (questions or has_prompt):
        text = ["text"] if "text" in free and not questions else []  # It could be a caption, or what is asked about.
        if not replies or text:
            replies = [*(replies or _named("response", free)), *text]
            found |= {"response": _only(replies, "response")} if replies and (needs_reply or text) else {}
    if is_table and not (questions or has_prompt):
        raise InputError(
            f"none of its columns {list(values)} is known to hold the question. Name it with `--columns prompt=NAME`, "
            "or give one question for all rows with `--prompt`."
        )
    if is_table and needs_reply and not replies:
        raise InputError(
            f"none of its columns {list(values)} is known to hold the reply. Name it with `--columns response=NAME`."
            + PAIR_HINT * ("rejected" in values)
        )
    letters = {option[3]: name for name in free if (option := _OPTION.fullmatch(_plain(name)))}
    lettered = [letters[letter] for letter in sorted(letters)] if {"a", "b"} <= letters.keys() else []
    choices = _named("choices", free)[:1] or lettered
    return found | ({"choices": choices} if choices else {}) | given


def _find_media(free: list[str], values: dict[str, list[Any]], given: Columns, root: Path) -> Columns:
    """Media in any further column is refused with its example, unless it is the same file."""
    found: Columns = {}
    for modality in TOKEN_TYPES.keys() - given.keys():
        names = _named(modality, free)
        numbered = [name for name in names if name[-1].isdigit()]
        own = [name for name in names if name in MEDIA_KEYS]
        if names and len(own) < 2:
            found[modality] = [*(own or [name for name in names if name not in numbered])[:1], *numbered]
    if not found and given.keys().isdisjoint(MEDIA_ROLES):
        stored = [name for name in free if any(isinstance(leaf, bytes) for leaf in leaves(values[name]))]
        names = [name for name in (*stored, *_named("file", free)) if _has_media(values[name], root)]
        found |= {"file": names[:1]} if names else {}
    return found


def _has_media(values: list[Any], root: Path) -> bool:
    return any(modality_of(leaf, root) for leaf in leaves(values))


def _named(role: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if re.fullmatch(_USUAL[role], _plain(name))]


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name)


def _only(names: list[str], role: str) -> list[str]:
    if len(names) > 1:
        raise InputError(f"each of its columns {names} could hold the {role}. Name one with `--columns {role}=NAME`.")
    return names
