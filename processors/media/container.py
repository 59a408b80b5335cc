"""Opening a video or audio file with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal

from ...utils.errors import InputError
from ..core.limits import limits
from .formats import refuse_other_formats
from .sources import SourceFile

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.stream import Stream

UNKNOWN_FORMAT = "it is not in a known media format, or it is damaged. Check that it opens in another program."
CUT_OFF = "the file is truncated or damaged. Get a complete copy, or rewrite what is left with `ffmpeg -i FILE`."


class MissingStream(InputError):
    """The file is fine, but has no stream of the kind that was asked for."""


def pixel_guard() -> dict[str, str]:
    """The pixel limit as an option of FFmpeg, which decodes a frame on opening and counts its padding too."""
    return {"max_pixels": str(int(min(limits.pixels + 2**22, 2**31 - 1)))}


@contextmanager
def open_stream(file: SourceFile, kind: Literal["video", "audio"]) -> Iterator[tuple["InputContainer", Any]]:
    """The container and its main stream of `kind`. Cover art does not count as a video."""
    import av

    refuse_other_formats(file)
    guard = pixel_guard()
    try:
        # Without a protocol, a playlist cannot make FFmpeg open other files or addresses.
        options = {"protocol_whitelist": "none", "flv_full_metadata": "1", **guard}
        with av.open(SourceFile(file.file, file.source), "r", options=options, metadata_errors="replace") as container:
            # FFmpeg finds a stream of JPEGs in any file that holds one.
            if container.format.name == "mjpeg" and file.read_at(0, 2) != b"\xff\xd8":
                raise InputError(UNKNOWN_FORMAT)
            stream = main_stream(container, kind)
            if stream is None:
                is_audio = main_stream(container, "audio") is not None
                remedy = "It holds only an audio track, so pass it as audio" if is_audio else "Pass a file that has one"
                raise MissingStream(f"the file has no {kind} stream. {remedy}.")
            if stream.codec_context is None:
                raise InputError(f"FFmpeg has no decoder for its {kind}. Convert it to a common codec.")
            stream.codec_context.options = guard
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise InputError(
            f"it cannot be decoded ({error.strerror or error}). Check that it is complete and in a common format."
        ) from error


def main_stream(container: "InputContainer", kind: Literal["video", "audio"]) -> Any:
    """The stream of `kind` that a player would choose, or None."""
    import av

    cover = av.stream.Disposition.attached_pic
    streams = [stream for stream in getattr(container.streams, kind) if not stream.disposition & cover]
    best = container.streams.best(kind) if streams else None
    return best if best in streams else next(iter(streams), None)


def unit_of(stream: "Stream") -> Fraction:
    """The seconds of one step of the stream's timestamps."""
    return stream.time_base or Fraction(1)
