"""Recognising the files that FFmpeg would mistake for a video: documents, archives and text."""

import re

from ...utils.errors import InputError
from .sources import SourceFile

_CONTROL = r"\x00-\x08\x0e-\x19\x1c-\x1f"  # Characters that no text file has.
_PDF = re.compile(rf"[^{_CONTROL}]*?%PDF-\d\.\d".encode())  # Readers accept some text before the header.
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_OFFICE = (b"PK\3\4", b"\xd0\xcf\x11\xe0")


def is_pdf(file: SourceFile) -> bool:
    return _PDF.match(file.read_at(0, 1024)) is not None


def is_tiff(file: SourceFile) -> bool:
    return file.read_at(0, 4) in _TIFF


def is_text(file: SourceFile) -> bool:
    head = file.read_at(0, 4096)
    text = head.decode("utf-16" if head.startswith((b"\xff\xfe", b"\xfe\xff")) else "latin-1", errors="replace")
    return not re.search(f"[{_CONTROL}]", text) and not text.startswith("YUV4MPEG")  # Its pixels can look like text.


def refuse_other_formats(file: SourceFile) -> None:
    """Refuse a PDF, a TIFF, an office file or text by name. This is for a file that was not read as one of them."""
    if is_pdf(file) or is_tiff(file):
        name = "TIFF" if is_tiff(file) else "PDF"
        raise InputError(f"it is a {name} file. Pass it as a document: {{'type': 'document', 'path': ...}}.")
    if file.read_at(0, 4) in _OFFICE:
        raise InputError("it is an office file or a ZIP archive. Save it as a PDF, or unpack it.")
    if is_text(file):
        raise InputError("it is a text file. Write its text into the message, or save it as a PDF.")
