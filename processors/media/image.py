"""Reading an image as a person would see it."""

import itertools
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import TiffImageFile

from ...utils.errors import InputError, located
from ..core.limits import enforce
from .formats import is_text, is_tiff, refuse_other_formats
from .pixels import channels_last, check_size, find_white, from_array, to_rgb
from .sources import SourceFile, describe, open_source

# Pillow would run Ghostscript on the first, and only recognises the others.
_NOT_READ = ("EPS", "MPEG", "BUFR", "GRIB", "HDF5")
_MAX_TIFF_FRAMES = 10_000  # Pillow's time to list them grows with the square of their number.
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def load_image(source: object) -> Image.Image:
    """Read an image upright. Transparent parts become white, or black under light content.

    Args:
        source: A path, a URL, a data URI, base64 text, bytes, an open file, a Pillow image, an array or a tensor.

    Returns:
        An 8-bit RGB Pillow image.

    Example:
        >>> polyvlm.load_image("photo.jpg").size
    """
    with located(f"image {describe(source)}"):
        if isinstance(source, np.ndarray | torch.Tensor):
            array = channels_last(source)
            return to_rgb(from_array(array, find_white(array)))
        if isinstance(source, Image.Image):
            return read_pixels(source)
        with open_source(source) as file:
            image = open_image(file)
            if image is None:
                refuse_other_formats(file)
                raise InputError(
                    "this is not an image in a known format, or not a complete one. Use a format such as PNG or JPEG, "
                    "and give a video or an audio clip the type `video` or `audio`."
                )
            refuse_several_pages(image)
            return read_pixels(image)


def open_image(file: SourceFile) -> Image.Image | None:
    """The image in `file` with only its header read, or None if it is something else.

    `Image.open` would apply Pillow's own limit on pixels, which is global and refuses a 200-megapixel photo.
    """
    head = file.read_at(0, 64)
    is_avif = head[4:8] == b"ftyp" and (b"avif" in head or b"avis" in head)
    is_heif = head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS and not is_avif
    if is_avif or is_heif or head[8:12] == b"WEBP":  # Their decoders read the whole file at once.
        enforce("file_bytes", file.size, "it has", "Scale it down first")

    Image.preinit()  # The common formats come first.
    Image.init()
    declined: tuple[type[Exception], ...] = (SyntaxError, IndexError, TypeError, struct.error)
    if is_text(file):  # A text may begin like an image, as "BMW" does like a BMP file.
        declined += (OSError, ValueError)
    with pillow_errors():
        if is_heif:
            file.seek(0)
            return _heif_class()(file)
        for factory, accepts in (Image.OPEN[name] for name in Image.ID if name not in _NOT_READ):
            with suppress(*declined):
                if accepts is None or accepts(head[:16]):
                    file.seek(0)
                    return factory(file, "")
    if is_tiff(file):
        raise InputError("the TIFF is incomplete, damaged or of a kind that Pillow cannot read. Save it again.")
    return None


def page_frames(image: Image.Image) -> list[int]:
    """The frames of `image` that are pages. Only a TIFF has several; its thumbnails and masks are left out."""
    if not isinstance(image, TiffImageFile) or not getattr(image, "is_animated", False):  # A copy lacks that.
        return [0]
    pages, start = [], image.tell()
    with pillow_errors():
        for frame in itertools.count():
            if frame == _MAX_TIFF_FRAMES:
                raise InputError(f"the TIFF has more than {_MAX_TIFF_FRAMES:,} pages. Split it.")
            image.seek(frame)
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101:
                pages.append(frame)
            if not image.tag_v2.next:
                break
        image.seek(start)
    return pages or [0]


def refuse_several_pages(image: Image.Image) -> None:
    """Refuse a TIFF of several pages, unless the caller has moved to a later one."""
    if (count := len(page_frames(image))) > 1 and image.tell() == 0:
        raise InputError(
            f"it is a TIFF of {count} pages, and an image would show only one. Pass the file as a document: "
            "{'type': 'document', 'path': ...}."
        )


@contextmanager
def pillow_errors() -> Iterator[None]:
    """Pillow's decoders raise exceptions of almost any class for a damaged file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"it has more pixels than Pillow allows in this format ({error}). Scale it down first, or raise "
            "`PIL.Image.MAX_IMAGE_PIXELS`.",
            limit="pixels",
        ) from error
    except Exception as error:
        raise InputError(f"it cannot be decoded ({error}). Check that the file is complete and open.") from error


def _heif_class() -> type[ImageFile.ImageFile]:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise InputError(
            "it is a HEIC image, which needs the extra `heic`. Run `pip install 'polyvlm[heic]'` or "
            "`pip install pillow-heif`, or convert it to JPEG."
        ) from None
    return HeifImageFile


def read_pixels(image: Image.Image) -> Image.Image:
    """An upright RGB copy of the current frame, without metadata."""
    if 0 in image.size:
        raise InputError("it has no pixels. Check how it was cropped.")
    check_size(*image.size)
    with pillow_errors():
        image.load()  # This turns a TIFF upright, and drops its tag.
        result = to_rgb(image)
    result = image.copy() if result is image else result
    result.info = {}
    with suppress(OSError, SyntaxError, TypeError, ValueError, struct.error):  # Viewers ignore damaged metadata too.
        result.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
        ImageOps.exif_transpose(result, in_place=True)
    return result
