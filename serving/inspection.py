"""Checking a file that a visitor has given the page, and making the pictures of its pages."""

import asyncio
from base64 import b64encode
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from io import BytesIO
from typing import TypedDict

from PIL import Image

from ..inference.prompts import encode_prompt
from ..processors.core.processor import MultimodalProcessor
from ..processors.media.document import load_document
from ..processors.media.image import load_image
from ..processors.media.kind import find_modality
from ..processors.media.sources import describe
from ..utils.errors import InputError

_PREVIEW_SIZE = (1600, 2400)


class Inspection(TypedDict):
    kind: str  # As `find_modality` names it.
    pages: list[str]  # Data URLs. A video or an audio clip has none.


class Inspector:
    """It prepares a prompt from the file alone, so a file that passes has nothing that a question would refuse."""

    def __init__(self, processor: MultimodalProcessor, modalities: Collection[str]) -> None:
        self._processor = deepcopy(processor)  # A tokenizer is not safe to share between threads.
        self._modalities = modalities
        self._thread = ThreadPoolExecutor(1)

    async def inspect(self, content: bytes) -> Inspection:
        """An error gives only the cause, since it is the page that knows the file's name."""
        try:
            return await asyncio.wrap_future(self._thread.submit(self._inspect, content))
        except InputError as error:
            raise InputError(str(error).rpartition(f"{describe(content)}: ")[2], limit=error.limit) from None

    def _inspect(self, content: bytes) -> Inspection:
        kind = find_modality(content, self._modalities)
        pages = load_document(content) if kind == "document" else [load_image(content)] if kind == "image" else []
        parts = [{"type": "image", "image": page} for page in pages] or [{"type": kind, kind: content}]
        encode_prompt(self._processor, [{"role": "user", "content": parts}], None, {})
        return {"kind": kind, "pages": list(map(_preview, pages))}


def _preview(page: Image.Image) -> str:
    page.thumbnail(_PREVIEW_SIZE)
    page.save(file := BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}"
