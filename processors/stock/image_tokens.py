"""The options of a stock image processor that keep an image within `image_tokens`.

Each rule knows one kind of option. Its result holds for images of any size, so that a batch can be processed in one
call, and an export's files can hold it.
"""

import math
from functools import cached_property
from typing import Any

from PIL import Image

from ..core.messages import Options
from ..core.options import most_tiles
from .calls import Source
from .check import Check
from .items import item_alone
from .options import option_names

_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # The only values that `max_soft_tokens` may have.


class Rule:
    """For an image processor with no known option. It takes a budget only if it keeps to it anyway."""

    untiled_tokens = 0  # The most placeholders of an image, if the model has no tiles.

    def __init__(self, check: Check) -> None:
        self.check, self.images = check, check.stock.image_processor

    @cached_property
    def least(self) -> int:
        return self._measure((64, 64), {})

    def options(self, size: tuple[int, int], budget: float, enlarge: bool) -> Options:
        return {}

    def _measure(self, size: tuple[int, int], options: Options) -> int:
        return item_alone(self.check, Source("image", Image.new("RGB", size), options)).length


class AreaRule(Rule):
    """`size` holds the least and the largest number of pixels."""

    def __init__(self, check: Check) -> None:
        super().__init__(check)
        side = self.images.patch_size * self.images.merge_size
        # Some count an image as two frames, which a trial shows.
        trial = {"size": {"shortest_edge": side**2, "longest_edge": 128 * side**2}}
        self.pixels = side**2 * max(1, round(128 / self._measure((16 * side, 16 * side), trial)))
        self.least = math.ceil(self.images.size["shortest_edge"] / self.pixels)
        self.untiled_tokens = self.images.size["longest_edge"] // self.pixels

    def options(self, size: tuple[int, int], budget: float, enlarge: bool) -> Options:
        if (most := budget * self.pixels) >= self.images.size["longest_edge"]:
            return {}
        # Enlarging rounds both sides up, so the lower limit must leave room for that.
        return {"size": {"shortest_edge": min(self.images.size["shortest_edge"], most // 4), "longest_edge": most}}


class EdgeRule(Rule):
    """`size` holds the largest side."""

    least = 1

    def __init__(self, check: Check) -> None:
        super().__init__(check)
        stock: Any = check.stock
        self.side = stock.patch_size * stock.spatial_merge_size
        self.untiled_tokens = math.ceil(self.images.size["longest_edge"] / self.side) ** 2

    def options(self, size: tuple[int, int], budget: float, enlarge: bool) -> Options:
        return {} if budget >= self.untiled_tokens else {"size": {"longest_edge": math.isqrt(int(budget)) * self.side}}


class SoftTokenRule(Rule):
    """An image is scaled up or down to `max_soft_tokens`."""

    least = _SOFT_TOKENS[0]

    def options(self, size: tuple[int, int], budget: float, enlarge: bool) -> Options:
        own = math.inf if enlarge else math.prod(size) / (self.images.patch_size * self.images.pooling_kernel_size) ** 2
        allowed = [tokens for tokens in _SOFT_TOKENS if tokens <= min(budget, self.images.max_soft_tokens)]
        tokens = next((tokens for tokens in allowed if tokens >= own), allowed[-1])
        return {} if tokens == self.images.max_soft_tokens else {"max_soft_tokens": tokens}


class PatchRule(Rule):
    """Up to `max_patches` square tiles, and an overview if there are several."""

    @cached_property
    def least(self) -> int:
        return self._measure((64, 64), {"min_patches": 1, "max_patches": 1})

    def options(self, size: tuple[int, int], budget: float, enlarge: bool) -> Options:
        tiles = most_tiles(size, self.images.size["height"], self.least, budget, enlarge)
        if tiles >= self.images.max_patches:
            return {}
        return {"min_patches": min(self.images.min_patches, tiles), "max_patches": tiles}


class SliceRule(Rule):
    """Up to `max_slice_nums` slices and an overview, whose placeholders vary a little with their shape."""

    @cached_property
    def least(self) -> int:
        return max(self._measure((width, 64), {"max_slice_nums": 1}) for width in range(64, 257, 8))

    def options(self, size: tuple[int, int], budget: float, enlarge: bool) -> Options:
        slices = most_tiles(size, self.images.scale_resolution, self.least, budget, enlarge)
        return {} if slices >= self.images.max_slice_nums else {"max_slice_nums": slices}


class TileOrAreaRule(Rule):
    """A small image takes up to `max_image_tokens`. A large one takes up to `max_tiles` tiles besides."""

    @cached_property
    def least(self) -> int:
        return self.images.min_image_tokens

    def options(self, size: tuple[int, int], budget: float, enlarge: bool) -> Options:
        images = self.images
        per_tile = math.ceil(images.tile_size // images.encoder_patch_size / images.downsample_factor) ** 2
        if (tiles := (budget - images.max_image_tokens) / per_tile) >= max(2, images.min_tiles):
            return {} if tiles >= images.max_tiles else {"max_tiles": int(tiles)}
        most = min(budget, images.max_image_tokens)
        least = min(images.min_image_tokens, max(1, most // 4))
        return {"do_image_splitting": False, "min_image_tokens": least, "max_image_tokens": most}


def find_rule(check: Check) -> Rule:
    images, names = check.stock.image_processor, set(option_names(check.stock, "image"))
    if "max_soft_tokens" in names:
        return SoftTokenRule(check)
    if {"crop_to_patches", "min_patches", "max_patches"} <= names:
        return PatchRule(check)
    if {"max_slice_nums", "scale_resolution"} <= names:
        return SliceRule(check)
    if {"max_tiles", "min_image_tokens", "max_image_tokens"} <= names:
        return TileOrAreaRule(check)
    if "size" in names and images.size.get("longest_edge"):
        if images.size.get("shortest_edge") and hasattr(images, "merge_size"):
            return AreaRule(check)
        if hasattr(check.stock, "spatial_merge_size"):
            return EdgeRule(check)
    return Rule(check)
