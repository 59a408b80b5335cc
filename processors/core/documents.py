"""Replacing each document in a conversation with the images of its pages."""

from collections.abc import Sequence

from PIL import Image

from ...utils.errors import InputError, located
from ..media.document import load_document
from ..media.image import refuse_several_pages
from ..media.sources import describe
from .limits import enforce
from .messages import Media, Message, media_of


def expand_documents(messages: Sequence[Message]) -> list[Message]:
    """Parsed `messages` with an image for each page. A document keeps its pages, so that it is read once."""
    size = 0
    for media in media_of(messages):
        if media.modality == "document":
            media.loaded = media.loaded or _read_pages(media)
            size += sum(3 * page.loaded.width * page.loaded.height for page in media.loaded)
            enforce("decoded_bytes", size, "the prompt's pages take at least", "Choose fewer with `pages`")
        elif isinstance(media.source, Image.Image):
            with located(f"image {describe(media.source)}"):
                refuse_several_pages(media.source)
    return [
        message | {"content": [page for part in message["content"] for page in _pages_of(part)]} for message in messages
    ]


def _read_pages(document: Media) -> list[Media]:
    if document.source is None:
        raise InputError("a document part has no source. Give it a `path`, a `url` or the `document` itself.")
    options = dict(document.options)
    return [Media("image", page, options, page) for page in load_document(document.source, options.pop("pages", None))]


def _pages_of(part: str | Media) -> list[str | Media]:
    return part.loaded if isinstance(part, Media) and part.modality == "document" else [part]
