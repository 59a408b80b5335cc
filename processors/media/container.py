"""Opening a video or sound file with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from ...configs.errors import InputError


class MissingStream(InputError):
    """The file is fine, but has no stream of the kind that was asked for."""


@contextmanager
def open_stream(file: IO[bytes], kind: str) -> Iterator[tuple[Any, Any]]:
    """The container and its main stream of `kind`, "video" or "audio". Cover art is no video."""
    import av

    file.seek(0)
    try:
        # Without a protocol, a playlist cannot make FFmpeg open other files or addresses.
        with av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            cover = av.stream.Disposition.attached_pic
            streams = [stream for stream in getattr(container.streams, kind) if not stream.disposition & cover]
            if not streams:
                raise MissingStream(f"the file has no {kind} stream. Pass a file that has one.")
            best = container.streams.best("video" if kind == "video" else "audio")
            yield container, best if best in streams else streams[0]
    except av.FFmpegError as error:
        raise InputError(
            f"it cannot be decoded ({error.strerror}). Check that it is a complete {kind} file."
        ) from error
