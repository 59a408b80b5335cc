"""The messages of any layout, under transformers' keys and roles."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ..processors.core.messages import Message, as_flag, find_loss_mark
from ..utils.errors import InputError, located
from .values import as_list, as_text, fields_of, keyword

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "observation": "tool"}
_WEIGHT_KEY = re.compile(r"weight|loss(_\w+)?|train(able|ing|_on\w*|_detail)?|learn", re.IGNORECASE)


def role_of(turn: object) -> str | None:
    """The role of `turn` in transformers' words, or None if it is not a message."""
    fields = {keyword(key): value for key, value in turn.items()} if isinstance(turn, Mapping) else {}
    role = fields.get("role") or fields.get("from")
    is_message = role and fields.keys() & {"content", "value", "tool_calls"}
    return _ROLES.get(keyword(role), str(role)) if is_message else None


def turns_of(cell: object, column: str) -> list[object]:
    """The turns of a conversation. A pair of a question and its reply, as a list or an object, becomes two turns."""
    if not isinstance(cell, list | tuple):
        raise InputError(f"`{column}` is a {type(cell).__name__}. Give a list of messages.")
    turns: list[object] = []
    for entry in cell:
        is_named = isinstance(entry, Mapping) and "user" in entry and not role_of(entry)
        pair = [entry["user"], entry.get("assistant")] if is_named else as_list(entry)
        if len(pair) == 2:
            turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
        else:
            turns.append(entry)
    return turns


def read_messages(turns: list[Any], read: Callable[[Any], Message] | None = None) -> list[Message]:
    messages = []
    for index, turn in enumerate(turns):
        with located(f"message {index}"):
            messages.append((read or _read_message)(turn))
    return messages


def with_weight(message: Mapping[str, object]) -> Message:
    """`message` with `weight` 0 in the place of any tool's mark that a reply is not to be learned."""
    marks = [key for key, value in message.items() if _WEIGHT_KEY.fullmatch(key) and value is not None]
    if key := next((key for key in marks if as_flag(message[key]) is None), None):
        raise InputError(f"its `{key}` is {message[key]!r}. Use 1 to learn the reply and 0 not to.")
    is_bad = not all(as_flag(message[key]) for key in marks) or find_loss_mark(message, ("label", "correct", "skip"))
    weight = {"weight": 0} if is_bad and message.get("role") == "assistant" else {}
    return {key: value for key, value in message.items() if key not in marks} | weight


def unlearned(messages: list[Message]) -> list[Message]:
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _read_message(turn: object) -> Message:
    message = fields_of(turn, "a message")
    for name, alias in (("role", "from"), ("content", "value")):
        if name in message and alias in message:
            raise InputError(f"it has both `{name}` and `{alias}`. Keep one.")
        if alias in message:
            message[name] = message.pop(alias)
    if keyword(role := message.get("role")) not in _ROLES:
        raise InputError(f"its role is {role!r}. Set `role` or `from` to one of: {', '.join(_ROLES)}.")
    if (content := message.get("content")) is not None:
        message["content"] = list(map(_read_part, content)) if isinstance(content, list | tuple) else as_text(content)
    return with_weight(message | {"role": _ROLES[keyword(role)]})


def _read_part(part: object) -> object:
    if not isinstance(part, Mapping):
        return part
    fields = fields_of(part, "a part")
    fields |= {"text": as_text(fields["text"])} if "text" in fields else {}
    return fields | {"type": keyword(fields["type"])} if "type" in fields else fields
