"""From a record in any of the known layouts to an example in transformers' chat format."""

import json
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from ..configs.base import MEDIA_KEYS, TOKEN_TYPES
from ..processors.core.messages import (
    ChatMessage,
    Media,
    Message,
    media_of,
    parse_messages,
    sources_of,
    texts_of,
)
from ..processors.core.unread import is_among, is_file, modality_of
from ..utils.errors import InputError
from .ignored import refuse_ignored, refuse_marked, refuse_named_files
from .media_files import MediaColumn, media_part
from .rows import REFERENCES
from .turns import CONVERSATION_KEYS, HISTORY_KEY, SYSTEM_KEY, fields_of, find_layout, read_turns, without_blanks

# The line break on either side of a tag belongs to it.
_TAG = re.compile(rf"(?:\r?\n)?(<({'|'.join(TOKEN_TYPES)})(?:_\d+)?>)(?:\r?\n)?")
_PATH_IN_TAGS = re.compile(rf"(?:\r?\n)?<(img|{'|'.join(TOKEN_TYPES)})>([^<>\n]+)</\1>(?:\r?\n)?")


class Example(TypedDict):
    """One conversation to train on or to answer."""

    messages: list[ChatMessage]
    tools: NotRequired[list[dict[str, Any]]]
    chat_template_kwargs: NotRequired[dict[str, Any]]  # Keywords of `apply_chat_template`.
    rejected_messages: NotRequired[list[ChatMessage]]  # For DPO, the conversation with the worse reply.
    _references: NotRequired[list[str]]  # All right answers, where there are more than the last reply.


def read_example(record: object, root: Path, needs_reply: bool = True) -> Example:
    """An example with `messages`, whose content is typed parts. Relative media paths start at `root`."""
    fields = fields_of(record, "an example")
    layout, turns, keys = read_turns(fields, needs_reply)
    messages = parse_messages([_with_own_media(turn, root) for turn in turns], root)
    _place_media(fields, layout, messages, [isinstance(turn.get("content"), str) for turn in turns])
    refuse_ignored(without_blanks(fields), keys, layout, messages, root)
    if needs_reply:
        refuse_marked(without_blanks(fields), layout, messages)
    refuse_named_files(turns, messages, root)
    _check_conversation(messages, needs_reply)
    for message in messages:
        message["content"] = [
            media_part(p, root) if isinstance(p, Media) else _text_part(p) for p in message["content"]
        ]
    extras = {"tools": _json_field(fields, "tools", list)}
    extras["chat_template_kwargs"] = _json_field(fields, "chat_template_kwargs", dict)
    extras[REFERENCES] = fields.get(REFERENCES)
    return cast(Example, {"messages": messages} | {name: value for name, value in extras.items() if value})


def complete_example(example: Mapping[str, Any]) -> Mapping[str, Any]:
    """`example` with all that the model is to get in its `messages`. One that is complete already is only checked."""
    fields, root = without_blanks(fields_of(example, "an example")), Path.cwd()
    if "messages" not in example:
        return read_example(example, root) if find_layout(fields) else example
    turns = fields.get("messages")
    plain = isinstance(turns, list | tuple) and all(_is_plain(turn) for turn in turns)
    is_spread = any(SYSTEM_KEY.fullmatch(key) or HISTORY_KEY.fullmatch(key) for key in fields)
    if not plain or is_spread or isinstance(fields.get("tools"), str):
        return read_example(example, root)
    messages = parse_messages(turns)
    used = [(modality, source) for modality, source in sources_of(messages) if source is not None]
    for modality in TOKEN_TYPES:  # TRL copies a column's media into the messages, and keeps the column.
        files = MediaColumn(fields, modality).files.values()
        others = (
            isinstance(one, str) and is_file(one, root) and not is_among(one, modality, used, root) for one in files
        )
        if len(files) > sum(kind == modality for kind, _ in used) or any(others):
            return read_example(example, root)
    refuse_ignored(fields, ["messages"], "messages", messages, root)
    refuse_marked(fields, "messages", messages)
    refuse_named_files(fields["messages"], messages, root)
    return {name: fields.get(name) for name in ("tools", "chat_template_kwargs", REFERENCES)} | {"messages": messages}


def question_of(example: Example) -> list[ChatMessage]:
    """The messages without the reply at their end."""
    messages = list(example["messages"])
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return messages


def options_of(example: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The keywords of `apply_chat_template` for `example`, whose own override `defaults`."""
    return {"tools": example.get("tools"), **(defaults or {}), **(example.get("chat_template_kwargs") or {})}


def all_messages(example: Example) -> list[ChatMessage]:
    return [*example["messages"], *example.get("rejected_messages", ())]


def references_of(example: Example) -> list[str]:
    """The right answers. There are none if the conversation does not end with a reply."""
    [last] = parse_messages(example["messages"][-1:])
    text = "".join(texts_of([last])) if last["role"] == "assistant" and last.get("weight") != 0 else ""
    return example.get("_references") or ([text] if text.strip() else [])


def _is_plain(turn: object) -> bool:
    """Whether the processor reads `turn` as `read_example` would."""
    if not isinstance(turn, Mapping) or without_blanks(fields_of(turn, "a message")).keys() & {"from", *MEDIA_KEYS}:
        return False
    content = turn.get("content")
    return not _PATH_IN_TAGS.search(content) if isinstance(content, str) else isinstance(content, list | tuple | None)


def _with_own_media(turn: Message, root: Path) -> Message:
    """`turn` with a part for each path between tags, and for each tag whose file the message itself lists."""
    if turn["role"] == "assistant" or not isinstance(text := turn.get("content"), str):
        return turn
    own = {MEDIA_KEYS[key] for key in without_blanks(turn) if key in MEDIA_KEYS}
    places = {tag.span(): {"type": tag[2]} for tag in _TAG.finditer(text) if tag[2] in own}
    for tag in _PATH_IN_TAGS.finditer(text):
        if "://" in tag[2] or modality_of(tag[2], root):
            places = {span: part for span, part in places.items() if span[0] != tag.start()}
            places[tag.span()] = {"type": tag[1].replace("img", "image"), "path": tag[2].strip()}
    parts: list[object] = []
    done = 0
    for (start, end), part in sorted(places.items()):
        parts, done = [*parts, text[done:start], part], end
    return turn | {"content": [part for part in (*parts, text[done:]) if part]} if places else turn


def _place_media(fields: dict[str, Any], layout: str, messages: list[Message], plain: list[bool]) -> None:
    """Fill empty parts and tags from the record's lists. `plain` says which messages' content was one string."""
    listed = without_blanks(fields)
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

    question = next((message for message in messages if message["role"] == "user"), None)
    untagged = [column for column in columns.values() if column.unused and _needs_no_tag(fields, layout, column)]
    if question:
        question["content"][:0] = [Media(one.modality, one.take(key)) for one in untagged for key in one.files]
    for column in columns.values():
        column.check()


def _needs_no_tag(fields: dict[str, Any], layout: str, column: MediaColumn) -> bool:
    """MiniCPM-V's layout puts one untagged image first, and the layouts of a question and a reply all their media."""
    if layout == "conversations":
        return column.name == "image" and len(column.files) == 1 and "role" in fields_of(fields[layout][0], "a message")
    return layout not in CONVERSATION_KEYS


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


def _check_conversation(messages: list[Message], needs_reply: bool) -> None:
    learned = [needs_reply and message["role"] == "assistant" and message.get("weight") != 0 for message in messages]
    if needs_reply and not any(learned):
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
