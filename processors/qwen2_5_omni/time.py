"""Qwen2.5-Omni's time axis: when a video's frames are shown, and how its audio is woven between them."""

from itertools import zip_longest

import numpy as np
import torch

from ...configs.qwen2_5_omni import patch_times
from ..media.video import Video


def frame_pair_times(video: Video, fps: float, frames_per_patch: int, per_second: int) -> torch.Tensor:
    """The time position of each temporal patch. `fps` is the rate of a list, or that which a file was sampled at."""
    count = len(video.frames)
    step = 1 / fps
    if video.times is not None and video.duration is not None:
        if abs(count - video.duration * fps) > 0.5:
            step = video.duration / count
        elapsed = video.times - video.times[0]
        # Sampling gives even steps, repeating a frame that is held. All frames of a file need not have them.
        if np.diff(elapsed).all() and np.abs(elapsed - step * np.arange(count)).max() > step:
            return torch.from_numpy(elapsed[::frames_per_patch] * per_second).long()
    return patch_times(-(-count // frames_per_patch), frames_per_patch * step, per_second)


def weave(times: torch.Tensor, tokens_per_patch: int, audio_tokens: int, chunk: int) -> list[tuple[str, int]]:
    """(modality, length) of a video's runs: for each `chunk` positions, its frames and then its audio."""
    sizes = [0]
    for time in times.repeat_interleave(tokens_per_patch).tolist():
        # One token opens at most one chunk, so a chunk without a frame still takes a token. Training did the same.
        if time >= len(sizes) * chunk:
            sizes.append(0)
        sizes[-1] += 1
    clips = [min(chunk, audio_tokens - start) for start in range(0, audio_tokens, chunk)]
    runs = (run for frames, audio in zip_longest(sizes, clips) for run in (("video", frames), ("audio", audio)))
    return [(modality, length) for modality, length in runs if length]
