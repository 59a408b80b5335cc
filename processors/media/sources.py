"""From the many ways to name a file to its bytes."""

import base64
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException
from typing import IO, Any
from urllib.parse import unquote_to_bytes, urlparse
from urllib.request import Request, url2pathname, urlopen

import numpy as np
import torch

from ...configs.errors import InputError

DOWNLOAD_TIMEOUT = 60  # Seconds without an answer.
MAX_DOWNLOAD_BYTES = 2**31
_SHORTEST_BASE64 = 32  # Shorter than any media file, longer than most mistyped names.


def describe(source: Any) -> str:
    """A short name for `source` in an error message."""
    if isinstance(source, str | os.PathLike):
        name = str(source)
        return repr(name if len(name) <= 200 else f"{name[:60]}...")
    return f"given as {type(source).__name__}"


def to_array(source: np.ndarray | torch.Tensor) -> np.ndarray:
    if isinstance(source, np.ndarray):
        return source
    tensor = source.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


@contextmanager
def open_source(source: Any) -> Iterator[IO[bytes]]:
    """A seekable file for a path, URL, data URI, base64 text, bytes or open file."""
    with _open(source) as file:
        if not file.read(1):
            raise InputError("the file is empty. Check that it was written or downloaded completely.")
        file.seek(0)
        yield file


def _open(source: Any) -> IO[bytes]:
    if isinstance(source, Mapping) and (source.get("bytes") or source.get("path")):  # As `datasets` stores media.
        return _open(source.get("bytes") or source["path"])
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if hasattr(source, "read"):
        return io.BytesIO(_read(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError("this kind of object cannot be read. Pass a path, a URL, bytes, an open file or an array.")

    name = os.fspath(source)
    scheme = name.partition(":")[0].lower()
    if scheme in ("http", "https"):
        return io.BytesIO(_download(name))
    if scheme == "data":
        return io.BytesIO(_read_data_uri(name))
    path = os.path.expanduser(url2pathname(urlparse(name).path) if scheme == "file" else name)
    if not os.path.exists(path) and len(name) >= _SHORTEST_BASE64 and (content := _decode_base64(name)):
        return io.BytesIO(content)
    try:
        return open(path, "rb")
    except FileNotFoundError:
        raise InputError("there is no such file. Check the path.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"it cannot be opened ({getattr(error, 'strerror', error)}). Pass a readable file.") from error


def _read(file: Any) -> bytes:
    """All of an open file, from its start if it can seek, so that it can be used more than once."""
    if isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
        raise InputError("the file is closed or open as text. Open it with mode 'rb'.")
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    return file.read()


def _decode_base64(text: str) -> bytes | None:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        return None


def _read_data_uri(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    content = _decode_base64(payload) if header.endswith(";base64") else unquote_to_bytes(payload)
    if content is None:
        raise InputError("the data URI does not hold valid base64. Encode the file again.")
    return content


def _download(url: str) -> bytes:
    content = bytearray()
    try:
        with urlopen(Request(url, headers={"User-Agent": "polyvlm"}), timeout=DOWNLOAD_TIMEOUT) as response:
            while len(content) <= MAX_DOWNLOAD_BYTES and (block := response.read(2**20)):
                content += block
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"the download failed ({error}). Check the address, or pass a local file.") from error
    if len(content) > MAX_DOWNLOAD_BYTES:
        raise InputError(f"the download is larger than {MAX_DOWNLOAD_BYTES:,} bytes. Save it and pass the path.")
    return bytes(content)
