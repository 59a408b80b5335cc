"""From a picture to MiniCPM-V's views: an overview, and slices on a grid that suits its shape."""

import math
from typing import NamedTuple

from PIL import Image


class Slicer(NamedTuple):
    """Sizes are (width, height) and grids (columns, rows). The arithmetic is the authors', rounding included."""

    resolution: int
    patch_size: int
    max_slices: int

    def fit(self, width: float, height: float) -> tuple[int, int]:
        """The size of about `resolution` squared pixels, in whole patches, that keeps the shape."""
        ratio = width / height
        new_height = int(self.resolution / math.sqrt(ratio))
        return _snap(int(new_height * ratio), self.patch_size), _snap(new_height, self.patch_size)

    def grid(self, width: int, height: int) -> tuple[int, int] | None:
        ideal = min(math.ceil(width * height / self.resolution**2), self.max_slices)
        if ideal <= 1:
            return None
        counts = [count for count in (ideal - 1, ideal, ideal + 1) if 2 <= count <= self.max_slices]
        grids = [(columns, n // columns) for n in counts for columns in range(1, n + 1) if n % columns == 0]
        return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))

    def views(self, image: Image.Image) -> list[Image.Image]:
        """The overview, then the slices row by row."""
        # Pillow's filter is part of the format: torchvision's bicubic gives other pixels.
        overview = image.resize(self.fit(*image.size), Image.Resampling.BICUBIC)
        grid = self.grid(*image.size)
        if grid is None:
            return [overview]
        columns, rows = grid
        width, height = self.fit(_snap(image.width, columns) / columns, _snap(image.height, rows) / rows)
        canvas = image.resize((columns * width, rows * height), Image.Resampling.BICUBIC)
        corners = [(column * width, row * height) for row in range(rows) for column in range(columns)]
        return [overview, *(canvas.crop((left, top, left + width, top + height)) for left, top in corners)]


def _snap(length: float, unit: int) -> int:
    return max(unit, unit * round(length / unit))
