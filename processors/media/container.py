"""Opening a video or sound file with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...configs.errors import InputError
from ..limits import limits
from .sources import SourceFile

CUT_OFF = "the file is truncated or damaged. Get a complete copy, or rewrite what is left with `ffmpeg -i FILE`."


class MissingStream(InputError):
    """The file is fine, but has no stream of the kind that was asked for."""


@contextmanager
def open_stream(file: SourceFile, kind: str) -> Iterator[tuple[Any, Any]]:
    """The container and its main stream of `kind`, "video" or "audio". Cover art is no video."""
    import av

    # FFmpeg decodes a frame to learn about a stream, and counts its padding as pixels.
    guard = {"max_pixels": str(int(min(limits.pixels + 2**22, 2**31 - 1)))}
    try:
        # Without a protocol, a playlist cannot make FFmpeg open other files or addresses.
        options = {"protocol_whitelist": "none", **guard}
        reader: Any = _Reader(file)
        with av.open(reader, "r", options=options, metadata_errors="replace") as container:
            stream = main_stream(container, kind)
            if stream is None:
                is_sound = main_stream(container, "audio") is not None
                remedy = "It holds only sound, so pass it as audio" if is_sound else "Pass a file that has one"
                raise MissingStream(f"the file has no {kind} stream. {remedy}.")
            if stream.codec_context is None:
                raise InputError(f"FFmpeg has no decoder for its {kind}. Convert it to a common codec.")
            stream.codec_context.options = guard
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise InputError(
            f"it cannot be decoded ({error.strerror or error}). Check that it is a complete {kind} file."
        ) from error


def main_stream(container: Any, kind: str) -> Any:
    """The stream of `kind` that a player would choose, or None."""
    import av

    cover = av.stream.Disposition.attached_pic
    streams = [stream for stream in getattr(container.streams, kind) if not stream.disposition & cover]
    best = container.streams.best(kind) if streams else None
    return best if best in streams else next(iter(streams), None)


class _Reader:
    """A position of its own in `file`, which others may read in between."""

    def __init__(self, file: SourceFile) -> None:
        self.file, self.position = file, 0

    def read(self, size: int) -> bytes:
        content = self.file.read_at(self.position, size)
        self.position += len(content)
        return content

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.position, self.file.size)[whence]
        if position < 0:
            return -1
        self.position = position
        return position

    def tell(self) -> int:
        return self.position
