"""What kind of media a cell names, and where its file lies."""

import mimetypes
import os
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from PIL import Image

from ..processors.core.messages import PART_TYPES, Media
from ..processors.media.document import Pages
from ..processors.media.kind import find_modality
from ..processors.media.sources import describe, is_base64
from ..utils.errors import InputError

# Python's own table, with what it lacks. The system's table is left out, since it differs between machines.
_TYPES = mimetypes.MimeTypes().types_map[True] | {".svg": "text/svg"}
_TYPES |= dict.fromkeys((".webp", ".avif", ".heic", ".jfif"), "image/")
_TYPES |= dict.fromkeys((".mkv", ".m4v", ".flv", ".wmv", ".ogv", ".m2ts"), "video/")
_TYPES |= dict.fromkeys((".flac", ".m4a", ".ogg", ".oga", ".wma"), "audio/")
_LONGEST_PATH = 4096


def modality_of(value: object, root: Path) -> str | None:
    """The type of part for what `value` holds or names. A file is opened only if its extension is unknown."""
    if isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 3:
        return "image"
    if isinstance(value, Mapping):  # Decoded audio.
        return "audio"
    if isinstance(value, str | os.PathLike):
        name = str(value).strip()
        if (stated := _stated_type(name)) in PART_TYPES:
            return stated
        value = root / name if not stated and is_file(name, root) else name if is_base64(name) else None
    with suppress(InputError):
        return find_modality(value) if isinstance(value, str | Path | bytes) else None
    return None


def is_file(name: object, root: Path = Path()) -> bool:
    return isinstance(name, str | Path) and len(str(name)) <= _LONGEST_PATH and os.path.isfile(os.path.join(root, name))


def media_part(media: Media, root: Path, pages: Pages) -> dict[str, Any]:
    """The message part for `media`, with absolute paths. `pages` is the default for documents."""
    modality, options = media.modality, dict(media.options)
    source = _locate(media.source, modality, root)
    if modality == "image" and isinstance(source, str) and _stated_type(source) == "document":
        modality = "document"
    if modality == "document" and pages is not None:
        options.setdefault("pages", pages)
    if "audio_track" in options:
        options["audio_track"] = _locate(options["audio_track"], "audio", root)
    key = modality
    if isinstance(source, str):
        key = "url" if _is_url(source) else "base64" if is_base64(source) and not is_file(source) else "path"
    return {"type": modality, key: source, **options}


def _stated_type(name: str) -> str:
    """What the extension of a path or a URL, or the header of a data URI, states: "image", "text" and so on."""
    path = re.sub(r"[?#].*", "", name) if "://" in name[:16] else "" if "\n" in name else name
    stated = name[5:64] if name.startswith("data:") else _TYPES.get(os.path.splitext(path)[1].lower(), "")
    return "document" if stated.startswith(("application/pdf", "image/tiff")) else stated.partition("/")[0]


def _locate(source: object, modality: str, root: Path) -> object:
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
