"""Reading sound as mono samples at a given rate."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch

from ...configs.errors import InputError, located, require_integer
from .container import MissingStream, open_stream
from .sources import describe, open_source, to_array

_MOST_CHANNELS = 8


def load_audio(source: Any, sampling_rate: int = 16000) -> np.ndarray:
    """Read sound as float32 samples at `sampling_rate`, with the channels averaged.

    `source` is a sound or video file in any form that `load_image` takes, an array or tensor that already has this
    rate, or a dict with an `array` and its `sampling_rate`.
    """
    with located(f"audio {describe(source)}"):
        return _read(source, sampling_rate)


def load_track(video: Any, sampling_rate: int) -> np.ndarray | None:
    """The sound of a video file, or None if it has none."""
    with located(f"the sound of video {describe(video)}"):
        try:
            return _read(video, sampling_rate)
        except MissingStream:
            return None


def holds_samples(source: Any) -> bool:
    """Whether `source` is bare samples, without a rate. `datasets` returns an array as a list."""
    return isinstance(source, np.ndarray | torch.Tensor) or (
        isinstance(source, list) and len(source) > 0 and isinstance(source[0], float)
    )


def _read(source: Any, rate: int) -> np.ndarray:
    require_integer("sampling_rate", rate)
    if isinstance(source, Mapping) and "array" in source:
        samples = _convert_rate(_from_array(source["array"]), source.get("sampling_rate"), rate)
    elif holds_samples(source):
        samples = _from_array(source)
    else:
        with open_source(source) as file, open_stream(file, "audio") as (container, stream):
            samples = _resample(_decode(container, stream), rate)
    if len(samples) == 0 or not np.isfinite(samples).all():
        raise InputError("it has no samples, or some are NaN or infinite. Check how it was recorded or computed.")
    return samples


def _from_array(source: Any) -> np.ndarray:
    array = to_array(source) if isinstance(source, torch.Tensor) else np.asarray(source)
    if array.dtype.kind != "f" and array.dtype not in (np.int16, np.int32):
        raise InputError(f"its samples are {array.dtype}. Pass floats from -1 to 1, int16 or int32.")
    if array.ndim not in (1, 2) or (array.ndim == 2 and not 0 < min(array.shape) <= _MOST_CHANNELS):
        raise InputError(f"its shape is {array.shape}. Pass (samples,), or up to 8 channels first or last.")
    if array.dtype.kind == "i":
        array = array / -float(np.iinfo(array.dtype).min)
    return (array if array.ndim == 1 else array.mean(int(np.argmin(array.shape)))).astype(np.float32)


def _convert_rate(samples: np.ndarray, own_rate: Any, rate: int) -> np.ndarray:
    require_integer("sampling_rate", own_rate)
    if own_rate == rate or len(samples) == 0:
        return samples
    import av

    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = own_rate
    return _resample([frame], rate)


def _decode(container: Any, stream: Any) -> Iterator[Any]:
    """The stream's frames. A damaged packet is an error unless only the end of the file follows it."""
    import av

    damage = None
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            damage = error
            continue
        if damage and frames and packet.size:
            raise damage
        yield from frames


def _resample(frames: Iterable[Any], rate: int) -> np.ndarray:
    import av

    resampler = av.AudioResampler(format="flt", rate=rate)
    blocks = [np.zeros(0, dtype=np.float32)]
    for frame in chain(frames, [None]):  # None drains the resampler.
        blocks += [block.to_ndarray().reshape(block.samples, -1).mean(1) for block in resampler.resample(frame)]
    return np.concatenate(blocks)
