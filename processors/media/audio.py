"""Reading audio as mono samples at a given rate."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...utils.errors import InputError, located, require_integer
from .audio_file import LengthCheck, Samples, decode_audio
from .container import MissingStream
from .sources import describe, holds_samples, open_source, to_array

_MAX_CHANNELS = 64  # An array with more is probably a spectrogram.
_LOUDEST = 1000  # Floats may exceed 1, but beyond this they are on the scale of integers.
_BLOCK = 2**16


def load_audio(source: object, sampling_rate: int = 16000) -> np.ndarray:
    """Read audio, with its channels averaged.

    Args:
        source: An audio or video file in any form that `load_image` takes, a dict with an `array` and its
            `sampling_rate`, or an array or tensor that has the wanted rate.
        sampling_rate: The rate to resample to, in Hz.

    Returns:
        The samples in float32.

    Example:
        >>> seconds = len(polyvlm.load_audio("voice.mp3")) / 16000
    """
    return read_audio(source, sampling_rate)


def read_audio(source: object, rate: int, check: LengthCheck | None = None) -> np.ndarray:
    """`load_audio`, where `check` may refuse a duration before the samples are read."""
    with located(f"audio {describe(source)}"):
        require_integer("sampling_rate", rate)
        samples = Samples(rate, check)
        if isinstance(source, Mapping) and "array" in source:
            _add_array(samples, source["array"], source.get("sampling_rate"))
        elif holds_samples(source):
            _add_array(samples, source, rate)
        else:
            with open_source(source) as file:
                decode_audio(file, samples)
        return samples.finish()


def read_track(video: object, rate: int, check: LengthCheck | None = None) -> np.ndarray | None:
    """The audio of a video file from the time of its first frame on, or None if it has none."""
    with located(f"the audio of video {describe(video)}"), open_source(video) as file:
        samples = Samples(rate, check)
        try:
            delay = round(rate * decode_audio(file, samples))
        except MissingStream:
            return None
        audio = samples.finish()
        samples.check((len(audio) + delay) / rate)
        return np.pad(audio, (delay, 0)) if delay > 0 else audio[-delay:] if len(audio) > -delay else None


def _add_array(samples: Samples, source: object, rate: Any) -> None:
    require_integer("sampling_rate", rate)
    array = to_array(source)
    if array.dtype.kind != "f" and array.dtype not in (np.int16, np.int32):
        raise InputError(f"its samples are {array.dtype}. Pass floats from -1 to 1, int16 or int32.")
    if array.ndim not in (1, 2) or (array.ndim == 2 and not 0 < min(array.shape) <= _MAX_CHANNELS):
        raise InputError(f"its shape is {array.shape}. Pass (samples,) or 1 to {_MAX_CHANNELS} channels on one axis.")
    channels = array[None] if array.ndim == 1 else array if len(array) <= array.shape[1] else array.T
    samples.check(channels.shape[1] / rate)
    for start in range(0, channels.shape[1], _BLOCK):
        block = channels[:, start : start + _BLOCK]
        block = block / -float(np.iinfo(block.dtype).min) if block.dtype.kind == "i" else block
        if _LOUDEST < (peak := np.abs(block).max()) < np.inf:
            raise InputError(f"its samples reach {peak:g}. Scale floats to the range from -1 to 1.")
        samples.add(block.mean(0).astype(np.float32), rate)
