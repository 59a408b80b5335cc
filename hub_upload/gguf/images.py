"""How llama.cpp is told to prepare images as the task does, and where it cannot be.

llama.cpp has its own code for each kind of image processor. It takes a few numbers from the projector's file, most of
which the converter reads from the config and the image processor's settings.
"""

import json
import math
from dataclasses import dataclass, field

from ...processors.core.messages import Options
from ...processors.core.options import BUDGET_OPTIONS, tiling_names
from ...processors.core.processor import MultimodalProcessor
from ...processors.stock.processor import StockProcessor
from ..engines import depends_on_image

# Of the options for pixels, llama.cpp takes only the mean and the deviation.
_FIXED_OPTIONS = ("rescale_factor", "do_normalize", "resample")
_IMAGE_START = "<|vision_start|>"
_WITH_PIXEL_LIMITS = ("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


@dataclass
class ImagePlan:
    """What the export writes about images."""

    tile_size: int | None = None  # The side of a tile, for a tower that takes tiles of any size.
    settings: Options = field(default_factory=dict)  # For the image processor's file.
    config: Options = field(default_factory=dict)  # For config.json.
    keys: dict[str, int] = field(default_factory=dict)  # For the projector's file, if the converter omits them.
    flags: list[str] = field(default_factory=list)  # For llama-server.
    differences: list[str] = field(default_factory=list)  # Each says what does not carry over, and what would.


def plan_images(processor: MultimodalProcessor, model_type: str) -> ImagePlan:
    options = processor.image_options()
    images = (processor.configured() if isinstance(processor, StockProcessor) else processor).image_processor
    settings = images.to_dict() | processor.fixed_image_options()
    if {"max_image_size", "do_image_splitting"} <= settings.keys() and not isinstance(processor, StockProcessor):
        plan = _longest_edge(processor, settings)
    elif "max_patches" in settings and "crop_to_patches" in settings:
        plan = _tile_count(settings, options.get("crop_to_patches", True))
    elif model_type in _WITH_PIXEL_LIMITS:
        plan = _pixel_limits(settings)
        if _IMAGE_START not in processor.tokenizer.get_added_vocab():
            plan.differences.append(
                f"llama.cpp opens an image with `{_IMAGE_START}`, which is plain text to this model. So its prompts "
                "differ from the task's, with any training options."
            )
    elif "max_soft_tokens" in settings:
        plan = _soft_tokens(settings["max_soft_tokens"])
    else:
        plan = ImagePlan(differences=_ignored([*tiling_names(options), *options.keys() & set(BUDGET_OPTIONS)]))
    if plan.tile_size is None and depends_on_image(processor) and "enlarge_images" in options:
        plan.differences += _ignored(["enlarge_images"])
    plan.differences = list(dict.fromkeys([*plan.differences, *_ignored(sorted(options.keys() & set(_FIXED_OPTIONS)))]))
    return plan


def _longest_edge(processor: MultimodalProcessor, settings: Options) -> ImagePlan:
    tile = settings["max_image_size"]["longest_edge"]
    edge = max(tile, settings["size"]["longest_edge"]) if settings["do_image_splitting"] else tile
    plan = ImagePlan(tile, {"size": {"longest_edge": edge}})
    carried = {"size": {"longest_edge": max(edge, 2 * tile)}}
    if tile != (settings | processor.task.checkpoint_options)["max_image_size"]["longest_edge"]:
        carried["max_image_size"] = {"longest_edge": tile}
    remedy = f"Training with `--processor-kwargs '{json.dumps(carried)}'` would carry over."
    if depends_on_image(processor):
        plan.differences.append(
            f"llama.cpp and Ollama scale every image to a longest edge of {edge} pixels, and the task chooses that "
            f"edge for each image. So some images get other tiles. {remedy}"
        )
    elif edge == tile:
        plan.differences.append(
            "llama.cpp and Ollama always split an image, as with `do_image_splitting=True`. Where the task has one "
            f"tile of {tile} pixels, they show the model that tile twice. {remedy}"
        )
    return plan


def _tile_count(settings: Options, is_tiled: bool) -> ImagePlan:
    least, most = (settings["min_patches"], settings["max_patches"]) if is_tiled else (1, 1)
    difference = (
        f"llama.cpp and Ollama keep to {most} tile(s) and an overview, but choose their grid by an image's size, and "
        "this model by its shape. So some images get other tiles, with any training options."
    )
    return ImagePlan(config={"min_dynamic_patch": least, "max_dynamic_patch": most}, differences=[difference])


def _pixel_limits(settings: Options) -> ImagePlan:
    most = settings.get("max_pixels") or settings["size"]["longest_edge"]
    least = min(settings.get("min_pixels") or settings["size"]["shortest_edge"], most)
    per_token = (settings["patch_size"] * settings["merge_size"]) ** 2
    return ImagePlan(
        keys={"clip.vision.image_min_pixels": least, "clip.vision.image_max_pixels": most},
        flags=_token_limits(math.ceil(least / per_token), most // per_token),  # Older releases ignore the keys.
    )


def _soft_tokens(tokens: int) -> ImagePlan:
    difference = (
        f"No file tells llama.cpp that an image takes {tokens} tokens, so start it with the flags that the export "
        "prints. Ollama has no such flags, and gives images other sizes with any training options."
    )
    return ImagePlan(flags=_token_limits(tokens, tokens), differences=[difference])


def _token_limits(least: int, most: int) -> list[str]:
    return ["--image-min-tokens", str(least), "--image-max-tokens", str(most)]


def _ignored(names: list[str]) -> list[str]:
    return [
        f"llama.cpp and Ollama have no counterpart of `{name}` for this model, so they prepare images otherwise. "
        "Training without that option would carry over."
        for name in names
    ]
