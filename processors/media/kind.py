"""Finding the modality of a file from its content."""

from collections.abc import Collection

from ...utils.errors import InputError, located
from .container import MissingStream, open_stream
from .formats import is_pdf, is_tiff
from .image import open_image, pillow_errors
from .sources import describe, open_source


def find_modality(source: object, modalities: Collection[str] = ()) -> str:
    """The type of part for `source`: "document", "image", "video" or "audio".

    An animation is a video if `modalities` has "video", and else an image.
    """
    with located(describe(source)), open_source(source) as file:
        if is_pdf(file) or is_tiff(file):
            return "document"
        if image := open_image(file):
            with pillow_errors():
                moves = image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False)
            return "video" if moves and "video" in modalities else "image"
        try:
            with open_stream(file, "video") as (container, _):
                if container.format.name.endswith("_pipe"):  # A single image, which Pillow has declined.
                    raise InputError("it is a damaged image, or one in a rare format. Save it as a PNG or a JPEG.")
                return "video"
        except MissingStream:
            return "audio"
