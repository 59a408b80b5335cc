"""Finding a video's frames among its packets, without decoding any.

A stamp is a presentation time in the stream's own unit.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import chain, count, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...utils.errors import InputError
from ..core.limits import enforce, limits
from .container import unit_of
from .sampling import Timeline

if TYPE_CHECKING:
    from av import Packet, VideoStream
    from av.container import InputContainer

_USUAL_RATE = 25  # For a file that states neither a rate nor durations.
_HEAD = 32  # The packets that must show a constant rate. Up to half of them may be out of order.
_PROBE_COST = 8  # Looking for one frame costs about as much as reading this many packets.


class Place(NamedTuple):
    """A frame's stamp, and that of the keyframe from which it decodes."""

    stamp: int
    key: int


class Frames:
    """A stream's `timeline`, which begins at the stamp `first`. One step of a stamp lasts `unit` seconds."""

    timeline: Timeline

    def __init__(self, first: int, end: float | Fraction, unit: Fraction) -> None:
        self.first, self.unit, self.duration = first, unit, float((end - first) * unit)
        check_duration(self.duration)

    def seconds(self, stamps: Sequence[int] | np.ndarray) -> np.ndarray:
        return (np.asarray(stamps, dtype=np.float64) - self.first) * self.unit.numerator / self.unit.denominator


class Index(Frames):
    """The frames of any stream, from a pass over all its packets."""

    def __init__(self, container: "InputContainer", stream: "VideoStream") -> None:
        stamps, keys = array("q"), array("q")
        self.skipped = unstamped = length = 0
        latest, longest = -math.inf, float(limits.video_seconds / unit_of(stream))
        for number, packet in enumerate(packets_of(container, stream)):
            stamp = packet.pts
            if packet.is_keyframe:
                if not keys:  # A recording may begin with frames whose keyframe it has missed.
                    self.skipped, unstamped, stamps = number, 0, array("q")
                keys.append(stamp or 0)
            if stamp is None:
                unstamped += 1
            elif not packet.is_discard and not (keys and stamp < keys[0]):
                stamps.append(stamp)
                if stamp > latest:
                    latest, length = stamp, packet.duration or 0
                    if stamp - stamps[0] > longest:
                        check_duration(float((stamp - stamps[0]) * unit_of(stream)), "it lasts at least")
        if not stamps and not unstamped:
            raise InputError("the file has no frames. Check that it is a complete video file.")

        self.numbered = unstamped > len(stamps)  # In a raw stream, frames are known by their order alone.
        if self.numbered:
            self.stamps = np.arange(len(stamps) + unstamped)
            rate = stream.codec_context.framerate or stream.guessed_rate or _USUAL_RATE
            super().__init__(0, len(self.stamps), 1 / Fraction(rate))
        else:
            self.stamps = np.unique(stamps)
            super().__init__(int(self.stamps[0]), int(self.stamps[-1]) + (length or _step(stream)), unit_of(stream))
        self.keys = np.unique(keys or [self.first])
        self.timeline = Timeline(self.seconds(self.stamps), self.duration)

    def find(self, indices: list[int]) -> list[Place]:
        stamps = self.stamps[indices]
        keys = self.keys[(np.searchsorted(self.keys, stamps, side="right") - 1).clip(min=0)]
        return list(map(Place, stamps.tolist(), keys.tolist()))


class Grid(Frames):
    """The frames of a stream that has a constant rate at both ends. Finding them takes no pass over the file.

    `find` checks that each chosen frame is where that rate puts it.
    """

    def __init__(
        self,
        container: "InputContainer",
        stream: "VideoStream",
        first: int,
        last: int,
        last_duration: int | Fraction,
        frames: int,
    ) -> None:
        super().__init__(first, last + last_duration, unit_of(stream))
        self.container, self.stream, self.step = container, stream, (last - first) / (frames - 1)
        self.timeline = Timeline(np.arange(frames) * (self.step * float(self.unit)), self.duration)

    def find(self, indices: list[int]) -> list[Place] | None:
        """The places of the frames, or None if one is missing or if reading every packet is cheaper."""
        budget = len(self.timeline) - _PROBE_COST * len(indices)
        places, slack = [], _slack(self.step)
        for expected in (self.first + position * self.step for position in indices):
            key = 0
            for packet in packets_from(self.container, self.stream, int(expected + slack), self.first):
                budget -= 1
                if budget < 0 or packet.pts is None or (packet.dts or 0) > expected + _HEAD * self.step:
                    return None
                if packet.is_keyframe and packet.pts <= expected + slack:
                    key = packet.pts
                if abs(packet.pts - expected) <= slack and not packet.is_discard:
                    places.append(Place(packet.pts, key))
                    break
            else:
                return None
        return places


def guess_grid(container: "InputContainer", stream: "VideoStream") -> Grid | None:
    """The stream's `Grid`, if it has one."""
    length = stream.duration or (container.duration or 0) / 1_000_000 / unit_of(stream)
    step = _step(stream)
    if length < _PROBE_COST * _HEAD * step or not can_seek(container):
        return None
    packets = islice((packet for packet in packets_of(container, stream) if not packet.is_discard), _HEAD)
    head = [packet.pts for packet in packets if packet.pts is not None]
    if len(head) < _HEAD or min(head) < head[0]:
        return None
    first, slack = head[0], _slack(step)
    if any(abs(stamp - first - place * step) > slack for place, stamp in enumerate(sorted(head)[: _HEAD // 2])):
        return None

    last, last_duration = first, None
    for packet in packets_from(container, stream, first + int(length), first):
        if packet.pts is None:
            return None
        if not packet.is_discard and packet.pts > last:
            last, last_duration = packet.pts, packet.duration
    steps = round((last - first) / step)
    # A count below that of the grid means that frames were dropped.
    if steps < _HEAD or 0 < stream.frames <= steps or abs(last - first - steps * step) > slack:
        return None
    return Grid(container, stream, first, last, last_duration or step, steps + 1)


def can_seek(container: "InputContainer") -> bool:
    """Whether the format has times to seek by, and frames that do not depend on all earlier ones."""
    return container.format.name.partition(",")[0] in ("mov", "matroska", "avi", "mpegts", "mpeg", "flv", "asf")


def packets_from(container: "InputContainer", stream: "VideoStream", stamp: int, first: int) -> Iterator["Packet"]:
    """The packets from a keyframe that is shown no later than `stamp`. There are none if seeking fails."""
    import av

    # A demuxer may seek by decoding time, or without regard to keyframes, and so land too late.
    second = max(1, int(1 / unit_of(stream)))
    for target in chain([stamp], (stamp - second * 2**doublings for doublings in count())):
        try:
            container.seek(target, stream=stream)
        except av.FFmpegError:
            return
        packets = packets_of(container, stream)
        key = next((packet for packet in packets if packet.is_keyframe), None)
        if key is not None and key.pts is not None and key.pts <= stamp:
            yield key
            yield from packets
            return
        if target < first:
            return


def check_duration(seconds: float, subject: str = "it lasts") -> None:
    enforce("video_seconds", seconds, subject, "Cut it into parts")


def packets_of(container: "InputContainer", stream: "VideoStream") -> Iterator["Packet"]:
    return (packet for packet in container.demux(stream) if packet.size)


def _step(stream: "VideoStream") -> Fraction:
    """The stated distance between two stamps."""
    return 1 / (Fraction(stream.average_rate or stream.guessed_rate or _USUAL_RATE) * unit_of(stream))


def _slack(step: float | Fraction) -> float:
    """How far rounding may have moved a stamp."""
    return min(1.5, float(step) / 4)
