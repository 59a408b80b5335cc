"""Preprocessing and encoding of one amount of media, with ten times that amount as the peer. Ten is the right ratio."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from tests.helpers import encode, image, pil_image, user
from tests.tiny.qwen2_5_omni import audio_part

from . import models
from .harness import Side, Work


def pictures(count: int) -> list[Any]:
    return [image(448, 448, seed) for seed in range(count)]


def frames(count: int) -> list[Any]:
    return [{"type": "video", "video": [pil_image(448, 448, seed) for seed in range(count)]}]


def seconds(count: int) -> list[Any]:
    return [audio_part(count)]


AMOUNTS = {
    models.onevision: ((frames, 2), (pictures, 2)),
    models.intern: ((frames, 2),),
    models.minicpm: ((frames, 2), (pictures, 2)),
    models.omni: ((frames, 4), (seconds, 28)),
}


def encoding(model: Any, processor: Any, parts: list[Any]) -> Side:
    @torch.no_grad()
    def run() -> None:
        inputs = dict(encode(processor, [user(*parts)]).to(model.device))
        model.base_model.encode_media(model.base_model.take_media(inputs))

    return lambda: run


def growth(setup: models.Setup, options: Any) -> Iterator[Work]:
    build: Callable[[models.Setup], tuple[Any, Any]]
    for build, amounts in AMOUNTS.items():
        model, processor = build(replace(setup, folder=setup.folder / build.__name__, scale=0.04, depth=1))
        for make, count in amounts:
            sides = (encoding(model, processor, make(amount)) for amount in (count, 10 * count))
            yield Work(f"Growth, {build.__name__}: {count} {make.__name__}", *sides, f"{10 * count} {make.__name__}")
