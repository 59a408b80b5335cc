"""Reading a video from a file, an array or a list of frames."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...utils.errors import InputError, located
from .animation import decode_webp, is_webp
from .image import load_image
from .pixels import channels_last, find_white, from_array, to_rgb
from .sampling import Sampler, Timeline, check_sampling, every_frame, spread
from .sources import describe, open_source
from .video_file import decode_video
from .video_frames import check_frames


@dataclass(frozen=True, eq=False)
class Video:
    """Frames as uint8 RGB (time, height, width, 3), with their times and the clip's duration in seconds.

    Arrays and lists of frames have no times, so both are None for them.
    """

    frames: np.ndarray
    times: np.ndarray | None = None
    duration: float | None = None


def holds_frames(source: object) -> bool:
    """Whether `source` is frames that were already chosen, and not a file."""
    return isinstance(source, Video | list | tuple | np.ndarray | torch.Tensor)


def count_frames(source: Any) -> int:
    """The length of a `source` that `holds_frames`."""
    frames = source.frames if isinstance(source, Video) else source
    return len(frames) if getattr(frames, "ndim", 1) else 0


def load_video(source: object, num_frames: int | None = None, fps: float | None = None) -> Video:
    """Read some or all of a video's frames. A video with fewer than are asked for gives all that it has.

    Args:
        source: A file in any form that `load_image` takes, an array or tensor (time first), or a list of images.
        num_frames: Take this many frames, spread over the duration.
        fps: Take this many frames a second. With neither of the two, every frame is read.

    Returns:
        A `Video`, with `frames`, `times` and `duration`.

    Example:
        >>> polyvlm.load_video("clip.mp4", fps=1).frames.shape
    """
    return read_video(source, num_frames, fps)


def read_video(
    source: Any, num_frames: int | None, fps: float | None, pick: Sampler | None = None, may_shrink: bool = False
) -> Video:
    """`load_video`, where `pick` may choose the frames of a file in the place of `fps`.

    With `may_shrink`, a file's frames are scaled down if they would take very much memory.
    """

    def sample(timeline: Timeline) -> list[int]:
        if num_frames is not None:
            return timeline.spread(num_frames)
        return every_frame(timeline) if fps is None else timeline.every(fps)

    with located(f"video {describe(source)}"):
        check_sampling(num_frames, fps)
        if not holds_frames(source):
            with open_source(source) as file:
                sampler = pick if pick and num_frames is None else sample
                return Video(*(decode_webp if is_webp(file) else decode_video)(file, sampler, may_shrink))

        if isinstance(source, Video):
            if num_frames is None and fps is None:
                return source
            if source.times is not None and source.duration is not None:
                indices = sample(Timeline(source.times - source.times[0], source.duration - source.times[0]))
                return Video(source.frames[indices], source.times[indices], source.duration)
            source = source.frames
        if fps is not None:
            raise InputError("its frames have no times, so `fps` cannot choose among them. Pass `num_frames` instead.")
        return Video(_stack(source, num_frames))


def _stack(source: Any, num_frames: int | None) -> np.ndarray:
    """The chosen frames of a list or an array. The others are not read."""
    white = None
    if not isinstance(source, list | tuple):
        if source.ndim != 4 or 0 in source.shape:
            raise InputError(f"its shape is {tuple(source.shape)}. Pass (time, height, width, channels).")
        source = channels_last(source, leading_axes=1)
        white = find_white(source)  # For all frames together, so that a dark frame gets the same scale as the rest.
    if len(source) == 0:
        raise InputError("it has no frames. Pass at least one.")

    indices = spread(len(source), min(num_frames or len(source), len(source)))
    for slot, index in enumerate(indices):
        with located(f"frame {index}"):
            frame = load_image(source[index]) if white is None else to_rgb(from_array(source[index], white))
        if slot == 0:
            size = frame.size
            check_frames(len(indices), *size)
            frames = np.empty((len(indices), frame.height, frame.width, 3), dtype=np.uint8)
        if frame.size != size:
            raise InputError(f"frame {index}: its size is {frame.size}, but the first has {size}. Use one size.")
        frames[slot] = np.asarray(frame)
    return frames
