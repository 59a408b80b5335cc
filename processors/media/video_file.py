"""Decoding the chosen frames of a video file with PyAV."""

from fractions import Fraction
from typing import IO

import numpy as np

from ...configs.errors import InputError
from .container import open_stream
from .sampling import Sampler, Timeline

_USUAL_RATE = 25  # For a file that states neither a rate nor durations.


def decode_video(file: IO[bytes], sampler: Sampler) -> tuple[np.ndarray, np.ndarray, float]:
    """The frames that `sampler` picks (time, height, width, 3), their times, and the file's duration."""
    stamps, timeline = _read_timeline(file)
    chosen = sampler(timeline)
    return _read_frames(file, [stamps[index] for index in chosen]), timeline.times[chosen], timeline.duration


def _read_timeline(file: IO[bytes]) -> tuple[list[int], Timeline]:
    """Each frame's timestamp and time, from the packets alone."""
    with open_stream(file, "video") as (container, stream):
        packets = [(p.pts, p.duration, p.is_discard) for p in container.demux(stream) if p.size]
        unit, step = stream.time_base, 1 / Fraction(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
        # A QuickTime header lists every packet, so a shortfall means that the file was cut off.
        if "mov" in container.format.name and len(packets) < len(stream.index_entries):
            raise InputError(f"the file ends after {len(packets)} of {stream.frames} frames. Get a complete copy.")
    shown = [(stamp, length) for stamp, length, discarded in packets if not discarded]
    if not shown:
        raise InputError("the file has no frames. Check that it is a complete video file.")
    if any(stamp is None for stamp, _ in shown):  # A raw stream: frames are known by their order.
        return list(range(len(shown))), Timeline(np.arange(len(shown)) * float(step), float(len(shown) * step))

    lengths = dict(shown)
    stamps = sorted(lengths)
    times = [(stamp - stamps[0]) * unit for stamp in stamps]
    last = lengths[stamps[-1]] * unit if lengths[stamps[-1]] else step
    return stamps, Timeline(np.array(times, dtype=np.float64), float(times[-1] + last))


def _read_frames(file: IO[bytes], stamps: list[int]) -> np.ndarray:
    slots: dict[int, list[int]] = {}
    for slot, stamp in enumerate(stamps):
        slots.setdefault(stamp, []).append(slot)
    frames, size = None, None
    with open_stream(file, "video") as (container, stream):
        stream.thread_type = "AUTO"
        for order, frame in enumerate(container.decode(stream)):
            wanted = slots.pop(order if frame.pts is None else frame.pts, None)
            if wanted is None:
                continue
            size = size or {"width": frame.width, "height": frame.height}  # A stream may change its size.
            pixels = np.rot90(frame.to_ndarray(format="rgb24", **size), round(frame.rotation / 90))
            if frames is None:
                frames = np.empty((len(stamps), *pixels.shape), dtype=np.uint8)
            frames[wanted] = pixels
            if not slots:
                return frames
    raise InputError(f"{len(slots)} of the chosen frames cannot be decoded. The file is damaged; encode it again.")
