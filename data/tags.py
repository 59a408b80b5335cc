"""Putting the files that a record lists where its conversation has tags, such as `<image>`, or empty parts."""

import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from ..configs.base import MEDIA_KEYS, TOKEN_TYPES
from ..processors.core.messages import Media, Message, parse_messages
from ..utils.errors import InputError
from .media_files import modality_of
from .values import is_filled

# The line break on either side of a tag belongs to it.
TAG = re.compile(rf"(?:\r?\n)?(<({'|'.join(TOKEN_TYPES)})(?:_\d+)?>)(?:\r?\n)?")
PATH_IN_TAGS = re.compile(rf"(?:\r?\n)?<(img|{'|'.join(TOKEN_TYPES)})>([^<>\n]+)</\1>(?:\r?\n)?")


class FileList:
    """The files that a record lists for one kind of tag, by position or by tag. Documents count as images."""

    def __init__(self, modality: str) -> None:
        self.modality = modality
        self.files: dict[str | int, Media] = {}
        self.taken: list[str | int] = []

    def take(self, key: str | int | None = None) -> Media:
        """The file for a tag or an index, or else the next one. `check` reports if there was none."""
        if key is None or (key == f"<{self.modality}>" and key not in self.files):
            key = len(self.taken)
        self.taken.append(key)
        return self.files.get(key) or Media(self.modality, None)

    def check(self) -> None:
        if set(self.taken) == self.files.keys():
            return
        if len(self.taken) == len(self.files):
            raise InputError(f"its text has the tags {self.taken}, but it lists {list(self.files)}. Use the same tags.")
        hint = "" if self.files else " To keep a tag as text, write the content as a list of text parts."
        raise InputError(
            f"it has {len(self.taken)} <{self.modality}> tag(s) or empty {self.modality} part(s), but "
            f"{len(self.files)} file(s) in `{self.modality}s`. Give each file one tag, outside the replies.{hint}"
        )


def place_media(turns: list[Message], lists: dict[str, FileList], root: Path, needs_tags: bool) -> list[Message]:
    """Parse `turns` and put the files of `lists` in place. Files without a tag go first, unless `needs_tags`."""
    turns = [_with_inline_media(turn, root) for turn in turns]
    messages = parse_messages(turns)
    for parts in (message["content"] for message in messages):
        for position, part in enumerate(parts):
            if isinstance(part, Media) and part.source is None:
                index = part.options.pop("index", None)
                file = lists.get(part.modality, lists["image"]).take(index if isinstance(index, int) else None)
                parts[position] = Media(file.modality, file.source, part.options)

    def take(tag: re.Match[str], active: Collection[str]) -> Media | None:
        listed = lists[tag[2]]
        return listed.take(tag[1].replace(tag[2], listed.modality)) if tag[2] in active else None

    # In a typed text part a tag is ordinary text, unless the record lists files that have no place yet.
    waiting = [modality for modality, listed in lists.items() if listed.files and not listed.taken]
    for message, turn in zip(messages, turns, strict=True):
        active = lists if isinstance(turn.get("content"), str) else waiting
        if message["role"] != "assistant":
            message["content"] = _split(message["content"], TAG, partial(take, active=active))

    question = next((message["content"] for message in messages if message["role"] == "user"), None)
    for listed in reversed(lists.values()):
        are_documents = all(file.modality == "document" for file in listed.files.values())  # No layout tags these.
        if question is not None and not listed.taken and (are_documents or not needs_tags):
            question[:0] = [listed.take(key) for key in listed.files]
    for listed in lists.values():
        listed.check()
    return messages


def _with_inline_media(turn: Message, root: Path) -> Message:
    """`turn` with a part for each path between tags, and for each tag whose file the message itself lists."""
    if turn["role"] == "assistant" or not isinstance(text := turn.get("content"), str):
        return turn
    listed = {modality for key, modality in MEDIA_KEYS.items() if is_filled(turn.get(key))}

    def named_file(tags: re.Match[str]) -> object:
        is_media = "://" in tags[2] or modality_of(tags[2], root)
        return is_media and Media(tags[1].replace("img", "image"), tags[2].strip())

    parts = _split(_split([text], PATH_IN_TAGS, named_file), TAG, lambda tag: tag[2] in listed and Media(tag[2], None))
    return turn if parts == [text] else turn | {"content": parts}


def _split(parts: list[object], pattern: re.Pattern[str], replace: Callable[[re.Match[str]], object]) -> list[object]:
    """`parts` with each match in their texts replaced by a part of its own, where `replace` returns one."""
    pieces: list[object] = []
    for part in parts:
        done = 0
        for match in pattern.finditer(part) if isinstance(part, str) else ():
            if replacement := replace(match):
                pieces += filter(None, (match.string[done : match.start()], replacement))
                done = match.end()
        pieces += filter(None, [str(part)[done:]]) if done else [part]
    return pieces
