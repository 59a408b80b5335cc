"""SmolVLM2's processor: SmolVLM's images, and videos whose frames are introduced by their times.

Unlike transformers' class it needs neither `num2words` nor `torchcodec`.
"""

import copy
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Self

import numpy as np
import torch
import transformers
from transformers import BaseImageProcessor, BaseVideoProcessor, PreTrainedTokenizerBase
from transformers.video_utils import VideoMetadata

from ...configs.smolvlm import SmolVLMConfig
from ..core.family import FamilyProcessor
from ..core.messages import Media, Options
from ..core.options import flatten_options, options_for, pixel_options
from ..core.task import Task
from ..core.template import Content, as_typed_parts
from ..media.sampling import Timeline, check_sampling
from ..media.video import Video, holds_frames, read_video
from .processor import WHOLE_TILE, Idefics3Processor

_FPS, _MOST_FRAMES = 1, 64  # Those of the released checkpoints, for one that states none.
_ASSUMED_RATE = 24  # Frames a second, which transformers' class assumes for frames without times.
_VIDEO_SETTINGS = ("size", "max_image_size", "num_frames", "fps")
_BELOW_TWENTY = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


# Saved files name this class, so it has the name of transformers' class, which must still load them.
class SmolVLMProcessor(Idefics3Processor):
    """Takes `fps` frames a second from a video file, and at most `num_frames`, as transformers' class does."""

    config_class = SmolVLMConfig
    stock_class = transformers.SmolVLMProcessor

    def __init__(
        self,
        image_processor: BaseImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        video_processor: BaseVideoProcessor,
        image_seq_len: int = 169,
        chat_template: str | None = None,
    ) -> None:
        self.image_seq_len = image_seq_len
        template = chat_template or tokenizer.chat_template
        FamilyProcessor.__init__(self, image_processor, tokenizer, video_processor, chat_template=template)

    def with_task(self, task: Task) -> Self:
        """The options for videos also go into the video processor's settings, where transformers' class reads them."""
        options = options_for(Media("video", None), flatten_options(task.processor_kwargs))
        chosen = {name: options[name] for name in _VIDEO_SETTINGS if name in options}
        _check_sampling(chosen)
        changed = super().with_task(task)
        original = self.video_processor.to_dict() | self.task.checkpoint_options.get("video_processor", {})
        settings = original | chosen
        if chosen:
            replaced = {name: original.get(name) for name in chosen}
            if "video_sampling" in original:  # On loading, this block would override `num_frames` and `fps`.
                replaced["video_sampling"] = settings.pop("video_sampling")
            stored = {**changed.task.checkpoint_options, "video_processor": replaced}
            changed.task = replace(changed.task, checkpoint_options=stored)
        changed.video_processor = type(self.video_processor).from_dict(copy.deepcopy(settings))
        return changed

    def template_content(self, parts: list[str | Media]) -> Content:
        """The released template has no part for a video. As text, it gets the space after `User:` that it needs."""
        marker = {"type": "text", "text": self.markers["video"]}
        return [marker if part["type"] == "video" else part for part in as_typed_parts(parts)]

    def load_frames(self, media: Media, options: Options) -> Video:
        if holds_frames(media.source) or not options.get("do_sample_frames", True):
            return super().load_frames(media, options)
        _check_sampling(options)
        may_shrink = options.keys().isdisjoint(self.detail_options)
        return read_video(media.source, None, None, partial(self.pick_frames, options=options), may_shrink)

    def pick_frames(self, timeline: Timeline, options: Options) -> list[int]:
        videos = self.video_processor
        rate = round(timeline.rate, 6)  # The sampler truncates it, so 30 must not come as 29.999...
        positions = videos.sample_frames(
            VideoMetadata(len(timeline), rate, duration=timeline.duration),
            num_frames=options.get("num_frames") or videos.num_frames or _MOST_FRAMES,
            fps=options.get("fps") or videos.fps or _FPS,
        )
        return timeline.at_even_pace(positions.tolist())

    def frame_tile(self, frame: np.ndarray, options: Options) -> torch.Tensor:
        tiling, videos = self._tiling(options), copy.copy(self.video_processor)
        videos.max_image_size = tiling["max_image_size"]  # It ignores this as an argument.
        arguments = pixel_options(options) | ({"size": tiling["size"]} if "size" in options else {})
        pixels = torch.tensor(frame).permute(2, 0, 1)[None]
        output = videos([pixels], do_sample_frames=False, input_data_format="channels_first", **arguments)
        return output["pixel_values"][0]

    def video_text(self, video: Video) -> str:
        times = np.arange(len(video.frames)) / _ASSUMED_RATE if video.times is None else video.times
        duration = timedelta(seconds=int(video.duration or times[-1]))
        count = spell(len(times))
        frames = "".join(f"\nFrame from {int(time // 60):02d}:{int(time % 60):02d}:{WHOLE_TILE}" for time in times)
        return (
            f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n{frames}\n\n"
        )


def _check_sampling(options: Options) -> None:
    """Here `num_frames` and `fps` may be given together."""
    check_sampling(options.get("num_frames"), None)
    check_sampling(None, options.get("fps"))


def spell(number: int) -> str:
    """`number` in English words, as `num2words` writes it."""
    for unit, name in ((10**6, "million"), (1000, "thousand"), (100, "hundred")):
        if number >= unit:
            count, rest = divmod(number, unit)
            ending = f"{' and' if rest < 100 else ','} {spell(rest)}" if rest else ""
            return f"{spell(count)} {name}{ending}"
    if number < len(_BELOW_TWENTY):
        return _BELOW_TWENTY[number]
    tens, ones = divmod(number, 10)
    return _TENS[tens - 2] + (f"-{spell(ones)}" if ones else "")
