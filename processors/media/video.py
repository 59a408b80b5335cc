"""Reading a video from a file, an array or a list of frames."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...configs.errors import InputError, located
from .image import load_image, to_8_bit
from .sampling import Sampler, Timeline, check_sampling, every_frame, spread
from .sources import describe, open_source, to_array
from .video_file import decode_video


@dataclass(frozen=True, eq=False)
class Video:
    """Frames as uint8 RGB (time, height, width, 3), with their times and the clip's duration in seconds.

    Arrays and lists of frames have no times, so both are None for them.
    """

    frames: np.ndarray
    times: np.ndarray | None = None
    duration: float | None = None


def holds_frames(source: Any) -> bool:
    """Whether `source` is frames that were already chosen, and not a file."""
    return isinstance(source, Video | list | tuple | np.ndarray | torch.Tensor)


def count_frames(source: Any) -> int:
    """The length of a `source` that `holds_frames`."""
    return len(source.frames if isinstance(source, Video) else source)


def load_video(source: Any, num_frames: int | None = None, fps: float | None = None) -> Video:
    """Read a video: `num_frames` frames spread over its duration, `fps` frames a second, or else every frame.

    `source` is a file in any form that `load_image` takes, an array or tensor (time first), or a list of pictures.
    A video with fewer frames than asked for gives all that it has.
    """
    return read_video(source, num_frames, fps, every_frame)


def read_video(source: Any, num_frames: int | None, fps: float | None, default: Sampler) -> Video:
    """`load_video`, where `default` picks the frames of a file when no sampling is asked for."""

    def sample(timeline: Timeline) -> list[int]:
        if num_frames is not None:
            return timeline.spread(num_frames)
        return default(timeline) if fps is None else timeline.every(fps)

    with located(f"video {describe(source)}"):
        check_sampling(num_frames, fps)
        if not holds_frames(source):
            with open_source(source) as file:
                return Video(*decode_video(file, sample))

        video = source if isinstance(source, Video) else Video(_stack(source))
        if num_frames is None and fps is None:
            return video
        if video.times is not None and video.duration is not None:
            chosen = sample(Timeline(video.times - video.times[0], video.duration - video.times[0]))
            return Video(video.frames[chosen], video.times[chosen], video.duration)
        if num_frames is None:
            raise InputError("its frames have no times, so `fps` cannot choose among them. Pass `num_frames` instead.")
        return Video(video.frames[spread(len(video.frames), min(num_frames, len(video.frames)))])


def _stack(source: Any) -> np.ndarray:
    if not isinstance(source, list | tuple):
        if source.ndim != 4 or 0 in source.shape:
            raise InputError(f"its shape is {tuple(source.shape)}. Pass (time, height, width, channels).")
        source = to_8_bit(to_array(source))  # As a whole, so that a dark frame gets the same scale as the rest.
    if len(source) == 0:
        raise InputError("it has no frames. Pass at least one.")
    frames = []
    for index, frame in enumerate(source):
        with located(f"frame {index}"):
            frames.append(load_image(frame))
            if frames[-1].size != frames[0].size:
                raise InputError(f"its size is {frames[-1].size}, but frame 0 has {frames[0].size}. Use one size.")
    return np.stack([np.asarray(frame) for frame in frames])
