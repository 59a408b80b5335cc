"""Reading the frames that a stock video processor would sample, with the metadata that it expects."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from transformers import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from ...utils.errors import InputError
from ..core.messages import Media, Options
from ..core.options import VIDEO_OPTIONS
from ..core.processor import MAX_FRAMES
from ..media.sampling import Timeline, check_sampling, every_frame, spread
from ..media.video import Video, holds_frames, read_video

_TICKS = 1000  # Metadata gives a time as an index and a rate. Frames with times of their own count milliseconds.


@dataclass(eq=False)
class Clip:
    """Frames as uint8 RGB (time, height, width, 3), and the video's audio if the model is to hear it."""

    frames: np.ndarray
    metadata: VideoMetadata
    soundtrack: Media | None = None


def read_clip(source: object, preprocessor: BaseVideoProcessor, options: Options) -> Clip:
    """`preprocessor` has the `options` as its settings already."""
    check_sampling(options.get("num_frames"), options.get("fps"))
    if isinstance(source, Video) and source.times is not None:
        return _with_times(read_video(source, options.get("num_frames"), options.get("fps"), every_frame))
    if holds_frames(source):
        return _from_frames(source, preprocessor, options)
    if "video_metadata" in options:
        raise InputError("`video_metadata` describes frames, and a video file has its own. Leave it out.")

    metadata = VideoMetadata(0)

    def sample(timeline: Timeline) -> list[int]:
        rate = float(Fraction(timeline.rate).limit_denominator(1001))  # As the file states it, without rounding errors.
        metadata.update({"total_num_frames": len(timeline), "fps": rate, "duration": len(timeline) / rate})
        if _samples(preprocessor, options) or "do_sample_frames" in options:
            metadata.frames_indices = _sample(preprocessor, metadata, options)
        else:  # The stock processor would take every frame, which is far too many for all but the shortest clips.
            metadata.frames_indices = spread(len(timeline), min(len(timeline), MAX_FRAMES))
        return timeline.at_even_pace(sorted(set(metadata.frames_indices)))

    frames = read_video(source, None, None, sample, may_shrink=True).frames
    _, order = np.unique(np.asarray(metadata.frames_indices), return_inverse=True)
    metadata.height, metadata.width = frames.shape[1:3]
    return Clip(frames if np.array_equal(order, np.arange(len(frames))) else frames[order], metadata)


def _with_times(video: Video) -> Clip:
    ticks = np.round(np.asarray(video.times) * _TICKS).astype(int).tolist()
    total = round(video.duration * _TICKS) if video.duration else ticks[-1] + 1
    height, width = video.frames.shape[1:3]
    return Clip(video.frames, VideoMetadata(total, _TICKS, width, height, total / _TICKS, frames_indices=ticks))


def _from_frames(source: object, preprocessor: BaseVideoProcessor, options: Options) -> Clip:
    frames = read_video(source, None, None, every_frame).frames
    metadata = VideoMetadata(len(frames), height=frames.shape[1], width=frames.shape[2])
    if (stated := options.get("video_metadata")) is not None:
        stated = stated[0] if isinstance(stated, list) and len(stated) == 1 else stated
        if not isinstance(stated, Mapping) or not set(stated) <= set(metadata):
            raise InputError(f"give each video's part a `video_metadata` with some of: {', '.join(metadata)}.")
        metadata.update(dict(stated))
    if metadata.frames_indices is not None:  # They have been sampled already.
        if len(metadata.frames_indices) != len(frames):
            raise InputError(f"its `frames_indices` must have an entry for each of its {len(frames)} frames.")
        return Clip(frames, metadata)
    if "fps" in options and metadata.fps is None:
        raise InputError("its frames have no times, so `fps` cannot choose among them. Pass `num_frames` instead.")
    metadata.total_num_frames = len(frames)
    metadata.frames_indices = _sample(preprocessor, metadata, options)
    return Clip(frames[metadata.frames_indices], metadata)


def _samples(preprocessor: BaseVideoProcessor, options: Options) -> bool:
    """As in `apply_chat_template`, a rate or a number of frames turns sampling on."""
    return options.get("do_sample_frames", any(getattr(preprocessor, name, None) for name in VIDEO_OPTIONS))


def _sample(preprocessor: BaseVideoProcessor, metadata: VideoMetadata, options: Options) -> list[int]:
    """The stock processor's choice. It has none for a video that is too short or has no times, which is taken whole."""
    whole = list(range(metadata.total_num_frames))
    if not _samples(preprocessor, options):
        return whole
    settings = {name: getattr(preprocessor, name, None) for name in preprocessor.valid_kwargs.__annotations__}
    try:
        indices = preprocessor.sample_frames(metadata=metadata, **settings)
    except (ValueError, ZeroDivisionError):
        return whole
    except TypeError as error:
        raise InputError("this model has no default for sampling frames. Pass `num_frames` or `fps`.") from error
    return [min(int(index), whole[-1]) for index in indices] or whole
