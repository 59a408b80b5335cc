"""SmolVLM's processor. The pixels come from transformers' image processor."""

import copy
import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import BaseImageProcessor, PreTrainedTokenizerBase

from ...configs.smolvlm import Idefics3Config, SmolConfig
from ...utils.errors import InputError, require_flag, require_integer
from ..core.family import FamilyProcessor
from ..core.marks import SPAN
from ..core.messages import Media, Message, Options
from ..core.options import BUDGET_OPTIONS, PIXEL_OPTIONS, VIDEO_OPTIONS, pixel_options
from ..core.sequences import Item, Span
from ..core.task import Task
from ..core.template import Content, Template, as_typed_parts
from ..media.video import Video

_IMAGE, _VIDEO, _EDGE = "<image>", "<video>", "<fake_token_around_image>"
WHOLE_TILE = f"{_EDGE}<global-img>{SPAN}{_EDGE}"
_LARGEST_TILE = 4096  # The image processor scales anything larger down.
_TILING_OPTIONS = ("do_image_splitting", "size", "max_image_size")


# Saved files name this class, so it has the name of transformers' class, which must still load them.
class Idefics3Processor(FamilyProcessor):
    """Splits an image into tiles with the whole image last, and takes a video's frames as whole images."""

    config_class: ClassVar[type[SmolConfig]] = Idefics3Config
    stock_class: ClassVar[type[transformers.ProcessorMixin]] = transformers.Idefics3Processor
    media_options = {
        "image": (*BUDGET_OPTIONS, "do_image_splitting", "size", *PIXEL_OPTIONS),
        "video": (*VIDEO_OPTIONS, *PIXEL_OPTIONS),
    }
    media_input_names = {
        "image": ("pixel_values", "image_num_tiles"),
        "video": ("pixel_values_videos", "video_num_frames"),
    }
    detail_options = ("max_image_size",)
    reply_prefix = " "
    reserved_tokens = r"<global-img>|<row_\d+_col_\d+>|<end_of_utterance>"

    def __init__(
        self,
        image_processor: BaseImageProcessor,
        tokenizer: PreTrainedTokenizerBase,
        image_seq_len: int = 169,
        chat_template: str | None = None,
    ) -> None:
        self.image_seq_len = image_seq_len
        super().__init__(image_processor, tokenizer, chat_template=chat_template or tokenizer.chat_template)

    @property
    def image_token(self) -> str:
        return _IMAGE

    @property
    def image_token_id(self) -> int:
        return self.tokenizer.convert_tokens_to_ids(_IMAGE)

    @classmethod
    def read_settings(cls, config: SmolConfig) -> dict[str, Any]:
        return {"image_seq_len": config.tokens_per_tile}

    @property
    def markers(self) -> dict[str, str]:
        return {"image": _IMAGE, "video": _VIDEO}

    @property
    def placeholders(self) -> tuple[str, ...]:
        return _IMAGE, _EDGE

    @classmethod
    def option_names(cls) -> tuple[str, ...]:
        return *super().option_names(), "max_image_size"  # For a whole call only, since its tiles form one tensor.

    def with_task(self, task: Task) -> Self:
        """`AutoProcessor` gives transformers' class, which knows no task, so the tiling also goes into the settings."""
        plain = copy.copy(self)
        plain.image_seq_len = self._tokens_per_tile(original := self._tiling({}))
        plain.image_processor = type(self.image_processor).from_dict(self.image_processor.to_dict() | original)
        changed = FamilyProcessor.with_task(plain, task)
        tiling = changed._tiling(changed.fixed_image_options())
        changed.task = replace(changed.task, checkpoint_options={} if tiling == original else original)
        changed.image_seq_len = self._tokens_per_tile(tiling)
        changed.image_processor = type(self.image_processor).from_dict(self.image_processor.to_dict() | tiling)
        return changed

    def template_content(self, parts: list[str | Media]) -> Content:
        """The template has no part for a video, so a video is written as an image followed by a mark."""
        content = []
        for part in as_typed_parts(parts):
            content += [{"type": "image"}, {"type": "text", "text": SPAN}] if part["type"] == "video" else [part]
        return content

    def show_prompt(self, messages: list[Message], template: Template) -> str:
        return template.render(messages).replace(_IMAGE + SPAN, _VIDEO)

    def locate_media(self, prompt: str, media: list[Media]) -> list[str | Media]:
        return super().locate_media(prompt.replace(_IMAGE + SPAN, _VIDEO), media)

    def count_tokens(self, media: Media, options: Options) -> int:
        if media.modality == "video":
            return len(media.loaded.frames) * self.least_image_tokens(options)
        return self._image_tokens(media.loaded.size, options)

    def least_image_tokens(self, options: Options) -> int:
        return self._tokens_per_tile(self._tiling(options))

    def fit_image(self, size: tuple[int, int], options: Options, budget: float, enlarge: bool) -> Options:
        """The longest edge shrinks by whole tiles, down to the image that is not split."""
        tiling = self._tiling(options)
        tile, edge = tiling["max_image_size"]["longest_edge"], tiling["size"]["longest_edge"]
        edge = min(edge, _LARGEST_TILE, math.inf if enlarge else math.ceil(max(size) / tile) * tile)
        while edge > tile:
            if self._image_tokens(size, tiling | {"size": {"longest_edge": edge}}) <= budget:
                return {"size": {"longest_edge": edge}}
            edge = (edge - 1) // tile * tile
        return {"do_image_splitting": False}

    def _image_tokens(self, size: tuple[int, int], options: Options) -> int:
        tiles = self.image_processor.get_number_of_image_patches(*size[::-1], self._tiling(options))[0]
        return max(tiles, 1) * self.least_image_tokens(options)

    def prepare(self, media: Media, options: Options) -> Item:
        tiling = self._tiling(options) | pixel_options(options)
        if media.modality == "image":
            tiles, rows, columns = self._tiles(media.loaded, tiling)
            lines = ["".join(f"{_EDGE}<row_{r + 1}_col_{c + 1}>{SPAN}" for c in range(columns)) for r in range(rows)]
            text = "\n".join([*lines, "", WHOLE_TILE]) if lines else WHOLE_TILE
            tensors = {"pixel_values": tiles, "image_num_tiles": torch.tensor([len(tiles)])}
        else:
            tiles = torch.cat([self.frame_tile(frame, options) for frame in media.loaded.frames])
            text = self.video_text(media.loaded)
            tensors = {"pixel_values_videos": tiles.flatten(1), "video_num_frames": torch.tensor([len(tiles)])}
        return Item(text, [Span(media.modality, _IMAGE, self._tokens_per_tile(tiling))] * len(tiles), tensors)

    def frame_tile(self, frame: np.ndarray, options: Options) -> torch.Tensor:
        """A frame (height, width, 3) as one tile (1, 3, size, size)."""
        whole = self._tiling(options) | pixel_options(options) | {"do_image_splitting": False}
        return self._tiles(Image.fromarray(frame), whole)[0]

    def video_text(self, video: Video) -> str:
        return WHOLE_TILE * len(video.frames)

    def _tiles(self, image: Image.Image, tiling: Options) -> tuple[torch.Tensor, int, int]:
        """The tiles, and the rows and columns that they form. An image that is not split has none."""
        output = self.image_processor([[image]], return_row_col_info=True, do_pad=False, return_tensors="pt", **tiling)
        return output["pixel_values"][0], int(output["rows"][0][0]), int(output["cols"][0][0])

    def _tiling(self, options: Options) -> Options:
        options = self.task.checkpoint_options | options  # The image processor's settings hold the task's tiling.
        tiling = {name: options.get(name, getattr(self.image_processor, name)) for name in _TILING_OPTIONS}
        require_flag("do_image_splitting", tiling["do_image_splitting"])
        for name in _TILING_OPTIONS[1:]:
            edge = tiling[name].get("longest_edge") if hasattr(tiling[name], "get") else None
            require_integer(f"{name}['longest_edge']", edge)
            tiling[name] = {"longest_edge": edge}
        return tiling

    def _tokens_per_tile(self, tiling: Options) -> int:
        token_size = self.image_processor.max_image_size["longest_edge"] // math.isqrt(self.image_seq_len)
        side, surplus = divmod(size := tiling["max_image_size"]["longest_edge"], token_size)
        if surplus or size > _LARGEST_TILE:
            raise InputError(f"`max_image_size` is {size}. Pass a multiple of {token_size}, at most {_LARGEST_TILE}.")
        return side**2
