"""Telling from a file's content which medium it holds."""

from typing import Any

from ...configs.errors import located
from .container import MissingStream, open_stream
from .image import open_picture, pillow_faults
from .sources import describe, open_source


def find_kind(source: Any) -> str:
    """One of "image", "animation", "video" and "audio". An animation can be read as a picture and as a video."""
    with located(describe(source)), open_source(source) as file:
        if picture := open_picture(file):
            with pillow_faults():
                moves = picture.format in ("GIF", "PNG", "WEBP") and getattr(picture, "is_animated", False)
            return "animation" if moves else "image"
        try:
            with open_stream(file, "video"):
                return "video"
        except MissingStream:
            return "audio"
