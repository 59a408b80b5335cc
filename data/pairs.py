"""From a record with a chosen and a rejected reply to two ordinary records, and from those to one example."""

import re
from collections.abc import Callable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from ..configs.base import MEDIA_KEYS
from ..processors.core.messages import ChatMessage, Media, media_of, parse_messages, texts_of
from ..processors.core.unread import leaves
from ..utils.errors import InputError, located
from .columns import PAIR_ROLES, Columns
from .layouts import Example, read_example
from .rows import unpacked
from .turns import CONVERSATION_KEYS, QUESTION_KEYS, REPLY_KEYS, as_text, fields_of, keyword, without_blanks

_NAMES = {
    role: re.compile(rf"{role}([_ -]?(response|reply|answer|completion|output|messages))?") for role in PAIR_ROLES
}
_REPLY_ROLES = ("assistant", "gpt")
Fields = dict[str, Any]


def read_pair(record: object, given: Columns, read: Callable[[Fields], Example]) -> Example:
    """An example with the chosen conversation in `messages`. What both have before their replies is not learned."""
    shared, (better, worse) = _split(record, given)
    chosen = read(_with_reply(shared, better))
    with located("the rejected reply"):
        media = {
            key.removeprefix("rejected_"): shared[key] for key in without_blanks(shared) if _is_rejected_media(key)
        }
        replaced = {MEDIA_KEYS[key] for key in media}
        others = {key: value for key, value in shared.items() if MEDIA_KEYS.get(key) not in replaced}
        rejected = read(_with_reply(others | media, worse))["messages"]
    sides = parse_messages(chosen["messages"]), parse_messages(rejected)
    if any(side[-1]["role"] != "assistant" for side in sides):
        raise InputError("its chosen and its rejected conversation must each end with a reply. Remove what follows.")
    common = len(list(takewhile(_say_the_same, zip(*sides, strict=False))))
    if common == len(sides[0]) == len(sides[1]) and all(map(is_same_media, *map(media_of, sides))):
        raise InputError("its chosen and its rejected reply are the same. Correct one, or leave the example out.")
    start = min(common, *(len(side) - 1 for side in sides))
    return chosen | {"messages": _after(chosen["messages"], start), "rejected_messages": _after(rejected, start)}


def complete_pair(record: object) -> Example:
    """`read_pair` for a row that a trainer gets. Relative paths start at the working directory."""
    return read_pair(record, {}, lambda fields: read_example(fields, Path.cwd()))


def chosen_record(record: object, given: Columns) -> Fields:
    """`record` as if it had only the chosen reply."""
    shared, (better, _) = _split(record, given)
    return _with_reply(shared, better)


def columns_of_sides(given: Columns) -> Columns:
    """`given` for the two records of a pair, in which the reply has moved."""
    return {role: names for role, names in given.items() if role not in (*PAIR_ROLES, "response")}


def is_same_media(one: Media, other: Media) -> bool:
    """Whether both certainly give the model the same."""
    return one.modality == other.modality and _equal([one.source, one.options], [other.source, other.options])


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    return one is other or (type(one) is type(other) and not hasattr(one, "shape") and one == other)


def _split(record: object, given: Columns) -> tuple[Fields, list[Any]]:
    """The other fields, and the two replies. A reply is None if it is the one that the other fields have."""
    fields = fields_of(record, "an example")
    filled = without_blanks(fields)
    replies: list[Any] = []
    for role in PAIR_ROLES:
        names = given.get(role) or (given.get("response") if role == "chosen" else None)
        names = names or [name for name in fields if _NAMES[role].fullmatch(name) and name not in leaves(given)]
        found = [name for name in names if name in filled]
        if len(found) > 1:
            raise InputError(f"each of {found} could hold the {role} reply. Name one with `--columns {role}=NAME`.")
        # ms-swift's layout keeps the chosen reply where an ordinary example has its reply.
        stands_in = role == "chosen" and not names and ("messages" in filled or filled.keys() & REPLY_KEYS)
        has_other_media = role == "rejected" and any(map(_is_rejected_media, filled))
        if not (found or stands_in or has_other_media):
            keys = f"its keys are {list(filled)}"
            raise InputError(f"it has no {role} reply; {keys}. Give it `{role}`, or pass `--columns {role}=NAME`.")
        replies.append(_as_turns(filled[found[0]]) if found else replies[0] if replies else None)
        fields = {key: value for key, value in fields.items() if key not in names}
    return fields, replies


def _as_turns(value: Any) -> Any:
    """A message or a list of them as a list, also from a table's cell. Anything else is a reply's text."""
    parsed = unpacked("messages", value)
    turns = list(parsed) if isinstance(parsed, list | tuple) else [parsed]
    if turns and all(map(_role_of, turns)):
        return turns
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _with_reply(shared: Fields, reply: Any) -> Fields:
    fields = {key: value for key, value in shared.items() if not _is_rejected_media(key)}
    if reply is None:
        return fields
    fields = {key: value for key, value in fields.items() if key not in REPLY_KEYS}
    is_turns = isinstance(reply, list) and all(map(_role_of, reply))
    layout = next((key for key in CONVERSATION_KEYS if key in without_blanks(fields)), None)
    if is_turns and _role_of(reply[0]) not in _REPLY_ROLES:  # A whole conversation. A question beside it repeats it.
        repeats = CONVERSATION_KEYS + tuple(key for key in QUESTION_KEYS if _is_asked(fields.get(key), reply))
        if extra := next((key for key in QUESTION_KEYS if key in without_blanks(fields) and key not in repeats), None):
            raise InputError(f"its `{extra}` would be ignored, since the replies come with another question. Keep one.")
        return {key: value for key, value in fields.items() if key not in repeats} | {"messages": reply}
    if layout is None:
        return fields | {"response": reply}
    turns = unpacked(layout, fields[layout])
    if not isinstance(turns, list | tuple):
        raise InputError(f"`{layout}` is a {type(turns).__name__}. Give a list of messages.")
    earlier = turns[:-1] if _role_of(turns[-1]) in _REPLY_ROLES else turns
    return fields | {layout: [*earlier, *(reply if is_turns else [{"role": "assistant", "content": as_text(reply)}])]}


def _is_asked(question: object, turns: list[Any]) -> bool:
    """Whether `question`, a text or messages, is a part of the conversation `turns`."""
    if isinstance(question, list):
        return _equal(question, turns[: len(question)])
    contents = (fields.get("content", fields.get("value")) for fields in (fields_of(one, "a message") for one in turns))
    parts = (part for content in contents for part in (content if isinstance(content, list) else [content]))
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in parts)
    return isinstance(question, str) and any(isinstance(text, str) and question.strip() in text for text in texts)


def _role_of(turn: object) -> str:
    fields = fields_of(turn, "a message") if isinstance(turn, Mapping) else {}
    return keyword(fields.get("role") or fields.get("from") or "")


def _is_rejected_media(key: str) -> bool:
    return key.startswith("rejected_") and key.removeprefix("rejected_") in MEDIA_KEYS


def _say_the_same(messages: tuple[Fields, Fields]) -> bool:
    one, other = (message | {"content": texts_of([message]), "weight": None} for message in messages)
    return one == other and len(media_of(messages[:1])) == len(media_of(messages[1:]))


def _after(messages: list[ChatMessage], start: int) -> list[ChatMessage]:
    return [
        message | {"weight": 0} if index < start and message["role"] == "assistant" else message
        for index, message in enumerate(messages)
    ]
