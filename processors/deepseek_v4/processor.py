"""DeepSeek-V4's processor. The checkpoint has no processor files, so all settings come from its config."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from ...configs.deepseek_v4 import (
    IMAGE_MARKER,
    BlockToken,
    DeepseekV4VisionConfig,
    block_layout,
    block_length,
    lead_pads,
)
from ...utils.errors import InputError
from ..core.family import FamilyProcessor
from ..core.marks import SPAN
from ..core.messages import Media, Message, Options
from ..core.options import BUDGET_OPTIONS
from ..core.sequences import Item, Span, TokenSequence
from .canvas import LEAST_TOKENS, Canvas
from .template import CHAT_TEMPLATE

_CANVAS_KEYS = [f"vision_{n}" for n in ("patch_size", "downsample_ratio", "max_n_token", "min_pixels", "max_wh_ratio")]
_ROLE_OR_TASK = re.compile("<\uff5c.+\uff5c>")  # The tokenizer does not flag these as special.


class DeepseekV4VisionProcessor(FamilyProcessor):
    """Gives each image a block of ids beyond the vocabulary, aligned to its place in the sequence."""

    config_class = DeepseekV4VisionConfig
    media_options = {"image": BUDGET_OPTIONS}
    media_input_names = {"image": ("pixel_values", "image_grid_hw", "image_lead_pads")}
    reserved_tokens = r"<\uff5c(action|query|authority|domain|title|read_url|latest_reminder|(rl_)?image\w*)\uff5c>"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocab_size: int | None = None,
        vision_patch_size: int = 14,
        vision_downsample_ratio: int = 3,
        vision_max_n_token: int = 384,
        vision_min_pixels: int = 147456,
        vision_max_wh_ratio: float | None = 8,
        chat_template: str | None = None,
    ) -> None:
        if vocab_size is None:
            raise InputError("an image's ids begin at the model's `vocab_size`. Pass it, or add the `config.json`.")
        self.vocab_size = vocab_size
        self.vision_patch_size, self.vision_downsample_ratio = vision_patch_size, vision_downsample_ratio
        self.vision_max_n_token, self.vision_min_pixels = vision_max_n_token, vision_min_pixels
        self.vision_max_wh_ratio = vision_max_wh_ratio
        tokenizer.chat_template = tokenizer.chat_template or chat_template or CHAT_TEMPLATE
        super().__init__(tokenizer, chat_template=chat_template or tokenizer.chat_template)

    @classmethod
    def read_settings(cls, config: DeepseekV4VisionConfig) -> dict[str, Any]:
        return {key: getattr(config, key) for key in ("vocab_size", *_CANVAS_KEYS) if hasattr(config, key)}

    @property
    def markers(self) -> dict[str, str]:
        return {"image": IMAGE_MARKER}

    @property
    def image_processor(self) -> Canvas:
        """The canvas, under this name because a pipeline cannot batch images without an `image_processor`."""
        return Canvas(*(getattr(self, key) for key in _CANVAS_KEYS))

    def control_markers(self) -> Iterable[str]:
        return IMAGE_MARKER, *filter(_ROLE_OR_TASK.fullmatch, self.tokenizer.added_tokens_encoder)

    def parse(self, conversation: object) -> list[Message]:
        """The template sorts tool results too. Sorting them here first keeps their images with them."""
        messages = super().parse(conversation)
        ranks: dict[str, int] = {}
        places: list[int] = []
        for index, message in enumerate(messages):
            if message["role"] == "tool":
                places.append(index)
                results = sorted((messages[i] for i in places), key=lambda m: ranks.get(m.get("tool_call_id", ""), 0))
                for place, result in zip(places, results, strict=True):
                    messages[place] = result
            elif message["role"] != "user":
                places = []
            if message.get("tool_calls"):
                message["tool_calls"] = calls = [_read_call(call, index) for call in message["tool_calls"]]
                ranks = {call["id"]: rank for rank, call in enumerate(calls) if call["id"]}
        return messages

    def count_tokens(self, media: Media, options: Options) -> int:
        """The length of the block without its leading pads, which depend on its place in the prompt."""
        canvas = self._canvas(options)
        return block_length(*canvas.cells(*canvas.grid(*media.loaded.size)))

    def least_image_tokens(self, options: Options) -> int:
        return LEAST_TOKENS

    def untiled_image_tokens(self, options: Options) -> int:
        return self.vision_max_n_token

    def fit_image(self, size: tuple[int, int], options: Options, budget: float, enlarge: bool) -> Options:
        """The model has no options of its own, so these stay for `_canvas`."""
        fitted = {"image_tokens": budget} if budget < self.vision_max_n_token else {}
        return fitted | ({} if enlarge or size[0] * size[1] >= self.vision_min_pixels else {"enlarge_images": False})

    def _canvas(self, options: Options) -> Canvas:
        min_pixels = self.vision_min_pixels if options.get("enlarge_images", True) else 0
        max_tokens = options.get("image_tokens", self.vision_max_n_token)
        return replace(self.image_processor, max_tokens=max_tokens, min_pixels=min_pixels)

    def prepare(self, media: Media, options: Options) -> Item:
        patches = self._canvas(options).patches(media.loaded)
        rows, columns, _ = patches.shape
        span = Span("image", IMAGE_MARKER, self.count_tokens(media, options))
        tensors = {"pixel_values": patches.flatten(0, 1), "image_grid_hw": torch.tensor([[rows, columns]])}
        return Item(SPAN, [span], tensors)

    def span_ids(self, span: Span, start: int) -> list[int]:
        return [self.vocab_size + BlockToken.PAD] * (lead_pads(start) + span.length)

    def encode_prompt(self, *args: Any, **kwargs: Any) -> TokenSequence:
        """Once each block has its place, write its ids, and tell the model how many pads lead it."""
        sequence = super().encode_prompt(*args, **kwargs)
        for item, extent in zip(sequence.items, sequence.extents, strict=True):
            lead = lead_pads(extent.start)
            layout = block_layout(*self.image_processor.cells(*item.tensors["image_grid_hw"][0].tolist()), lead)
            if len(layout) != len(extent):
                raise InputError("truncating on the left would shift an image's block. Drop earlier messages instead.")
            slots = [entry if entry < len(BlockToken) else BlockToken.IMAGE for entry in layout]
            sequence.ids[extent.start : extent.stop] = [self.vocab_size + slot for slot in slots]
            item.tensors["image_lead_pads"] = torch.tensor([lead])
        return sequence


def _read_call(call: Any, index: int) -> dict[str, Any]:
    """A tool call in one form. Arguments may be JSON text, which a template cannot read."""
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"message {index}: a tool call has no name. Write it as {{'function': {{'name': ...}}}}.")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(json.JSONDecodeError):
            arguments = json.loads(arguments)
    return {"id": call.get("id") or function.get("id"), "function": {"name": function["name"], "arguments": arguments}}
