"""Reading a picture as a person would see it."""

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from ...configs.errors import InputError, located
from .sources import describe, open_source, to_array

_CHANNEL_COUNTS = (1, 3, 4)
_LIGHT = 224  # Content whose mean grey level is above this would vanish on white.


def load_image(source: Any) -> Image.Image:
    """Read a picture as an upright 8-bit RGB Pillow image.

    `source` is a path, a `file://` or `http(s)` URL, a data URI, base64 text, bytes, an open file, a Pillow image, or
    an array or tensor with its channels first or last. Transparent parts become white, or black under light content.
    """
    with located(f"image {describe(source)}"):
        try:
            if isinstance(source, np.ndarray | torch.Tensor):
                return _to_rgb(_from_array(to_array(source)))
            if isinstance(source, Image.Image):
                return _to_rgb(source)
            with open_source(source) as file:
                return _to_rgb(Image.open(file))
        except InputError:
            raise
        except Image.UnidentifiedImageError:
            raise InputError("this is not a picture in a known format. Use PNG, JPEG or WebP, for example.") from None
        except Image.DecompressionBombError as error:
            raise InputError(f"it has too many pixels ({error}). Scale it down first.") from error
        except (OSError, SyntaxError, ValueError) as error:
            raise InputError(f"it cannot be decoded ({error}). Check that the file is complete.") from error


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[-1] not in _CHANNEL_COUNTS and array.shape[0] in _CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in _CHANNEL_COUNTS)):
        raise InputError(f"its shape is {array.shape}. Pass (height, width), or 1, 3 or 4 channels first or last.")
    return Image.fromarray(to_8_bit(array))


def to_8_bit(array: np.ndarray) -> np.ndarray:
    """Pixel values as uint8. Floats run to 1 or to 255, and integers to 255 or to 65535."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError("it holds values that are not finite numbers. Replace NaN and infinity first.")
    low, high = array.min(), array.max()
    if array.dtype.kind in "bf":
        white = 1 if high <= 1.001 else 255
    else:
        white = 65535 if (array.dtype.kind, array.itemsize) == ("u", 2) or high > 255 else 255
    if low < -0.001 or high > white * 1.001:
        raise InputError(f"its values run from {low} to {high}. Pass raw pixels in 0-1 or 0-255, not normalised ones.")
    return np.rint(array * (255 / white)).clip(0, 255).astype(np.uint8)


def _to_rgb(image: Image.Image) -> Image.Image:
    if 0 in image.size:
        raise InputError("it has no pixels. Check how it was cropped.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(to_8_bit(np.asarray(image)))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")

    image = image.convert("RGBA")
    opacity = np.asarray(image.getchannel("A"))
    light = opacity.any() and np.average(np.asarray(image.convert("L")), weights=opacity) > _LIGHT
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if light else "white"), image).convert("RGB")
