"""From a record in any of the known layouts to a row in transformers' chat format."""

import json
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..configs.base import TOKEN_TYPES
from ..configs.errors import InputError, located
from ..processors.messages import Media, Message, media_of, parse_messages
from .media_files import MediaColumn, media_part

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
    "observation": "tool",
}
# The line break on either side of a tag belongs to it.
_TAG = re.compile(rf"(?:\r?\n)?(<({'|'.join(TOKEN_TYPES)})(?:_\d+)?>)(?:\r?\n)?")
_LOOKS_LIKE_MEDIA = re.compile(r"(image|img|picture|photo|video|audio|sound)s?[_ -]?((path|file|filename|url)s?)?")


def read_row(record: Any, root: Path) -> dict[str, Any]:
    """A row with `messages`, whose content is typed parts. Relative media paths start at `root`."""
    fields = _fields(record, "a row")
    layout, turns = _turns(fields)
    messages = parse_messages(turns)
    _place_media(fields, layout, messages, [isinstance(turn.get("content"), str) for turn in turns])
    _check_conversation(messages)
    for message in messages:
        message["content"] = [
            media_part(part, root) if isinstance(part, Media) else _text_part(part) for part in message["content"]
        ]
    extras = {"tools": _json_field(fields, "tools", list)}
    extras["chat_template_kwargs"] = _json_field(fields, "chat_template_kwargs", dict)
    return {"messages": messages} | {name: value for name, value in extras.items() if value}


def _keyword(text: Any) -> str:
    return unicodedata.normalize("NFKC", str(text)).strip().lower()


def _fields(entry: Any, what: str) -> dict[str, Any]:
    """An object's fields under lower-case keys, without those that are None, as `datasets` leaves absent ones."""
    if not isinstance(entry, Mapping):
        raise InputError(f"{what} must be an object with keys, not a {type(entry).__name__}. Write it in braces.")
    fields = {_keyword(key): value for key, value in entry.items() if value is not None}
    if len(fields) < sum(value is not None for value in entry.values()):
        raise InputError(f"{what} has keys that differ only in case or spaces: {list(entry)}. Keep one.")
    return fields


def _is_blank(value: Any) -> bool:
    return isinstance(value, str | list | tuple | dict) and not value


def _turns(fields: dict[str, Any]) -> tuple[str, list[Message]]:
    """The key that holds the conversation, and its messages under transformers' names."""
    keys = [key for key in ("messages", "conversations", "completion") if not _is_blank(fields.get(key, ""))]
    if len(keys) > 1:
        raise InputError(f"it has both `{keys[0]}` and `{keys[1]}`. Keep one.")
    if not keys or (keys == ["completion"] and "prompt" not in fields):
        raise InputError(
            f"it has no conversation; its keys are {list(fields)}. Give it `messages`, `conversations`, or `prompt` "
            "and `completion`."
        )
    if keys == ["completion"]:
        prompt = _messages(fields, "prompt", "user")
        turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
        turns += _messages(fields, "completion", "assistant")
    else:
        turns = _messages(fields, keys[0])
    if system := fields.get("system"):
        if turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": system})
        elif turns[0].get("content") != system:
            raise InputError("it has both `system` and a system message, and they differ. Keep one.")
    return keys[0], turns


def _messages(fields: dict[str, Any], key: str, role_of_text: str | None = None) -> list[Message]:
    turns = fields[key]
    if role_of_text and isinstance(turns, str):
        return [{"role": role_of_text, "content": turns}]
    if not isinstance(turns, list | tuple):
        raise InputError(f"`{key}` is a {type(turns).__name__}. Give a list of messages.")
    messages = []
    for index, turn in enumerate(turns):
        with located(f"message {index}"):
            messages.append(_message(turn))
    return messages


def _message(turn: Any) -> Message:
    message = _fields(turn, "a message")
    for name, alias in (("role", "from"), ("content", "value"), ("weight", "loss")):
        if alias in message:
            if name in message:
                raise InputError(f"it has both `{name}` and `{alias}`. Keep one.")
            message[name] = message.pop(alias)
    if _keyword(role := message.get("role")) not in _ROLES:
        raise InputError(f"its role is {role!r}. Set `role` or `from` to one of: {', '.join(_ROLES)}.")
    message["role"] = _ROLES[_keyword(role)]
    weight = message.pop("weight", 1)
    if _keyword(weight) in ("0", "0.0", "false"):
        message["weight"] = 0
    elif _keyword(weight) not in ("1", "1.0", "true"):
        raise InputError(f"its `weight` is {weight!r}. Use 1 to learn the reply and 0 not to.")
    if isinstance(message.get("content"), list | tuple):
        message["content"] = [_part(part) for part in message["content"]]
    return message


def _part(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return part
    fields = _fields(part, "a part")
    return fields | {"type": _keyword(fields["type"])} if "type" in fields else fields


def _place_media(fields: dict[str, Any], layout: str, messages: list[Message], plain: list[bool]) -> None:
    """Fill empty parts and tags from the record's lists. `plain` says which messages' content was one string."""
    listed = {name: value for name, value in fields.items() if not _is_blank(value)}
    columns = {modality: MediaColumn(listed, modality) for modality in TOKEN_TYPES}
    for media in media_of(messages):
        if media.source is None:
            index = media.options.pop("index", None)
            media.source = columns[media.modality].take(index if isinstance(index, int) else None)

    # In typed parts a tag is ordinary text, unless files are waiting for one.
    in_parts = {modality: column for modality, column in columns.items() if column.files and column.unused}
    in_strings = dict(columns)
    if layout == "conversations" and "video" in listed and not columns["image"].files:
        in_strings["image"] = columns["video"]  # LLaVA has one tag for both.
    for message, is_plain in zip(messages, plain, strict=True):
        if message["role"] != "assistant":
            tagged = in_strings if is_plain else in_parts
            message["content"] = [piece for part in message["content"] for piece in _split_at_tags(part, tagged)]

    pictures = columns["image"]
    question = next((message for message in messages if message["role"] == "user"), None)
    if question and pictures.unused and _needs_no_tag(fields, layout, len(pictures.files)):
        question["content"][:0] = [Media("image", pictures.take(key)) for key in pictures.files]
    for column in columns.values():
        column.check()
    if not media_of(messages) and (name := next(filter(_LOOKS_LIKE_MEDIA.fullmatch, listed), None)):
        raise InputError(f"its `{name}` would be ignored. List media under `images`, `videos` or `audios`, with tags.")


def _needs_no_tag(fields: dict[str, Any], layout: str, pictures: int) -> bool:
    """MiniCPM-V's layout puts one untagged picture first, and TRL's prompts all of theirs."""
    if layout == "conversations":
        return pictures == 1 and "image" in fields and "role" in map(_keyword, fields[layout][0])
    return layout == "completion"


def _split_at_tags(part: str | Media, columns: Mapping[str, MediaColumn]) -> list[str | Media]:
    if isinstance(part, Media):
        return [part]
    pieces: list[str | Media] = []
    done = 0
    for tag in _TAG.finditer(part):
        if column := columns.get(tag[2]):
            name = tag[1].replace(tag[2], column.modality)
            pieces += [part[done : tag.start()], Media(column.modality, column.take(name))]
            done = tag.end()
    return [piece for piece in (*pieces, part[done:]) if piece] if pieces else [part]


def _check_conversation(messages: list[Message]) -> None:
    learned = [message["role"] == "assistant" and message.get("weight") != 0 for message in messages]
    if not any(learned):
        raise InputError("it has no reply to learn. Add an assistant message whose `weight` is not 0.")
    for index, message in enumerate(messages):
        if message.get("tool_calls") or any(isinstance(part, Media) or part.strip() for part in message["content"]):
            continue
        if learned[index]:
            raise InputError(f"message {index} is empty, so it is no reply to learn. Write it, or give it `weight` 0.")
        if message["role"] == "user":
            raise InputError(f"message {index} is empty. Give it a text or media.")


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": unicodedata.normalize("NFC", text)}


def _json_field(fields: dict[str, Any], name: str, kind: type) -> Any:
    """A field that ms-swift and LLaMA-Factory store as JSON text, and others as it is."""
    value = fields.get(name) or kind()
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"`{name}` is not valid JSON ({error}). Give a {kind.__name__}.") from None
    if not isinstance(value, kind):
        raise InputError(f"`{name}` is a {type(value).__name__}. Give a {kind.__name__}.")
    return value
