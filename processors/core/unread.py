"""Refusing media under a key that nothing reads. The value decides, since such keys have any name."""

import mimetypes
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from PIL import Image

from ...configs.base import TOKEN_TYPES
from ...utils.errors import InputError
from ..media.kind import find_modality
from ..media.sources import describe, is_base64

# What Python's own table lacks. The system's table is left out, since it differs between machines.
_SUFFIXES = {"image": "webp avif heic jfif", "video": "mkv m4v flv wmv ogv m2ts", "audio": "flac m4a ogg oga wma"}
_TYPES = mimetypes.MimeTypes().types_map[True]
_TYPES |= {f".{suffix}": f"{modality}/" for modality, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_LONGEST_NAME = 4096


def refuse_unread_media(fields: Mapping[str, Any], used: Sequence[tuple[str, Any]], root: Path) -> None:
    """Refuse any of `fields` that holds or names media other than the sources that are `used`."""
    for key, value in fields.items():
        if str(key).startswith("_") or (key == "metadata" and used):
            continue
        for leaf in leaves(value):
            if (modality := modality_of(leaf, root)) and not is_among(leaf, modality, used, root):
                raise InputError(
                    f"its `{key}` would be ignored, and holds the {modality} {describe(leaf)}. List that under "
                    f"`{modality}s`, or rename the key to `_{key}` if the model is not meant to get it."
                )


def modality_of(value: object, root: Path) -> str | None:
    """What `value` holds or names: by its type, by its extension, or else by its content."""
    if isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 3:
        return "image"
    if isinstance(value, Mapping):
        return "audio"
    if isinstance(value, str | os.PathLike):
        value = str(value).strip()
        stated = value[5:].partition("/")[0] if value.startswith("data:") else _TYPES.get(_name(value).suffix, "")
        if (kind := stated.partition("/")[0]) in TOKEN_TYPES:
            return kind
        value = root / value if not stated and is_file(value, root) else value if is_base64(value) else None
    if isinstance(value, str | Path | bytes):
        with suppress(InputError):
            return find_modality(value)
    return None


def is_among(value: object, modality: str, used: Sequence[tuple[str, Any]], root: Path) -> bool:
    """Whether `value` is just another name for one of the sources `used`."""
    sources = [(kind, leaf) for kind, source in used for leaf in leaves(source)]
    if not isinstance(value, str | os.PathLike):
        return any(value is source for _, source in sources)
    names = [str(source) for _, source in sources if isinstance(source, str | os.PathLike)]
    if is_file(str(value), root) and (files := [root / name for name in names if is_file(name, root)]):
        return any((root / value).samefile(file) for file in files)
    if str(value) in names or ((stem := _name(str(value)).stem) and stem in (_name(name).stem for name in names)):
        return True
    # Content that is stored in the data has no name to compare. Beside it, a name of no file says where it came from.
    is_stored = any(kind == modality and not isinstance(source, str | os.PathLike) for kind, source in used)
    return is_stored and not is_file(str(value), root)


def is_file(name: str, root: Path) -> bool:
    return len(name) <= _LONGEST_NAME and os.path.isfile(os.path.join(root, name))


def _name(text: str) -> PurePosixPath:
    """The path in a name or a URL, or an empty one for a text of several lines."""
    text = re.sub(r"[?#].*", "", text) if "://" in text[:16] else text
    return PurePosixPath("" if len(text) > _LONGEST_NAME or "\n" in text else text.replace("\\", "/").lower())


def leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping) and "array" not in value:  # That is how `datasets` gives audio.
        value = list(value.values())
    if isinstance(value, list | tuple):
        yield from (leaf for entry in value if not isinstance(entry, int | float) for leaf in leaves(entry))
    elif value is not None:
        yield value
