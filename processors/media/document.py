"""Reading a PDF or a TIFF as one image for each page."""

import math
import re
import sys
import threading
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from PIL import Image

from ...utils.errors import InputError, located
from ..core.limits import enforce
from .formats import is_pdf, refuse_other_formats
from .image import open_image, page_frames, pillow_errors, read_pixels
from .pixels import check_size
from .sources import SourceFile, describe, open_source

if TYPE_CHECKING:
    from pypdfium2 import PdfDocument, PdfPage

Pages = str | int | Sequence[int] | None

_DPI = 150
_MAX_PAGE_PIXELS = 2048**2  # For posters, and for scans whose pages state their size in pixels.
_PAGE_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:([-\u2013])\s*(\d{1,9})?\s*)?")
_PDFIUM = threading.Lock()  # PDFium is not thread-safe, even across documents.


def load_document(source: object, pages: Pages = None) -> list[Image.Image]:
    """Read the pages of a PDF or a TIFF. A PDF is rendered at 150 dpi, and any other image is a single page.

    Args:
        source: A path, a URL, a data URI, base64 text, bytes or an open file.
        pages: The pages to read, counted from 1: a text such as "1-3,5" or "2-", a number, or a list of numbers.

    Returns:
        An 8-bit RGB Pillow image for each page.

    Example:
        >>> first, second = polyvlm.load_document("invoice.pdf", pages="1-2")
    """
    with located(f"document {describe(source)}"):
        ranges, images, size = parse_pages(pages), [], 0
        with open_source(source) as file, closing((_pdf_pages if is_pdf(file) else _image_pages)(file, ranges)) as read:
            for image in read:
                size += 3 * image.width * image.height
                enforce("decoded_bytes", size, "its pages take at least", "Choose fewer with `pages`")
                images.append(image)
        return images


def parse_pages(pages: Pages) -> list[range]:
    """The page numbers that `pages` names. None names all."""
    text = ",".join(map(str, pages)) if isinstance(pages, list | tuple | range) else "1-" if pages is None else pages
    ranges = []
    for match in map(_PAGE_RANGE.fullmatch, str(text).split(",")):
        first, last = (int(match[1]), int(match[3] or (sys.maxsize - 1 if match[2] else match[1]))) if match else (0, 0)
        if not 1 <= first <= last:
            raise InputError(f"`pages` is {pages!r}. Count pages from 1, and write them like '1-3,5' or '2-'.")
        ranges.append(range(first, last + 1))
    return ranges


def _choose(ranges: list[range], count: int) -> list[int]:
    """The numbers of the pages to read, out of `count`. A range may end after the last page, but not start there."""
    if missing := [pages.start for pages in ranges if pages.start > count]:
        raise InputError(f"it has {count} page(s), so there is no page {missing[0]}. Choose others with `pages`.")
    chosen: dict[int, None] = {}
    for pages in ranges:
        chosen |= dict.fromkeys(pages[: count + 1 - pages.start])
        enforce("document_pages", len(chosen), "reading it would give", "Choose fewer with `pages`, as in '1-10'")
    return list(chosen)


def _pdf_pages(file: SourceFile, ranges: list[range]) -> Generator[Image.Image, None, None]:
    import pypdfium2

    # PDFium repairs a truncated file, and then shows blank pages or an earlier revision.
    _, marker, rest = file.read_at(max(0, file.size - 2**20), 2**20).rpartition(b"%%EOF")
    if not marker or b" obj" in rest:
        raise InputError("the PDF is truncated or damaged. Get a complete copy.")
    try:
        with _PDFIUM, closing(pypdfium2.PdfDocument(file)) as pdf:
            _show_forms(pdf)
            for number in _choose(ranges, len(pdf)):
                with located(f"page {number}"), closing(pdf[number - 1]) as page:
                    yield _render(page)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise InputError("the PDF is encrypted. Save a copy without the password.") from error
        raise InputError(f"the PDF is damaged or has no pages ({error}). Get an intact copy.") from error


def _show_forms(pdf: "PdfDocument") -> None:
    """Have filled fields drawn as they print. This must precede the loading of a page."""
    import pypdfium2

    if pdf.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
        raise InputError("the PDF is a dynamic XFA form, whose pages hold only a notice. Print it to a new PDF.")
    pdf.init_forms()
    if pdf.formenv:
        pypdfium2.raw.FPDF_RemoveFormFieldHighlight(pdf.formenv)


def _render(page: "PdfPage") -> Image.Image:
    import pypdfium2

    for embedded in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]):
        check_size(*embedded.get_px_size())
    width, height = page.get_size()  # In points, of which an inch has 72.
    scale = min(_DPI / 72, math.sqrt(_MAX_PAGE_PIXELS / (width * height)))
    check_size(math.ceil(width * scale), math.ceil(height * scale))
    with closing(page.render(scale=scale)) as bitmap:
        return bitmap.to_pil().convert("RGB")


def _image_pages(file: SourceFile, ranges: list[range]) -> Generator[Image.Image, None, None]:
    if (image := open_image(file)) is None:
        refuse_other_formats(file)
        raise InputError("it is not a PDF, a TIFF or another image, or it is damaged. Save it as a PDF.")
    frames = page_frames(image)
    for number in _choose(ranges, len(frames)):
        with located(f"page {number}"):
            with pillow_errors():
                image.seek(frames[number - 1])
            yield _with_square_pixels(read_pixels(image), image)


def _with_square_pixels(page: Image.Image, stored: Image.Image) -> Image.Image:
    """A fax has 204 dpi across and 98 down, so its text would look flattened."""
    across, down = map(float, stored.info.get("dpi", (1, 1)))
    if stored.format != "TIFF" or not 0 < 1.5 * down < across < 5 * down:
        return page
    return page.resize((page.width, round(page.height * across / down)), Image.Resampling.BICUBIC)
