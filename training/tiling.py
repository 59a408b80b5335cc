"""Not paying for enlarged pixels: the tiling that a table's images need, decided once for the whole run."""

import math
from collections.abc import Iterator
from contextlib import suppress

from PIL import Image

from ..data.dataset import Examples
from ..data.layouts import options_of
from ..processors.core.messages import Media, Options, media_of
from ..processors.core.options import BUDGET_OPTIONS, flatten_options, tiling_names
from ..processors.core.processor import MultimodalProcessor
from ..utils.errors import InputError


def fitted_tiling(examples: Examples, processor: MultimodalProcessor) -> tuple[Options, str] | None:
    """The model's own options that hold all pixels of the largest image, and the line that tells the user.

    They are the same for every image, because transformers, vLLM and llama.cpp take only such options. The result is
    None if they save nothing, or if the task or an example says how images are tiled.
    """
    options = processor.image_options()
    if _sets_tiling(options):
        return None
    largest, found = (0, 0), None
    for image, given in _images(examples, processor):
        if _sets_tiling(given):
            return None
        width, height = image.loaded.size
        if (size := (max(largest[0], width), max(largest[1], height))) != largest:
            largest, image.loaded = size, Image.new("1", size)
            fitted = processor.fit_image(size, options, math.inf, enlarge=False)
            before, after = (processor.count_tokens(image, options | extra) for extra in ({}, fitted))
            if after >= before:
                return None
            found = fitted, before, after
    if found is None:
        return None
    fitted, before, after = found
    is_for_videos_too = "video" in processor.markers and fitted.keys() & processor.part_options("video")
    return {"images_kwargs": fitted} if is_for_videos_too else fitted, (
        f"The images have at most {largest[0]:,} x {largest[1]:,} pixels, and the run takes no more tiles than hold "
        f"those: {after:,} tokens for that size, instead of {before:,} by enlarging it. "
        "`--processor-kwargs '{\"enlarge_images\": true}'` keeps the checkpoint's tiling."
    )


def _images(examples: Examples, processor: MultimodalProcessor) -> Iterator[tuple[Media, Options]]:
    """Each image that can be read, with the options that its example gives it."""
    for index in range(len(examples)):
        with suppress(InputError):  # The check of the data reports it.
            example = examples[index]
            for media in media_of(processor.parse(example["messages"])):
                if media.modality == "image":
                    given = flatten_options(options_of(example)) | media.options
                    media.loaded = media.loaded or processor.load_media(media, given)
                    yield media, given


def _sets_tiling(options: Options) -> bool:
    return bool(tiling_names(options) or options.keys() & {*BUDGET_OPTIONS, "max_image_size"})
