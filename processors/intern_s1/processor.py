"""Intern-S1's processor. The pixels of tiles and frames come from transformers' GOT-OCR2 image processor."""

from typing import Any

import torch
from PIL import Image
from transformers import BaseImageProcessor, InternVLVideoProcessor, PreTrainedTokenizerBase

from ...configs.intern_s1 import InternS1Config
from ...utils.errors import InputError, require_integer
from ..core.family import FamilyProcessor
from ..core.marks import SPAN
from ..core.messages import Media, Options
from ..core.options import BUDGET_OPTIONS, PIXEL_OPTIONS, VIDEO_OPTIONS, most_tiles, pixel_options
from ..core.sequences import Item, Span
from ..core.template import Content
from ..media.sampling import Timeline

_MAX_TILES = 4096  # Far beyond the model's context. The search for a grid is quadratic in this.
_TILING_OPTIONS = ("crop_to_patches", "min_patches", "max_patches")


class InternS1Processor(FamilyProcessor):
    """Cuts an image into tiles with a thumbnail last, and numbers a video's frames."""

    config_class = InternS1Config
    media_options = {
        "image": (*BUDGET_OPTIONS, *_TILING_OPTIONS, *PIXEL_OPTIONS),
        "video": (*VIDEO_OPTIONS, *PIXEL_OPTIONS),
    }
    media_input_names = {
        "image": ("pixel_values", "image_num_tiles"),
        "video": ("pixel_values_videos", "video_num_frames"),
    }
    preprocessor_options = ("min_patches", "max_patches", *PIXEL_OPTIONS)

    def __init__(
        self,
        image_processor: BaseImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        image_seq_length: int = 256,
        chat_template: str | None = None,
    ) -> None:
        self.image_seq_length = image_seq_length
        super().__init__(image_processor, tokenizer, chat_template=chat_template or tokenizer.chat_template)

    @classmethod
    def read_settings(cls, config: InternS1Config) -> dict[str, Any]:
        return {"image_seq_length": config.tokens_per_tile}

    @property
    def markers(self) -> dict[str, str]:
        return {"image": self.tokenizer.context_image_token, "video": self.tokenizer.video_token}

    @property
    def placeholders(self) -> tuple[str, ...]:
        return (self.tokenizer.start_image_token, self.tokenizer.end_image_token, self.markers["image"])

    def template_content(self, parts: list[str | Media]) -> Content:
        texts = [part for part in parts if isinstance(part, str)]
        # The template finds a reply's reasoning only in a string.
        return "\n".join(texts) if len(texts) == len(parts) else super().template_content(parts)

    def pick_frames(self, timeline: Timeline, options: Options) -> list[int]:
        if "fps" not in options:
            return super().pick_frames(timeline, options)
        return timeline.spread(max(1, int(len(timeline) * options["fps"] / timeline.rate + 1e-9)))

    def count_tokens(self, media: Media, options: Options) -> int:
        if media.modality == "video":
            return len(media.loaded.frames) * self.image_seq_length
        tiles = self.image_processor.get_number_of_image_patches(*media.loaded.size[::-1], self._tiling(options))
        return tiles * self.image_seq_length

    def least_image_tokens(self, options: Options) -> int:
        return self.image_seq_length

    def fit_image(self, size: tuple[int, int], options: Options, budget: float, enlarge: bool) -> Options:
        tiling = self._tiling(options)
        tiles = most_tiles(size, self.image_processor.size["height"], self.image_seq_length, budget, enlarge)
        if tiles >= tiling["max_patches"]:
            return {}
        return {"min_patches": min(tiling["min_patches"], tiles), "max_patches": tiles}

    def prepare(self, media: Media, options: Options) -> Item:
        return (self._image if media.modality == "image" else self._video)(media, options)

    def _tiling(self, options: Options) -> Options:
        limits = {name: options.get(name, getattr(self.image_processor, name)) for name in _TILING_OPTIONS[1:]}
        for name, value in limits.items():
            require_integer(name, value)
        if limits["min_patches"] > limits["max_patches"]:
            raise InputError(f"`min_patches` is more than `max_patches` in {limits}. Lower it, or raise `max_patches`.")
        if limits["max_patches"] > _MAX_TILES:
            raise InputError(f"`max_patches` is {limits['max_patches']}. Pass at most {_MAX_TILES}.")
        # The checkpoints' files turn tiling off, and the authors' processor turns it on again.
        return limits | {"crop_to_patches": options.get("crop_to_patches", True)}

    def _image(self, media: Media, options: Options) -> Item:
        tiles = self._pixels(media.loaded, self._tiling(options) | pixel_options(options))
        tensors = {"pixel_values": tiles, "image_num_tiles": torch.tensor([len(tiles)])}
        return Item(self._tagged_span, [self._span("image", len(tiles))], tensors)

    def _video(self, media: Media, options: Options) -> Item:
        # A checkpoint's video settings may name a size and statistics that the tower was not trained on.
        frames, settings = media.loaded.frames, {"crop_to_patches": False, **pixel_options(options)}
        pixels = torch.cat([self._pixels(Image.fromarray(frame), settings) for frame in frames])
        text = "\n".join(f"Frame{number}: {self._tagged_span}" for number in range(1, len(frames) + 1))
        tensors = {"pixel_values_videos": pixels.flatten(1), "video_num_frames": torch.tensor([len(frames)])}
        return Item(text, [self._span("video", 1)] * len(frames), tensors)

    def _pixels(self, image: Image.Image, settings: Options) -> torch.Tensor:
        return self.image_processor([image], return_tensors="pt", **settings)["pixel_values"]

    @property
    def _tagged_span(self) -> str:
        return self.tokenizer.start_image_token + SPAN + self.tokenizer.end_image_token

    def _span(self, modality: str, tiles: int) -> Span:
        return Span(modality, self.tokenizer.context_image_token, tiles * self.image_seq_length)


class InternS1VideoProcessor(InternVLVideoProcessor):
    """What `AutoVideoProcessor`, and so a pipeline, loads in place of the checkpoint's code of this name."""
