"""Detecting a truncated file from its structure. FFmpeg reads most such files without an error."""

import math
import warnings
from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ...utils.errors import InputError
from .container import pixel_guard
from .image import open_image, pillow_errors
from .ogg import missing_from_ogg
from .sources import SourceFile, describe

if TYPE_CHECKING:
    from av.container import InputContainer

_TS_PACKETS = (188, 192, 204)
_STREAMED = 0x7F000000  # A writer that cannot seek back states a size above this.


def missing_bytes(file: SourceFile, container: "InputContainer") -> float:
    """How much of `file` is cut off: infinity if the amount is unknown, and 0 if nothing is or it cannot be told."""
    format_name = container.format.name
    if format_name == "mpegts" and all(file.size % size for size in _TS_PACKETS):
        warn_of_cut_packet(file)
    if format_name == "flv":
        size = container.metadata.get("filesize", "")
        return max(0, int(size) - file.size) if size.isdecimal() else 0
    if format_name == "asf":
        return 0 if container.duration else _missing_from_asf(file)
    if format_name == "apng":
        return _missing_from_png(file)
    if format_name == "ogg":
        return missing_from_ogg(file)
    if format_name == "gif":
        end = file.read_at(max(0, file.size - 256), 256)
        return 0 if b"\0;" in end or end.endswith(b"\0") else math.inf
    readers = {"mov": _quicktime, "matroska": _matroska, "mp3": _mp3, "wav": _riff, "avi": _riff, "aiff": _riff}
    reader = readers.get(format_name.partition(",")[0])
    return max(0, reader(file) - file.size) if reader else 0


def warn_of_cut_packet(file: SourceFile) -> None:
    """Warn, for formats that state no length. It is not an error, since a stopped recording ends the same way."""
    warnings.warn(
        f"The file {describe(file)} ends within a packet, so it may be truncated. It is read as far as it goes.",
        stacklevel=2,
    )


def _missing_from_png(file: SourceFile) -> float:
    with suppress(InputError), pillow_errors():
        if image := open_image(file):
            image.verify()
        return 0
    return math.inf


def _missing_from_asf(file: SourceFile) -> float:
    """FFmpeg hides the stated duration of a file whose size is off by 5%, unless it cannot seek to learn the size."""
    import av

    file.seek(0)
    pipe: Any = SimpleNamespace(read=file.read)
    with av.open(pipe, "r", format="asf", options=pixel_guard(), metadata_errors="replace") as container:
        end = max((packet.pts * packet.time_base for packet in container.demux() if packet.pts), default=0)
        return math.inf if end < 0.95 * (container.duration or 0) / av.time_base else 0


# Each of these gives the size that the file states, or 0.


def _riff(file: SourceFile) -> int:
    head = file.read_at(0, 8)
    size = int.from_bytes(head[4:], "little" if head[:4] == b"RIFF" else "big")
    # Some writers count the first 8 bytes too.
    return size if head[:4] in (b"RIFF", b"FORM") and size < _STREAMED else 0


def _quicktime(file: SourceFile) -> int:
    end = 0
    while (box := file.read_at(end, 16))[4:8].isalpha():
        size = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
        # Cameras append data of their own, which need not be a box.
        if size < 8 or (end + size > file.size and box[4:8] not in (b"mdat", b"moof", b"moov")):
            break
        end += size
    return end


def _matroska(file: SourceFile) -> int:
    head = file.read_at(0, 256)
    start = head.find(b"\x18\x53\x80\x67") + 4  # The segment, whose size is an integer of variable length.
    if not 4 <= start < len(head):
        return 0
    length = 9 - head[start].bit_length()
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(head[start : start + length]) & unknown
    return 0 if size == unknown else start + length + size


def _mp3(file: SourceFile) -> int:
    tag, start = file.read_at(0, 10), 0
    if tag.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
    frame = file.read_at(start, 64)
    at = max(frame.find(b"Xing"), frame.find(b"Info"))
    if at < 0 or int.from_bytes(frame[at + 4 : at + 8]) & 3 != 3:  # The flags for the counts of frames and bytes.
        return 0
    size = int.from_bytes(frame[at + 12 : at + 16])
    return size if size == file.size else start + size  # Some writers count the tag.
