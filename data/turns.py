"""The conversation of a record, under whichever keys its layout keeps it."""

import re
import unicodedata
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..processors.core.messages import Message
from ..processors.core.weights import is_learned, is_mark
from ..utils.errors import InputError, located

CONVERSATION_KEYS = ("messages", "conversations")
QUESTION_KEYS = ("prompt", "instruction", "query", "question", "input")
REPLY_KEYS = ("completion", "output", "response", "answer")
SYSTEM_KEY = re.compile(r"sys(tem)?([_ -]?(prompt|message|msg|instruction|content|text)s?)?")
HISTORY_KEY = re.compile(r"((chat|conversation|dialog|dialogue|message)[_ -]?)?history")
PAIR_HINT = " To learn from `chosen` and `rejected`, pass `--method dpo`."
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "observation": "tool"}


class Turns(NamedTuple):
    layout: str  # The key of the conversation, or of the reply.
    messages: list[Message]  # Under transformers' names, and not parsed yet.
    keys: set[str]  # Those that were read.


def fields_of(entry: object, what: str) -> dict[str, Any]:
    """An object's fields under lower-case keys. For an absent one, `datasets` gives None and pandas gives NaN."""
    if not isinstance(entry, Mapping):
        raise InputError(f"{what} must be an object with keys, not a {type(entry).__name__}. Write it in braces.")
    present = {key: _listed(value) for key, value in entry.items() if not _is_absent(value)}
    fields = {keyword(key): value for key, value in present.items()}
    if len(fields) < len(present):
        raise InputError(f"{what} has keys that differ only in case or spaces: {list(entry)}. Keep one.")
    return fields


def without_blanks(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if not isinstance(value, str | list | tuple | dict) or value}


def find_layout(fields: Mapping[str, Any], needs_reply: bool = True) -> str | None:
    """The key that holds the conversation, or the reply to a question under another key, or that would hold it."""
    given = without_blanks(fields)
    keys = [key for key in (*CONVERSATION_KEYS, "completion") if key in given]
    keys = keys or [key for key in REPLY_KEYS if key in given] or ([] if needs_reply else ["response"])
    if other := next((key for key in keys[1:] if given[key] != given[keys[0]]), None):
        raise InputError(f"it has both `{keys[0]}` and `{other}`. Keep one.")
    return keys[0] if keys and (keys[0] in CONVERSATION_KEYS or fields.keys() & QUESTION_KEYS) else None


def read_turns(fields: dict[str, Any], needs_reply: bool = True) -> Turns:
    """The messages of a record, with its system prompt and its history in front."""
    if (layout := find_layout(fields, needs_reply)) is None:
        if find_layout(fields, needs_reply=False) and fields.keys() & REPLY_KEYS:
            raise InputError("its reply is empty. Write it, or leave the example out.")
        raise InputError(
            f"it has no conversation; its keys are {list(fields)}. Give it `messages`, `conversations`, or a question "
            "and a reply such as `prompt` and `completion`. `--columns` and `--prompt` serve for other keys."
            + PAIR_HINT
            * ("rejected" in fields)
        )
    given, keys, question = without_blanks(fields), {layout}, []
    if layout not in CONVERSATION_KEYS:
        key = next(key for source in (given, fields) for key in QUESTION_KEYS if key in source)
        asked = [key, "input"] if key == "instruction" and "input" in given else [key]  # Alpaca's layout.
        text = "\n".join(str(as_text(fields[one])) for one in asked) if len(asked) > 1 else fields[key]
        question = _messages(text, key, "user")
        keys.update(asked)
    role = None if layout in CONVERSATION_KEYS else "assistant"
    messages = [*_unlearned(question), *(_messages(given[layout], layout, role) if layout in given else ())]
    if not messages:
        raise InputError("it has no message. Give it a question.")

    for key in filter(HISTORY_KEY.fullmatch, given):
        history, start = _history(given[key], key), int(messages[0]["role"] == "system")
        if _contents(history) != _contents(messages[start : start + len(history)]):
            messages[start:start] = _unlearned(history) if layout == "completion" else history
        keys.add(key)
    for key in filter(SYSTEM_KEY.fullmatch, given):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": given[key]})
        elif messages[0].get("content") != given[key]:
            raise InputError(f"it has both `{key}` and a system message, and they differ. Keep one.")
        keys.add(key)
    return Turns(layout, messages, keys)


def _history(entries: object, key: str) -> list[Message]:
    """Earlier turns, as messages or as pairs of a question and its reply."""
    pairs: list[Any] = [_listed(entry) for entry in entries] if isinstance(entries, list | tuple) else [None]
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        roles = ("user", "assistant")
        entries = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    with located(f"`{key}`"):
        return _messages(entries, key, None)


def _contents(messages: list[Message]) -> list[object]:
    return [message.get("content") for message in messages]


def _unlearned(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _messages(value: object, key: str, role_of_text: str | None) -> list[Message]:
    if role_of_text and isinstance(text := as_text(value), str):
        return [{"role": role_of_text, "content": text}]
    if not isinstance(value, list | tuple) or (role_of_text and all(isinstance(entry, str) for entry in value)):
        wanted = "one text, or a list of messages" if role_of_text else "a list of messages"
        raise InputError(f"`{key}` is a {type(value).__name__}. Give {wanted}.")
    messages = []
    for index, turn in enumerate(value):
        with located(f"message {index}"):
            messages.append(_message(turn))
    return messages


def _message(turn: object) -> Message:
    message = fields_of(turn, "a message")
    for name, alias in (("role", "from"), ("content", "value")):
        if alias in message:
            if name in message:
                raise InputError(f"it has both `{name}` and `{alias}`. Keep one.")
            message[name] = message.pop(alias)
    if keyword(role := message.get("role")) not in _ROLES:
        raise InputError(f"its role is {role!r}. Set `role` or `from` to one of: {', '.join(_ROLES)}.")
    message["role"] = _ROLES[keyword(role)]
    weight = {"weight": 0} if not is_learned(message) and message["role"] == "assistant" else {}
    message = {key: value for key, value in message.items() if not is_mark(key, value)} | weight
    if isinstance(content := message.get("content"), list | tuple):
        return message | {"content": [_part(part) for part in content]}
    return message if content is None else message | {"content": as_text(content)}


def _part(part: object) -> Any:
    if not isinstance(part, Mapping):
        return part
    fields = fields_of(part, "a part")
    fields |= {"text": as_text(fields["text"])} if "text" in fields else {}
    return fields | {"type": keyword(fields["type"])} if "type" in fields else fields


def as_text(value: object) -> object:
    """A number as the text that the file has for it. Anything else stays."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return getattr(value, "written", str(value)) if is_number else value


def keyword(text: object) -> str:
    return unicodedata.normalize("NFKC", str(text)).strip().lower()


def _is_absent(value: object) -> bool:
    return value is None or (isinstance(value, Real) and value != value) or type(value).__name__ == "NAType"


def _listed(value: object) -> object:
    """pandas gives a list as an array of objects."""
    return list(value) if isinstance(value, np.ndarray) and value.dtype.kind in "OU" else value
