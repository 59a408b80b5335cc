"""From an image to MiniCPM-V's views: an overview, and slices on a grid that suits its shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import ImageProcessingMixin

from ...utils.errors import InputError, require_integer

SETTINGS = ("max_slice_nums", "scale_resolution", "patch_size", "slice_mode", "use_image_id", "norm_mean", "norm_std")


class MiniCPMVImageProcessor(ImageProcessingMixin):
    """The settings of `preprocessor_config.json`, and the steps that `MiniCPMVProcessor` takes with them."""

    model_input_names = ["pixel_values", "image_views", "image_num_views"]

    def __init__(
        self,
        image_feature_size: int = 64,
        max_slice_nums: int = 9,
        scale_resolution: int = 448,
        patch_size: int = 14,
        slice_mode: bool = True,
        use_image_id: bool = True,
        norm_mean: Sequence[float] = (0.5, 0.5, 0.5),
        norm_std: Sequence[float] = (0.5, 0.5, 0.5),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.image_feature_size = image_feature_size
        self.max_slice_nums, self.scale_resolution, self.patch_size = max_slice_nums, scale_resolution, patch_size
        self.slice_mode, self.use_image_id = slice_mode, use_image_id
        self.norm_mean, self.norm_std = list(norm_mean), list(norm_std)

    def grid(self, width: int, height: int, max_slices: int) -> tuple[int, int] | None:
        """The columns and rows of an image's slices, if it has any."""
        require_integer("max_slice_nums", max_slices)
        ideal = min(math.ceil(width * height / self.scale_resolution**2), max_slices)
        if ideal <= 1 or not self.slice_mode:
            return None
        counts = [count for count in (ideal - 1, ideal, ideal + 1) if 2 <= count <= max_slices]
        grids = [(columns, n // columns) for n in counts for columns in range(1, n + 1) if n % columns == 0]
        return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))

    def fit(self, width: float, height: float) -> tuple[int, int]:
        """The size of about `scale_resolution` squared pixels, in whole patches, that keeps the shape."""
        ratio = width / height
        new_height = int(self.scale_resolution / math.sqrt(ratio))
        return _snap(int(new_height * ratio), self.patch_size), _snap(new_height, self.patch_size)

    def slice(self, image: Image.Image, max_slices: int) -> tuple[list[Image.Image], tuple[int, int] | None]:
        """The overview and then the slices row by row, with their `grid`. The rounding is the authors'."""
        grid = self.grid(*image.size, max_slices)
        if not self.slice_mode and min(image.size) < self.patch_size:
            raise InputError(f"an image of {image.size} is less than one patch. Enlarge it, or turn `slice_mode` on.")
        # Pillow's filter is part of the format: torchvision's bicubic gives other pixels.
        overview = image.resize(self.fit(*image.size), Image.Resampling.BICUBIC) if self.slice_mode else image
        if grid is None:
            return [overview], None
        columns, rows = grid
        width, height = self.fit(_snap(image.width, columns) / columns, _snap(image.height, rows) / rows)
        canvas = image.resize((columns * width, rows * height), Image.Resampling.BICUBIC)
        corners = [(column * width, row * height) for row in range(rows) for column in range(columns)]
        return [overview, *(canvas.crop((left, top, left + width, top + height)) for left, top in corners)], grid

    def patches(self, view: Image.Image) -> torch.Tensor:
        """Normalised patches, (rows, columns, 3 * patch_size ** 2)."""
        size = self.patch_size
        pixels = (torch.from_numpy(np.array(view)) / 255 - torch.tensor(self.norm_mean)) / torch.tensor(self.norm_std)
        return pixels.unfold(0, size, size).unfold(1, size, size).flatten(2)


def _snap(length: float, unit: int) -> int:
    return max(unit, unit * round(length / unit))
