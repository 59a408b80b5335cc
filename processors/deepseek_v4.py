"""DeepSeek-V4's processor. The checkpoint has no processor files, so all settings come from its config."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from typing import Any

import torch
from PIL import Image

from ..configs.deepseek_v4 import IMAGE_MARKER, DeepseekV4VisionConfig, Slot, block_layout, block_length, lead_pads
from ..configs.errors import InputError
from .base import MultimodalProcessor
from .deepseek_v4_canvas import Canvas
from .deepseek_v4_template import CHAT_TEMPLATE
from .marks import SPAN
from .messages import Media, Message
from .rows import Item, Row, Span
from .text import TextEncoder

_CONFIG_KEYS = (
    "vocab_size",
    "vision_patch_size",
    "vision_downsample_ratio",
    "vision_max_n_token",
    "vision_min_pixels",
    "vision_max_wh_ratio",
)
_ROLE_OR_TASK = re.compile("<\uff5c.+\uff5c>")  # The tokenizer does not flag these as special.


class DeepseekV4VisionProcessor(MultimodalProcessor):
    """Gives each picture a block of ids beyond the vocabulary, aligned to its place in the row."""

    _config_class = DeepseekV4VisionConfig
    _media_options = {"image": ()}

    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int | None = None,
        vision_patch_size: int = 14,
        vision_downsample_ratio: int = 3,
        vision_max_n_token: int = 384,
        vision_min_pixels: int = 147456,
        vision_max_wh_ratio: float | None = 8,
        chat_template: str | None = None,
    ) -> None:
        if vocab_size is None:
            raise InputError("a picture's ids begin at the model's `vocab_size`. Pass it, or add the `config.json`.")
        self.vocab_size = vocab_size
        self.vision_patch_size, self.vision_downsample_ratio = vision_patch_size, vision_downsample_ratio
        self.vision_max_n_token, self.vision_min_pixels = vision_max_n_token, vision_min_pixels
        self.vision_max_wh_ratio = vision_max_wh_ratio
        tokenizer.chat_template = tokenizer.chat_template or chat_template or CHAT_TEMPLATE
        super().__init__(tokenizer, chat_template=chat_template or tokenizer.chat_template)

    @classmethod
    def _settings(cls, config: Any, checkpoint: str | PathLike[str], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {key: getattr(config, key) for key in _CONFIG_KEYS if hasattr(config, key)}

    @property
    def _markers(self) -> dict[str, str]:
        return {"image": IMAGE_MARKER}

    @property
    def image_processor(self) -> Canvas:
        """Under this name because a pipeline cannot batch pictures without one."""
        return Canvas(*(getattr(self, key) for key in _CONFIG_KEYS[1:]))

    def _text(self) -> TextEncoder:
        return TextEncoder(
            self.tokenizer, [IMAGE_MARKER, *filter(_ROLE_OR_TASK.fullmatch, self.tokenizer.added_tokens_encoder)]
        )

    def _parse(self, conversation: Any) -> list[Message]:
        """The template sorts tool results too. Sorting them here first keeps their pictures with them."""
        messages = super()._parse(conversation)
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

    def _expand(self, parts: list[str | Media], options: dict[str, Any]) -> list[str | Item]:
        return [part if isinstance(part, str) else self._image(part.loaded) for part in parts]

    def _image(self, image: Image.Image) -> Item:
        patches = self.image_processor.patches(image)
        rows, columns, _ = patches.shape
        span = Span("image", IMAGE_MARKER, block_length(*self.image_processor.cells(rows, columns)))
        tensors = {"pixel_values": patches.flatten(0, 1), "image_grid_hw": torch.tensor([[rows, columns]])}
        return Item(SPAN, [span], tensors)

    def _span_ids(self, span: Span, start: int) -> list[int]:
        return [self.vocab_size + Slot.PAD] * (lead_pads(start) + span.length)

    def _encode(self, *args: Any, **kwargs: Any) -> Row:
        """Once each block has its place, write its ids, and tell the model how many pads lead it."""
        row = super()._encode(*args, **kwargs)
        for item, extent in zip(row.items, row.extents, strict=True):
            lead = lead_pads(extent.start)
            layout = block_layout(*self.image_processor.cells(*item.tensors["image_grid_hw"][0].tolist()), lead)
            if len(layout) != len(extent):
                raise InputError("truncating on the left would shift a picture's block. Drop earlier messages instead.")
            slots = [entry if entry < len(Slot) else Slot.IMAGE for entry in layout]
            row.ids[extent.start : extent.stop] = [self.vocab_size + slot for slot in slots]
            item.tensors["image_lead_pads"] = torch.tensor([lead])
        return row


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
