"""DeepSeek-V4's rule for the canvas that an image is drawn on, and the patches cut from it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import ImageProcessingMixin

from ...configs.deepseek_v4 import GROUP, block_length
from ...utils.errors import InputError

_GREY = (127, 127, 127)
_SMALLEST_BLOCK = block_length(1, 1)
LEAST_TOKENS = _SMALLEST_BLOCK + GROUP - 1  # With the pads that may lead it.


@dataclass
class Canvas(ImageProcessingMixin):
    """A cell is `ratio` by `ratio` patches and gives one token. A block has at most `max_tokens`, pads included."""

    patch: int
    ratio: int
    max_tokens: int
    min_pixels: int
    max_aspect: float | None

    def cells(self, rows: int, columns: int) -> tuple[int, int]:
        """The grid of cells over a grid of patches."""
        return math.ceil(rows / self.ratio), math.ceil(columns / self.ratio)

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns of patches for an image. The order of the operations decides the roundings."""
        x, y = width if self.max_aspect is None else min(width, height * self.max_aspect), height
        if x * y < self.min_pixels:
            growth = (self.min_pixels / (x * y)) ** 0.5
            x, y = int(x * growth), int(y * growth)
        grid = math.ceil(y / self.patch), math.ceil(x / self.patch)
        room = budget = self.max_tokens - (GROUP - 1)
        while block_length(*self.cells(*grid)) > room:
            if budget < _SMALLEST_BLOCK:
                raise InputError(f"no image fits into {self.max_tokens} tokens. Raise `vision_max_n_token`.")
            grid, budget = self._fit(x, y, budget - 2), budget - 1
        return grid

    def _fit(self, x: float, y: float, tokens: int) -> tuple[int, int]:
        """The largest grid of this aspect whose cells and newlines take `tokens`, with the rows in pairs."""
        aspect = y / x
        columns = math.sqrt(tokens / aspect + 0.25) - 0.5
        rows = columns * aspect
        if columns < 1:
            return self.ratio * (tokens // 4 * 2), self.ratio
        if rows < 2:
            return 2 * self.ratio, self.ratio * (tokens // 2 - 1)
        cell = self.patch * self.ratio
        scale = min(math.floor(columns) * cell / x, math.floor(rows) // 2 * 2 * cell / y)
        return math.floor(y * scale / self.patch), math.floor(x * scale / self.patch)

    def patches(self, image: Image.Image) -> torch.Tensor:
        """(rows, columns, 3 * patch * patch), with the values that bfloat16 can hold, as in training."""
        rows, columns = self.grid(*image.size)
        size = (columns * self.patch, rows * self.patch)
        if self.max_aspect is not None and image.width >= self.max_aspect * image.height:
            image = image.resize(size, Image.Resampling.BICUBIC)
        else:
            if 2 * image.width * size[1] <= image.height:  # So thin that it would round to no column.
                image = image.resize((1, size[1]), Image.Resampling.BICUBIC)
            image = ImageOps.pad(image, size, Image.Resampling.BICUBIC, color=_GREY)
        pixels = ((torch.from_numpy(np.array(image)).float() / 255 - 0.5) / 0.5).bfloat16().float()
        return pixels.view(rows, self.patch, columns, self.patch, 3).permute(0, 2, 4, 1, 3).flatten(2)
