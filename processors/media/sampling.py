"""Choosing a video's frames by the time at which they are shown."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from ...utils.errors import InputError, require_integer

_SAME_INSTANT = 1e-3  # Seconds. Some containers round their timestamps to milliseconds.


def spread(total: int, count: int) -> list[int]:
    """The middles of `count` equal parts of `range(total)`."""
    step = total / count
    return [int(index * step + step / 2) for index in range(count)]


@dataclass(frozen=True)
class Timeline:
    """When each frame of a video appears, in seconds from the first one."""

    times: np.ndarray
    duration: float

    def __len__(self) -> int:
        return len(self.times)

    @property
    def rate(self) -> float:
        """The mean number of frames a second."""
        return len(self) / self.duration

    def shown_at(self, seconds: np.ndarray) -> list[int]:
        return (np.searchsorted(self.times, seconds + _SAME_INSTANT, side="right") - 1).tolist()

    def at_even_pace(self, positions: Sequence[int]) -> list[int]:
        """The frames shown where frames `positions` would be if the rate were constant."""
        if np.abs(self.times * self.rate - np.arange(len(self))).max() < 0.5:
            return list(positions)
        return self.shown_at(np.asarray(positions) / self.rate)

    def spread(self, count: int) -> list[int]:
        """`count` frames evenly spaced in time, or every frame if there are no more than that."""
        return every_frame(self) if count >= len(self) else self.at_even_pace(spread(len(self), count))

    def every(self, fps: float) -> list[int]:
        """`fps` frames a second from the start, or every frame if the video is no faster than that."""
        if fps >= self.rate:
            return every_frame(self)
        return self.shown_at(np.arange(max(1, round(self.duration * fps))) / fps)


Sampler = Callable[[Timeline], list[int]]


def every_frame(timeline: Timeline) -> list[int]:
    return list(range(len(timeline)))


def check_sampling(num_frames: int | None, fps: float | None) -> None:
    if num_frames is not None and fps is not None:
        raise InputError("both `num_frames` and `fps` are given. Pass one of them.")
    if num_frames is not None:
        require_integer("num_frames", num_frames)
    if fps is not None and (isinstance(fps, bool) or not isinstance(fps, Real) or not 0 < fps < math.inf):
        raise InputError(f"`fps` must be a number above 0, not {fps!r}.")
