"""Checking chat messages and bringing them into one form, in which content is a list of texts and `Media`."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from ..configs.base import TOKEN_TYPES
from ..configs.errors import InputError, located

Message = dict[str, Any]

# OpenAI's kinds of part, and the two that servers have added: the modality, and the key of the source.
_NESTED_PARTS = {
    "image_url": ("image", "url"),
    "video_url": ("video", "url"),
    "audio_url": ("audio", "url"),
    "input_audio": ("audio", "data"),
}
# The other fields of a message that code or templates rely on.
_FIELD_TYPES: dict[str, tuple[Any, str]] = {
    "tool_calls": (list | tuple, "a list"),
    "tool_call_id": (str | int, "a string"),
    "reasoning_content": (str, "a string"),
    "weight": (Real | np.bool_, "0 or 1"),
}
_MEDIA_TAG = re.compile(f"<({'|'.join(TOKEN_TYPES)})>")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(eq=False)
class Media:
    """A picture, video or sound of a prompt. `loaded` keeps what was read from `source`, so that it is read once."""

    modality: str
    source: Any
    options: dict[str, Any] = field(default_factory=dict)
    loaded: Any = None


def is_batch(conversation: Any) -> bool:
    return (
        isinstance(conversation, list | tuple) and len(conversation) > 0 and isinstance(conversation[0], list | tuple)
    )


def parse_messages(messages: Any) -> list[Message]:
    """Copies of `messages` whose content is a list of strings and `Media`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("a conversation must be a list of at least one message, each with `role` and `content`.")
    parsed = []
    for index, message in enumerate(messages):
        with located(f"message {index}"):
            parsed.append(_parse_message(message))
    return parsed


def media_of(messages: Sequence[Message]) -> list[Media]:
    return [part for message in messages for part in message["content"] if isinstance(part, Media)]


def texts_of(messages: Sequence[Message]) -> list[str]:
    return [part for message in messages for part in message["content"] if isinstance(part, str)]


def warn_of_lost_media(messages: Sequence[Message]) -> None:
    """Warn of a training sample with tags and no media. A trainer that drops the column of files leaves such a one."""
    questions = texts_of([message for message in messages if message["role"] == "user"])
    if messages[-1]["role"] == "assistant" and not media_of(messages) and any(map(_MEDIA_TAG.search, questions)):
        warnings.warn(
            "A message has a tag such as <video> but no media, so the tag is ordinary text. If the files lie in a "
            "column of the dataset, train with `polyvlm.ChatCollator`.",
            stacklevel=3,
        )


def check_text(text: str) -> str:
    """`text`, if a tokenizer can take it."""
    if found := _SURROGATE.search(text):
        raise InputError(
            f"its text has the lone surrogate {found[0]!r} at position {found.start()}. Decode it with the encoding "
            "that it was saved in."
        )
    return text


def _without_nones(entry: Mapping[str, Any]) -> dict[str, Any]:
    # `datasets` gives every dict of a column all keys, with None for those it did not have.
    return {key: value for key, value in entry.items() if value is not None}


def _parse_message(message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise InputError("it has no `role`. Write it as {'role': 'user', 'content': ...}.")
    fields = _without_nones(message)
    if "content" not in fields and "tool_calls" not in fields:
        raise InputError("it has no `content`. Give it a string or a list of parts.")
    for name, (types, wanted) in _FIELD_TYPES.items():
        if name in fields and not isinstance(fields[name], types):
            raise InputError(f"its `{name}` is a {type(fields[name]).__name__}. Give {wanted}.")
    content = fields.get("content", "")
    if isinstance(content, str):
        content = [content]
    if not isinstance(content, list | tuple):
        raise InputError(f"its `content` is a {type(content).__name__}. Give a string or a list of parts.")
    return fields | {"role": check_text(fields["role"]), "content": [_parse_part(part) for part in content]}


def _parse_part(part: Any) -> str | Media:
    if isinstance(part, str | Media):
        return check_text(part) if isinstance(part, str) else part
    if not isinstance(part, Mapping):
        raise InputError(f"a part is a {type(part).__name__}. Write it as {{'type': 'image', 'image': ...}}.")
    fields = _without_nones(part)
    kind = fields.pop("type", None)
    if not isinstance(kind, str) or kind not in ("text", *_NESTED_PARTS, *TOKEN_TYPES):
        raise InputError(f"a part has the type {kind!r}. Use one of: text, {', '.join(TOKEN_TYPES)}.")
    if kind == "text":
        if not isinstance(fields.get("text"), str):
            raise InputError("a text part has no string under `text`. Write it as {'type': 'text', 'text': ...}.")
        return check_text(fields["text"])
    if kind in _NESTED_PARTS:
        (modality, key), source = _NESTED_PARTS[kind], fields.get(kind)
        return Media(modality, source.get(key) if isinstance(source, Mapping) else source)
    sources = [fields.pop(key) for key in (kind, "path", "url", "base64") if key in fields]
    if len(sources) > 1:
        raise InputError(f"one {kind} part names {len(sources)} sources. Give each a part of its own.")
    return Media(kind, sources[0] if sources else None, fields)
