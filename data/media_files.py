"""A record's media: which file goes where in the conversation, and where it lies. No file is opened."""

import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from ..processors.core.messages import Media
from ..processors.media.sources import describe, is_base64
from ..utils.errors import InputError


class MediaColumn:
    """The files that a record lists for one modality, dealt out to its tags or empty parts."""

    def __init__(self, record: Mapping[str, Any], modality: str) -> None:
        names = [name for name in (modality, f"{modality}s") if name in record]
        if len(names) > 1:
            raise InputError(f"it has both `{names[0]}` and `{names[1]}`. Keep one.")
        self.modality, self.name = modality, names[0] if names else f"{modality}s"
        value = record.get(self.name, [])
        if isinstance(value, Mapping) and all(str(key).startswith("<") for key in value):
            self.files = {tag: file for tag, file in value.items() if file is not None}
        else:
            self.files = dict(enumerate(value if isinstance(value, list | tuple) else [value]))
        self._asked: list[str | int] = []

    def take(self, key: str | int | None = None) -> Any:
        """The file for a tag or an index, or else the next one. `check` tells whether there was one."""
        if key is None or (key == f"<{self.modality}>" and key not in self.files):
            key = len(self._asked)
        self._asked.append(key)
        return self.files.get(key)

    @property
    def unused(self) -> bool:
        return not self._asked

    def check(self) -> None:
        if set(self._asked) == self.files.keys():
            return
        if len(self._asked) == len(self.files):
            raise InputError(
                f"its text asks for the {self.modality}s {self._asked}, but `{self.name}` has {list(self.files)}. "
                "Use the same tags in both."
            )
        hint = "" if self.files else " To keep a tag as text, write the content as a list of text parts."
        raise InputError(
            f"it has {len(self._asked)} <{self.modality}> tag(s) or empty {self.modality} part(s), but "
            f"{len(self.files)} file(s) in `{self.name}`. Give each file one tag, outside the replies.{hint}"
        )


def media_part(media: Media, root: Path) -> dict[str, Any]:
    """The message part for `media`, with every path made absolute."""
    options = dict(media.options)
    if "audio_track" in options:
        options["audio_track"] = _locate(options["audio_track"], "audio", root)
    source = _locate(media.source, media.modality, root)
    key = media.modality
    if isinstance(source, str):
        key = "url" if _is_url(source) else "base64" if is_base64(source) and not os.path.isfile(source) else "path"
    return {"type": media.modality, key: source, **options}


def _locate(source: object, modality: str, root: Path) -> Any:
    if isinstance(source, Mapping) and source.keys() <= {"bytes", "path"}:  # As `datasets` stores media.
        source = source.get("bytes") or source.get("path")
    if source is None or isinstance(source, int | float):
        raise InputError(f"one {modality} is given as {source!r}. Give its path.")
    if modality == "video" and isinstance(source, list | tuple):
        return [_locate(frame, "frame", root) for frame in source]
    if not isinstance(source, str | os.PathLike):
        return source
    name = os.fspath(source)
    if _is_url(name.strip()):
        return name.strip()
    if name.lower().startswith("file:"):
        name = url2pathname(urlparse(name).path)
    plain = name.strip().replace("\\", "/")
    # macOS writes accents as separate characters, so a name and its file may differ in that.
    for spelling in (name, plain, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))):
        if os.path.isfile(path := os.path.join(root, os.path.expanduser(spelling))):
            return path
    if is_base64(name):
        return name
    cause = "it is a folder" if os.path.isdir(root / plain) else "there is no such file"
    raise InputError(
        f"{modality} {describe(name)}: {cause}. Correct the path, or name the folder that paths start from as the "
        f"media root (now {root})."
    )


def _is_url(name: str) -> bool:
    return name[:6].lower().startswith(("http:", "https:", "data:"))
