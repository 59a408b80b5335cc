"""Assigning the media of a call to its prompts, and to the markers in each prompt."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from ...utils.errors import InputError
from ..media.sources import holds_samples
from .marks import any_of
from .messages import Media

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".avif", ".heic")
_BATCH_AXES = {"image": 4, "video": 5}


def distribute(prompts: Sequence[str], inputs: Mapping[str, object], markers: Mapping[str, str]) -> list[list[Media]]:
    """Each prompt's media. Per modality, `inputs` has one item, a flat list, or one list per prompt."""
    media: list[list[Media]] = [[] for _ in prompts]
    for modality, sources in inputs.items():
        wanted = [prompt.count(markers[modality]) if modality in markers else 0 for prompt in prompts]
        for sequence, sequence_sources in zip(media, _per_prompt(modality, sources, wanted), strict=True):
            sequence += [Media(modality, source) for source in sequence_sources]
    return media


def locate(prompt: str, media: Sequence[Media], markers: Mapping[str, str]) -> list[str | Media]:
    """`prompt` cut at its markers, with the item that each stands for in its place."""
    parts: list[str | Media] = list(any_of(markers.values()).split(prompt))
    for modality, marker in markers.items():
        places = [index for index in range(1, len(parts), 2) if parts[index] == marker]
        items = [item for item in media if item.modality == modality]
        if len(places) != len(items):
            raise InputError(
                f"the prompt has {len(places)} {modality} marker(s) `{marker}`, but {len(items)} {modality}(s) "
                "came with it. Pass one for each marker. TRL's own trainers pass images only; `polyvlm.DPOTrainer`, "
                "`polyvlm.GRPOTrainer` and `polyvlm.ChatCollator` pass all media."
            )
        for index, item in zip(places, items, strict=True):
            parts[index] = item
    return parts


def flatten_media(modality: str, sources: object) -> list[object]:
    """The items in `sources`, which is one item, a flat list or one list per prompt."""
    if not (items := [item for entry in _as_list(modality, sources) for item in _as_list(modality, entry)]):
        raise InputError(f"there is no {modality}. Pass at least one.")
    return items


def _per_prompt(modality: str, sources: object, wanted: list[int]) -> list[list[object]]:
    entries = _as_list(modality, sources)
    if not entries:
        return [[] for _ in wanted]
    if not all(_is_item(modality, entry) for entry in entries):
        if len(entries) != len(wanted):
            raise InputError(
                f"there are {len(wanted)} prompt(s) but {len(entries)} list(s) of {modality}s. "
                "Pass one list per prompt, empty where it has none."
            )
        return [_as_list(modality, entry) for entry in entries]
    if len(wanted) == 1:
        return [entries]
    if sum(wanted) == len(entries):
        remaining = iter(entries)
        return [[next(remaining) for _ in range(count)] for count in wanted]
    if len(entries) == len(wanted):  # Each sequence then checks its own markers.
        return [[entry] for entry in entries]
    raise InputError(
        f"the prompts have {sum(wanted)} {modality} marker(s), but {len(entries)} {modality}(s) came with them. "
        "Pass one list per prompt, with one item for each marker."
    )


def _as_list(modality: str, value: Any) -> list[object]:
    if value is None:
        return []
    return [value] if _is_item(modality, value) else list(value)


def _is_item(modality: str, value: object) -> bool:
    if isinstance(value, list | tuple):
        if modality == "audio":
            return holds_samples(value)
        return modality == "video" and len(value) > 0 and all(map(_is_frame, value))
    return value is not None and getattr(value, "ndim", 0) != _BATCH_AXES.get(modality)


def _is_frame(value: object) -> bool:
    if isinstance(value, str | os.PathLike):
        return str(value).lower().endswith(_IMAGE_SUFFIXES)
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) in (2, 3)
