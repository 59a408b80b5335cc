"""Decoding and resampling audio with PyAV."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ...utils.errors import InputError
from ..core.limits import enforce
from .container import CUT_OFF, main_stream, open_stream, unit_of
from .ogg import last_position
from .sources import SourceFile
from .truncation import missing_bytes, warn_of_cut_packet

if TYPE_CHECKING:
    from av import AudioFrame, AudioResampler, AudioStream
    from av.container import InputContainer

LengthCheck = Callable[[float], None]  # Raises `InputError` for too many seconds.

_HARMLESS_SECONDS, _HARMLESS_SHARE = 1, 0.08  # The most that may be lost at a damaged end.
_MAX_ENCODER_DELAY = 0.05  # Seconds. Two streams that start closer together than this are in sync.
_RAW = ("aac", "ac3", "eac3")  # Bare packets, without a stated length.
_ESTIMATED = (*_RAW, "mp3")  # FFmpeg guesses their duration from the first packets' bit rate.
_GAP = (0.2, 60)  # Seconds. A shorter jump in the timestamps is jitter, and a longer one a reset of the clock.
_HIGHEST_RATE = 2**22  # Above any recording's. The resampler's filter grows with the rate.


class Samples:
    """Mono samples at `rate`, collected from blocks of any rate."""

    def __init__(self, rate: int, check: LengthCheck | None) -> None:
        self.rate, self.extra_check = rate, check
        self.content, self.checked = bytearray(), 0.0
        self.resampler: AudioResampler | None = None
        self.source_rate, self.seconds, self.last = rate, 0.0, 0.0

    def check(self, seconds: float) -> None:
        enforce("audio_seconds", seconds, "it lasts at least", "Cut it into parts")
        enforce("decoded_bytes", 4 * self.rate * seconds, f"at {self.rate} Hz it takes", "Cut it into parts")
        if self.extra_check:
            self.extra_check(seconds)

    def add(self, block: np.ndarray, source_rate: int) -> None:
        if source_rate != self.source_rate:  # Joined recordings may differ in it.
            self._drain()
            self.source_rate = source_rate
        self.seconds += len(block) / source_rate
        if self.seconds > self.checked + 1:  # A header may understate the duration.
            self.check(self.seconds)
            self.checked = self.seconds
        if source_rate == self.rate:
            self.content += block.tobytes()
        elif len(block):
            self.last = block[-1]
            self._resample(block)

    def finish(self) -> np.ndarray:
        self._drain()
        self.check(self.seconds)
        samples = np.frombuffer(self.content, dtype=np.float32)
        if len(samples) == 0:
            raise InputError("it has no samples. Check how it was recorded or cut.")
        if not np.isfinite([samples.min(), samples.max()]).all():
            raise InputError("some of its samples are NaN or infinite. Check how it was recorded or computed.")
        return samples

    def _resample(self, block: np.ndarray | None) -> None:
        import av

        if max(self.rate, self.source_rate) > _HIGHEST_RATE:
            raise InputError(f"it cannot be resampled from {self.source_rate} to {self.rate} Hz. Check both rates.")
        frame = None
        if block is not None:
            frame = av.AudioFrame.from_ndarray(block[None], format="flt", layout="mono")
            frame.sample_rate = self.source_rate
        self.resampler = self.resampler or av.AudioResampler(format="flt", rate=self.rate)
        for result in self.resampler.resample(frame):
            self.content += result.to_ndarray().tobytes()

    def _drain(self) -> None:
        if self.resampler is not None:
            self._resample(None)
            lacking = max(1, round(self.seconds * self.rate)) - len(self.content) // 4
            if lacking > 1 or not self.content:  # The input was shorter than the resampler's filter.
                self.content += np.full(lacking, self.last, np.float32).tobytes()
        self.resampler = None


def decode_audio(file: SourceFile, samples: Samples) -> float:
    """Add the file's audio to `samples`. Returns how many seconds after the file's video it begins."""
    with open_stream(file, "audio") as (container, stream):
        _check_duration(file, container, stream, samples)
        start, damaged = _decode(container, stream, samples)
        if damaged and container.format.name in _RAW:
            warn_of_cut_packet(file)
        lost = sum(damaged[:-1]) + samples.seconds * missing_bytes(file, container) / file.size
        lost = max(lost, _promised_seconds(file, container, stream) - samples.seconds)
        if math.isinf(lost) or not lost <= min(_HARMLESS_SECONDS, _HARMLESS_SHARE * (samples.seconds + lost)):
            raise InputError(CUT_OFF)

        video = main_stream(container, "video")
        if video is None or video.start_time is None:
            return 0
        delay = start - float(video.start_time * unit_of(video))
        return delay if abs(delay) > _MAX_ENCODER_DELAY else 0


def _stated_seconds(container: "InputContainer", stream: "AudioStream") -> float:
    """The stream's duration by the file's header, or 0 if that does not say."""
    if stream.duration:
        return float(stream.duration * unit_of(stream))
    return (container.duration or 0) / 1_000_000 if len(container.streams) == 1 else 0


def _promised_seconds(file: SourceFile, container: "InputContainer", stream: "AudioStream") -> float:
    """How long the audio lasts without its last packet, in the formats that state this and skip damage silently."""
    stated = _stated_seconds(container, stream)
    if container.format.name == "ogg":
        stated = max(stated, float(last_position(file) * unit_of(stream)))
    if container.format.name == "flac":
        return stated - int.from_bytes((stream.codec_context.extradata or b"")[2:4]) / stream.rate
    # Beside other streams, FFmpeg may give this one the duration of the whole file.
    if container.format.name in ("ogg", "matroska,webm") and len(container.streams) == 1:
        return stated - max(0, (container.start_time or 0) / 1_000_000) - _GAP[0]
    return 0


def _check_duration(file: SourceFile, container: "InputContainer", stream: "AudioStream", samples: Samples) -> None:
    """Refuse audio that is too long before it is decoded. If the header is unreliable, the packets are counted."""
    stated = _stated_seconds(container, stream)
    try:
        samples.check(stated)
        if stated:
            return
    except InputError:
        if container.format.name not in _ESTIMATED and not missing_bytes(file, container):
            raise
    with open_stream(file, "audio") as (container, stream):
        length = 0
        for number, packet in enumerate(container.demux(stream)):
            length += packet.duration or 0
            if number % 256 == 0:
                samples.check(float(length * unit_of(stream)))


def _decode(container: "InputContainer", stream: "AudioStream", samples: Samples) -> tuple[float, list[float]]:
    """Add the stream to `samples`.

    Returns its start time or NaN, and the seconds of each damaged packet at its end.
    """
    import av

    damaged: list[float] = []
    start = expected = math.nan
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            damaged.append(float((packet.duration or 0) * unit_of(stream)))
            continue
        if frames and packet.size:
            # Between joined MP3 files, and before the first frame of a recorded stream, there is one bad packet.
            if len(damaged) > (container.format.name == "mp3"):
                raise InputError(f"it is damaged after {samples.seconds:.1f} s. Get an intact copy or encode it again.")
            damaged = []
        for frame in frames:
            time = math.nan if frame.time is None else frame.time
            start = start if samples.seconds else time
            if _GAP[0] < time - expected <= _GAP[1]:  # Nothing was recorded, and what follows must keep its time.
                samples.add(np.zeros(round((time - expected) * frame.sample_rate), np.float32), frame.sample_rate)
            samples.add(_mono(frame), frame.sample_rate)
            expected = time + frame.samples / frame.sample_rate
    return start, damaged


@np.errstate(invalid="ignore", over="ignore")  # Such samples are refused afterwards.
def _mono(frame: "AudioFrame") -> np.ndarray:
    """A frame as float32 with its channels averaged."""
    import av

    if frame.format.name.startswith("s64"):  # PyAV gives no array for these.
        [frame] = av.AudioResampler(format="flt").resample(frame)
    stored = frame.to_ndarray()
    block = (stored if frame.format.is_planar else stored.reshape(frame.samples, -1).T).astype(np.float32).mean(0)
    if stored.dtype.kind == "f":
        return block
    return block / 2.0 ** (8 * stored.itemsize - 1) - (stored.dtype.kind == "u")
