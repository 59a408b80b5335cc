"""The last page of an Ogg file, which tells a file that was cut off from one whose last packet is damaged."""

import math

from .sources import SourceFile

_LONGEST_PAGE = 65307
_HEADER = 27


def missing_from_ogg(file: SourceFile) -> float:
    """The bytes that are cut off, or infinity if more pages were to come. A live recording ends between two pages."""
    page, length = _last_page(file)
    if len(page) >= length:
        return 0
    return length - len(page) if len(page) >= _HEADER and page[5] & 4 else math.inf


def last_position(file: SourceFile) -> int:
    """The time at which the last page ends, in the stream's unit. FFmpeg silently drops that page if it is damaged."""
    return int.from_bytes(_last_page(file)[0][6:14], "little", signed=True)


def _last_page(file: SourceFile) -> tuple[bytes, int]:
    """The bytes from the last page's start on, and the length that it states."""
    end = file.read_at(max(0, file.size - _LONGEST_PAGE), _LONGEST_PAGE)
    if b"OggS\0" not in end:
        return b"", 0
    page = end[end.rindex(b"OggS\0") :]
    segments = page[_HEADER - 1] if len(page) >= _HEADER else 0
    return page, _HEADER + segments + sum(page[_HEADER : _HEADER + segments])
