"""What both the processor and the model must know of TRL's own trainers, which take no plug-in for either."""

import inspect
import json
import traceback
from collections.abc import Mapping, Sequence
from itertools import islice
from types import FrameType
from typing import Any

import torch

# The trainers that sample replies keep only a fixed list of the processor's keys, and deal each out by image.
SAMPLING_TRAINERS = ("trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer")
LAYOUT_KEY = "image_position_ids"  # It is on that list, and no family uses it.


def trl_caller(between: int = 0) -> FrameType | None:
    """The frame of TRL's code that has called the function which asks, with up to so many calls `between`."""
    callers = islice(traceback.walk_stack(inspect.currentframe()), 2, 3 + between)
    return next((frame for frame, _ in callers if frame.f_globals.get("__name__", "").startswith("trl.trainer.")), None)


def as_image_rows(images: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """A row for each image: its pixels, and under `LAYOUT_KEY` their shape and its other inputs as JSON bytes."""
    layouts = [
        json.dumps({name: value.shape if name == "pixel_values" else value.tolist() for name, value in one.items()})
        for one in images
    ]
    pixels = torch.nn.utils.rnn.pad_sequence([one["pixel_values"].flatten() for one in images], batch_first=True)
    width = max(map(len, layouts))
    return {"pixel_values": pixels, LAYOUT_KEY: torch.tensor([list(text.ljust(width).encode()) for text in layouts])}


def from_image_rows(pixels: torch.Tensor, layouts: torch.Tensor) -> dict[str, Any]:
    """The usual inputs for any selection of the rows of `as_image_rows`."""
    images = []
    for row, layout in zip(pixels, map(json.loads, map(bytes, layouts.tolist())), strict=True):
        shape = torch.Size(layout.pop("pixel_values"))
        tensors = {name: torch.tensor(value, device=row.device) for name, value in layout.items()}
        images.append(tensors | {"pixel_values": row[: shape.numel()].view(shape)})
    return {name: torch.cat([one[name] for one in images]) for name in images[0]} if images else {}
