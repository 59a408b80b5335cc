"""LLaVA-OneVision's processor. The pixels come from transformers' image and video processors."""

import math
from typing import Any

import torch
from PIL import Image
from transformers import BaseImageProcessor, BaseVideoProcessor, PreTrainedTokenizerBase

from ...configs.llava_onevision import Geometry, LlavaOnevisionConfig
from ...utils.errors import require_flag
from ..core.family import FamilyProcessor
from ..core.marks import SPAN
from ..core.messages import Media, Options
from ..core.options import BUDGET_OPTIONS, PIXEL_OPTIONS, VIDEO_OPTIONS, pixel_options
from ..core.sequences import Item, Span
from ..media.video import Video

_LONGEST_STRIP = 8192  # One of several images is padded to a square first, which for a strip can be enormous.


# `AutoProcessor` finds a class by the name in the checkpoint's files.
class LlavaOnevisionProcessor(FamilyProcessor):
    """Tiles a conversation's only image, gives several images one tile each, and pools video frames."""

    config_class = LlavaOnevisionConfig
    media_options = {
        "image": (*BUDGET_OPTIONS, "do_image_splitting", *PIXEL_OPTIONS),
        "video": (*VIDEO_OPTIONS, *PIXEL_OPTIONS),
    }
    media_input_names = {
        "image": ("pixel_values", "image_sizes", "image_num_tiles"),
        "video": ("pixel_values_videos", "video_num_frames"),
    }

    def __init__(
        self,
        image_processor: BaseImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        video_processor: BaseVideoProcessor,
        num_image_tokens: int = 729,
        vision_feature_select_strategy: str = "full",
        chat_template: str | None = None,
        image_token: str = "<image>",
        video_token: str = "<video>",
        vision_aspect_ratio: str = "anyres_max_9",
    ) -> None:
        self.num_image_tokens = num_image_tokens
        self.vision_feature_select_strategy = vision_feature_select_strategy
        self.vision_aspect_ratio = vision_aspect_ratio
        self.image_token, self.video_token = image_token, video_token
        self.image_token_id, self.video_token_id = map(tokenizer.convert_tokens_to_ids, (image_token, video_token))
        super().__init__(image_processor, tokenizer, video_processor, chat_template=chat_template)

    @classmethod
    def read_settings(cls, config: LlavaOnevisionConfig) -> dict[str, Any]:
        return {"num_image_tokens": config.geometry.side**2, "vision_aspect_ratio": config.vision_aspect_ratio}

    @property
    def markers(self) -> dict[str, str]:
        return {"image": self.image_token, "video": self.video_token}

    @property
    def _geometry(self) -> Geometry:
        images = self.image_processor
        side = math.isqrt(self.num_image_tokens)
        return Geometry(images.size["height"], side, images.image_grid_pinpoints, self.vision_aspect_ratio)

    def count_tokens(self, media: Media, options: Options) -> int:
        if media.modality == "video":
            return self._geometry.video_tokens(len(media.loaded.frames))
        return self.num_image_tokens

    def expand(self, parts: list[str | Media], options: Options) -> list[str | Item]:
        is_only_image = sum(isinstance(part, Media) and part.modality == "image" for part in parts) == 1
        return super().expand(parts, options | {"is_only_image": is_only_image})

    def least_image_tokens(self, options: Options) -> int:
        return self._geometry.image_tokens(1, 1, tiled=False)

    def fit_image(self, size: tuple[int, int], options: Options, budget: float, enlarge: bool) -> Options:
        """The model derives the tiles from the image's size. So the budget stays, and `_image` scales it down."""
        fitted = self._fitted_size(size, budget)
        if fitted is None or (not enlarge and max(size) <= self._geometry.tile_size):
            return {"do_image_splitting": False}
        return {} if fitted == size else {"image_tokens": budget}

    def _fitted_size(self, size: tuple[int, int], budget: float) -> tuple[int, int] | None:
        """`size`, or else the smaller size that fills a grid of tiles with the most placeholders within `budget`."""
        geometry, (width, height) = self._geometry, size
        if geometry.image_tokens(height, width, tiled=True) <= budget:
            return size
        scales = {min(rows / height, columns / width, 1) for rows, columns in geometry.pinpoints}
        sizes = [(max(1, int(width * scale + 1e-6)), max(1, int(height * scale + 1e-6))) for scale in sorted(scales)]
        tokens = {smaller: geometry.image_tokens(*smaller[::-1], tiled=True) for smaller in sizes}
        return max((smaller for smaller in sizes if tokens[smaller] <= budget), key=tokens.__getitem__, default=None)

    def prepare(self, media: Media, options: Options) -> Item:
        if media.modality == "video":
            return self._video(media.loaded, options)
        return self._image(media.loaded, options)

    def _image(self, image: Image.Image, options: Options) -> Item:
        require_flag("do_image_splitting", tiled := options.get("do_image_splitting", options["is_only_image"]))
        if tiled and "image_tokens" in options and (size := self._fitted_size(image.size, options["image_tokens"])):
            image = image.resize(size, Image.Resampling.BICUBIC)
        # The image processor skips tiling only for a sample of several images, so a blank image is added.
        sample = [image] if tiled else [_shorten(image), Image.new("RGB", (1, 1))]
        tiles = self.image_processor([sample], return_tensors="pt", **pixel_options(options))["pixel_values"][0]
        tensors = {
            "pixel_values": tiles,
            "image_sizes": torch.tensor([[image.height, image.width]]),
            "image_num_tiles": torch.tensor([len(tiles)]),
        }
        length = self._geometry.image_tokens(image.height, image.width, bool(tiled))
        return Item(SPAN, [Span("image", self.image_token, length)], tensors)

    def _video(self, video: Video, options: Options) -> Item:
        frames = self.video_processor(
            [torch.from_numpy(video.frames).permute(0, 3, 1, 2)],
            input_data_format="channels_first",
            do_sample_frames=False,
            return_tensors="pt",
            **pixel_options(options),
        )["pixel_values_videos"][0]
        # With two axes, a pipeline that batches its inputs joins the frames. With more, it keeps only the first.
        tensors = {"pixel_values_videos": frames.flatten(1), "video_num_frames": torch.tensor([len(frames)])}
        return Item(SPAN, [Span("video", self.video_token, self._geometry.video_tokens(len(frames)))], tensors)


def _shorten(image: Image.Image) -> Image.Image:
    long, short = max(image.size), min(image.size)
    if long <= max(_LONGEST_STRIP, 2 * short):
        return image
    width, height = (math.ceil(side * _LONGEST_STRIP / long) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)
