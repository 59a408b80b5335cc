"""Converting pixels of any depth, layout and opacity to 8-bit RGB."""

import numpy as np
import torch
from PIL import Image, ImageChops, ImageStat

from ...utils.errors import InputError
from ..core.limits import enforce
from .sources import to_array

_CHANNEL_COUNTS = (1, 3, 4)
_LIGHT = 224  # Content whose mean grey level is above this would vanish on white.


def check_size(width: int, height: int) -> None:
    enforce("pixels", width * height, f"at {width} x {height} it has", "Scale it down first")


def channels_last(source: np.ndarray | torch.Tensor, leading_axes: int = 0) -> np.ndarray:
    """An image, or with one leading axis a video, as a view of the shape (..., height, width, channels)."""
    shape = tuple(source.shape[leading_axes:])
    if len(shape) == 2:
        source, shape, first = source[..., None], (*shape, 1), False
    elif len(shape) == 3 and shape[0] in _CHANNEL_COUNTS and shape[2] in _CHANNEL_COUNTS:
        # A strip fits either way. Tensors usually have their channels first and arrays last, and most have three.
        is_tensor = isinstance(source, torch.Tensor)
        first = (shape[0] == 3 or shape[2] != 3) if is_tensor else (shape[0], shape[2]) == (3, 1)
    elif len(shape) == 3 and (shape[0] in _CHANNEL_COUNTS or shape[2] in _CHANNEL_COUNTS):
        first = shape[0] in _CHANNEL_COUNTS
    else:
        raise InputError(f"its shape is {shape}. Pass (height, width), or 1, 3 or 4 channels first or last.")
    height, width = shape[1:] if first else shape[:2]
    if height * width == 0:
        raise InputError(f"its shape is {shape}, so it has no pixels. Check how it was cropped.")
    check_size(width, height)
    array = to_array(source)
    return np.moveaxis(array, leading_axes, -1) if first else array


def find_white(array: np.ndarray) -> int:
    """The value that stands for white. Floats run to 1 or to 255, and integers to 255 or to 65535."""
    if array.dtype == np.uint8:
        return 255
    low, high = _extremes(array)
    if array.dtype.kind in "bf":
        # Resizing overshoots 1 a little, which must not turn the image black.
        white = 1 if high < 2 else 255
    else:
        white = 65535 if (array.dtype.kind, array.itemsize) == ("u", 2) or high > 255 else 255
    if low < -0.001 or (white > 1 and high > white * 1.001):
        raise InputError(f"its values run from {low} to {high}. Pass raw pixels in 0-1 or 0-255, not normalised ones.")
    return white


def from_array(array: np.ndarray, white: float) -> Image.Image:
    """The Pillow image for (height, width, channels)."""
    if array.dtype != np.uint8:
        array = np.rint(array * (255 / white)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array)


def to_rgb(image: Image.Image) -> Image.Image:
    """`image` itself if it is RGB. Transparent parts become white, or black under light content."""
    if image.mode.startswith(("I", "F")):
        image = _from_deep(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")

    image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    opacity = image.getchannel("A")
    [brightness] = ImageStat.Stat(ImageChops.multiply(image.convert("L"), opacity)).sum
    light = 255 * brightness > _LIGHT * ImageStat.Stat(opacity).sum[0]
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if light else "white"), image).convert("RGB")


def _extremes(array: np.ndarray) -> tuple[float, float]:
    if array.dtype.kind not in "biuf" or not np.isfinite(extremes := (array.min(), array.max())).all():
        raise InputError("it holds values that are not finite numbers. Replace NaN and infinity first.")
    return extremes


def _from_deep(image: Image.Image) -> Image.Image:
    """A grey image of 16 or 32 bits. One that fits no usual range, such as a depth map, is stretched."""
    array = np.asarray(image)[..., None]
    low, high = map(float, _extremes(array))
    try:
        # Pillow gives a 16-bit PGM as 32-bit integers.
        grey = from_array(array, 65535 if image.format == "PPM" and image.mode == "I" else find_white(array))
    except InputError:
        grey = from_array(array - low, high - low or 1)
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(array[..., 0] != clear))
    return grey
