"""The last page of an Ogg file, which tells a file that was cut off from one whose last packet is damaged."""

import io
import math
import zlib

from .sources import SourceFile

_LONGEST_PAGE = 65307
_HEADER = 27
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def missing_from_ogg(file: SourceFile) -> float:
    """The bytes that are cut off, or infinity if more pages were to come. A live recording ends between two pages."""
    page, length = _last_page(file)
    if len(page) >= length:
        return 0
    return length - len(page) if len(page) >= _HEADER and page[5] & 4 else math.inf


def mend_ogg(file: SourceFile) -> SourceFile:
    """`file`, with a last page that FFmpeg accepts. It would drop a damaged one whole, which is a second of audio."""
    page, length = _last_page(file) if file.read_at(0, 4) == b"OggS" else (b"", 0)
    if len(page) < _HEADER:
        return file
    mended = bytearray(page[:length].ljust(length, b"\0"))
    mended[22:26] = bytes(4)
    # Ogg's checksum is zlib's with the bits in the other order, and without its inversions.
    mirrored = zlib.crc32(mended.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    mended[22:26] = mirrored.to_bytes(4).translate(_MIRRORED)
    if page.startswith(mended):
        return file
    return SourceFile(io.BytesIO(file.read_at(0, file.size - len(page)) + mended), file.source)


def _last_page(file: SourceFile) -> tuple[bytes, int]:
    """The bytes from the last page's start on, and the length that it states."""
    end = file.read_at(max(0, file.size - _LONGEST_PAGE), _LONGEST_PAGE)
    if b"OggS\0" not in end:
        return b"", 0
    page = end[end.rindex(b"OggS\0") :]
    segments = page[_HEADER - 1] if len(page) >= _HEADER else 0
    return page, _HEADER + segments + sum(page[_HEADER : _HEADER + segments])
