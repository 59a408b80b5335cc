"""Opening a source: a path, a URL, base64 text, bytes or an open file."""

import base64
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from numbers import Real
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from urllib.parse import unquote, unquote_to_bytes
from urllib.request import url2pathname

import numpy as np
import torch

from ...utils.errors import InputError
from ..core.limits import enforce
from .download import BLOCK, download, hide_credentials

_SHORTEST_BASE64 = 32  # Shorter than any media file, longer than most mistyped names.
_LONGEST_PATH = 4096
_IN_MEMORY = 32 * 2**20  # A longer download or stream goes to a temporary file.
_NO_FILE = "there is no such file. Check the path."


class SourceFile(io.RawIOBase, IO[bytes]):
    """An opened `source`, which can be passed as a source again. It has no name, so decoders see no extension.

    It keeps its own position, so several of them can take turns on one `file`.
    """

    def __init__(self, file: IO[bytes], source: object) -> None:
        self.file, self.source, self.position = file, source, 0
        file.seek(0, os.SEEK_END)
        self.size = file.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        content = self.read_at(self.position, size)
        self.position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        memoryview(buffer).cast("B")[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position < 0:
            return -1  # FFmpeg tries such positions, and expects this answer.
        self.position = position
        return position

    def read_at(self, offset: int, size: int) -> bytes:
        self.file.seek(min(offset, self.size))
        # A damaged header may ask for far more than there is, and Python would allocate it.
        return self.file.read(min(size, self.size))


def describe(source: object) -> str:
    """A short name for `source` in an error message, without a URL's credentials."""
    if isinstance(source, SourceFile):
        return describe(source.source)
    name = source.get("path") if isinstance(source, Mapping) else source
    if not isinstance(name, str | os.PathLike):
        name = getattr(source, "name", None) or getattr(source, "filename", None)
    if not name or not isinstance(name, str | os.PathLike):
        return f"given as {type(source).__name__}"
    name = hide_credentials(str(name))
    return repr(name if len(name) <= 200 else f"{name[:60]}...{name[-60:]}")


def is_base64(name: str) -> bool:
    """Whether `name` looks like base64 content and not like a path: it is long and has no dot."""
    return len(name) >= 72 and re.fullmatch(r"[A-Za-z0-9+/\r\n]+=*\s*", name) is not None


def holds_samples(source: object) -> bool:
    """Whether `source` is bare samples, without a rate. `datasets` returns an array as a list."""
    return isinstance(source, np.ndarray | torch.Tensor) or (
        isinstance(source, list) and len(source) > 0 and isinstance(source[0], Real)
    )


def to_array(source: object) -> np.ndarray:
    """An array, a tensor or nested lists as an array."""
    try:
        if not isinstance(source, torch.Tensor):
            return np.asarray(source)
        tensor = source.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(f"it is no regular array of numbers ({error}). Pass a dense array.") from error


@contextmanager
def open_source(source: object) -> Iterator[SourceFile]:
    """A seekable file for a path, URL, data URI, base64 text, bytes or open file, at its start."""
    with ExitStack() as stack:
        file = source if isinstance(source, SourceFile) else SourceFile(stack.enter_context(_open(source)), source)
        if not file.size:
            raise InputError("the file is empty. Check that it was written or downloaded completely.")
        file.seek(0)
        yield file


def _open(source: object) -> AbstractContextManager[IO[bytes]]:
    if isinstance(source, Mapping) and (source.get("bytes") or source.get("path")):  # As `datasets` stores media.
        return _open(source.get("bytes") or source["path"])
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if hasattr(source, "read"):
        return _borrow(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError("this kind of object cannot be read. Pass a path, a URL, bytes, an open file or an array.")

    name = os.fsdecode(source)
    scheme = name[:16].partition(":")[0].lower() if ":" in name[:16] else None
    if scheme in ("http", "https"):
        return _spool(download(name))
    if scheme == "data":
        return io.BytesIO(_read_data_uri(name))
    path = url2pathname(re.sub(r"(?i)^file:(//(localhost(?=/))?)?", "", name)) if scheme == "file" else name
    if len(path) <= _LONGEST_PATH and os.path.exists(path := os.path.expanduser(path)):
        return _open_path(path)
    if len(name) >= _SHORTEST_BASE64 and (content := _decode_base64(name)):
        return _maybe_a_path(content) if len(name) <= 255 else io.BytesIO(content)
    if scheme not in (None, "file") and name.startswith("://", len(scheme or "")):
        raise InputError(f"{scheme}:// addresses are not read. Pass an http(s) URL, a path or an open file.")
    raise InputError(_NO_FILE if len(name) <= _LONGEST_PATH else "it is neither a path nor valid base64. Check it.")


@contextmanager
def _maybe_a_path(content: bytes) -> Iterator[IO[bytes]]:
    """A mistyped path without an extension can be valid base64."""
    try:
        yield io.BytesIO(content)
    except InputError as error:
        raise type(error)(f"{_NO_FILE} Read as base64, {error}") from error


@contextmanager
def _open_path(path: str) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise InputError(f"it cannot be opened ({error.strerror}). Pass a readable file.") from error
        yield stack.enter_context(_borrow(file))


def _borrow(file: Any) -> AbstractContextManager[IO[bytes]]:
    """Use an open file without closing it. A seekable file is read from its start, so it can be used again."""
    try:
        usable = isinstance(file.read(0), bytes)
    except (OSError, TypeError, ValueError):
        usable = False
    if not usable:
        raise InputError("the file is closed, or not open for reading bytes. Open it with mode 'rb'.")
    if hasattr(file, "seekable") and file.seekable():
        return nullcontext(file)
    return _spool(iter(lambda: file.read(BLOCK), b""))


@contextmanager
def _spool(pieces: Iterable[bytes]) -> Iterator[IO[bytes]]:
    with SpooledTemporaryFile(_IN_MEMORY) as file:
        try:
            for piece in pieces:
                enforce("file_bytes", file.tell() + len(piece), "it has at least", "Save it and pass the path")
                file.write(piece)
        except OSError as error:
            raise InputError(f"it cannot be copied ({error}). Save it and pass the path.") from error
        yield file


def _decode_base64(text: str) -> bytes | None:
    """Takes line breaks, the URL-safe alphabet and missing padding."""
    enforce("file_bytes", len(text) * 3 // 4 - 2, "it has", "Save it and pass the path")
    text = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except ValueError:
        return None


def _read_data_uri(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    if not header.lower().endswith(";base64"):
        enforce("file_bytes", len(payload) - 2 * payload.count("%"), "it has", "Save it and pass the path")
        return unquote_to_bytes(payload.encode(errors="replace"))
    content = _decode_base64(unquote(payload))
    if content is None:
        raise InputError("the data URI does not hold valid base64. Encode the file again.")
    return content
