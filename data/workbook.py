"""The rows of a sheet in an Excel workbook, with every cell as the text that Excel shows for it."""

import warnings
import zipfile
import zlib
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import fromstring, iterparse

from ..processors.core.limits import enforce
from ..utils.errors import InputError
from .grid import HEADER_ROWS, Grid, IsKnown, Row, filled, find_header
from .number_formats import format_number
from .values import BadCell, SheetCell, keyword

if TYPE_CHECKING:
    from openpyxl import Workbook

_DAMAGED = (
    OSError,
    EOFError,
    ArithmeticError,
    LookupError,
    SyntaxError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_workbook(path: Path, is_known: IsKnown, sheet: str | None) -> Grid:
    from openpyxl import load_workbook

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # It warns of what saving would lose.
            size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            enforce("file_bytes", size, f"{path} unpacks to", "Save the sheet as CSV")
            book = load_workbook(file, read_only=True, data_only=True, keep_links=False)
            worksheet = book[_choose_sheet(path, book, is_known, sheet)]
            rows = _rows(worksheet)
            start, header = find_header(rows, is_known)
            for number, column, text in _unreported_cells(rows, worksheet, start):
                if start < number <= len(rows):
                    rows[number - 1] += [""] * (column - len(rows[number - 1]))
                    rows[number - 1][column - 1] = rows[number - 1][column - 1] or text
            header += [""] * (max(map(len, rows), default=0) - len(header))  # Notes may stand beside the table.
    except InputError:
        raise
    except _DAMAGED as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). It may be damaged, have a password, or be in another "
            "format. Save it as .xlsx without a password."
        ) from error
    return Grid(f"{path}, sheet {worksheet.title}", rows, is_known)


def _choose_sheet(path: Path, book: "Workbook", is_known: IsKnown, name: str | None) -> str:
    """The sheet that is named, or else the only visible one that has a known column."""
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if name is not None:
        found = [sheet for sheet in book.worksheets if keyword(sheet.title) == keyword(name)]
    else:
        headers = [(sheet, find_header(_rows(sheet, HEADER_ROWS), is_known)[1]) for sheet in visible]
        found = [sheet for sheet, header in headers if any(map(is_known, header))]
        found = found or [sheet for sheet, header in headers if filled(header)] or visible[:1]
    if len(found) != 1:
        problem = "has several sheets" if name is None else f"has no sheet {name!r}"
        raise InputError(f"{path} {problem}. Pass `--sheet` with one of {[sheet.title for sheet in found or visible]}.")
    return found[0].title


def _rows(sheet: Any, last: int | None = None) -> list[Row]:
    sheet.reset_dimensions()  # Some programs state a wrong size, and openpyxl would stop there.
    rows = []
    for cells in sheet.iter_rows(max_row=last):
        width = max((cell.column for cell in cells if cell.value is not None), default=0)
        rows.append([_cell(cell.value, cell.number_format, cell.data_type) for cell in cells[:width]])
    return rows


def _unreported_cells(rows: list[Row], sheet: Any, start: int) -> Iterator[tuple[int, int, str]]:
    """The row, column and text of what openpyxl reports as empty: formulas without a result, merged rows, pictures."""
    from openpyxl.drawing.spreadsheet_drawing import SpreadsheetDrawing
    from openpyxl.packaging.relationship import get_dependents, get_rels_path
    from openpyxl.utils import coordinate_to_tuple
    from openpyxl.worksheet.cell_range import CellRange

    archive, member = sheet.parent._archive, sheet._worksheet_path  # A streamed sheet has no public way to these.
    with archive.open(member) as xml:
        for _, element in iterparse(xml):
            tag = element.tag.rpartition("}")[2]
            if tag == "c" and len(element) and element[0].tag.endswith("}f"):
                if not element.findtext("{*}v") and element.get("t") != "str":
                    yield *coordinate_to_tuple(element.attrib["r"]), BadCell("a formula without a saved result")
            elif tag == "mergeCell" and start < (merged := CellRange(element.attrib["ref"])).min_row <= len(rows):
                for text in rows[merged.min_row - 1][merged.min_col - 1 : merged.min_col]:
                    numbers = range(merged.min_row + 1, min(merged.max_row, len(rows)) + 1)
                    yield from ((number, merged.min_col, text) for number in numbers if filled(rows[number - 1]))
            elif tag == "row":
                element.clear()
    if (links := get_rels_path(member)) in archive.namelist():
        for link in get_dependents(archive, links).find(SpreadsheetDrawing._rel_type):  # type: ignore[attr-defined]
            for corner in fromstring(archive.read(link.target)).iterfind("*/{*}pic/../{*}from"):
                number, column = (int(corner.findtext(f"{{*}}{name}", "")) + 1 for name in ("row", "col"))
                yield number, column, BadCell("a picture inside the workbook, and not the path of a file")


def _cell(value: object, number_format: str, data_type: str) -> str:
    if value is None or isinstance(value, str):
        text = (value or "").replace("_x000D_", "").replace("_x005F_", "_").replace("\r\n", "\n")
        return BadCell(f"the error {text}", text) if data_type == "e" and text else text
    text = _shown(value, number_format)
    return (BadCell if isinstance(text, BadCell) else SheetCell)(text, value, number_format)


def _shown(value: object, number_format: str) -> str:
    if isinstance(value, int | float):
        return str(value).upper() if isinstance(value, bool) else format_number(value, number_format)
    shows_seconds = "s" in number_format.lower()
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * shows_seconds
    if isinstance(value, time):
        return value.isoformat("seconds" if shows_seconds else "minutes")
    if isinstance(value, datetime) and "h" in number_format.lower().rpartition("]")[2] and value.time() != time():
        return value.isoformat(" ", "seconds" if shows_seconds else "minutes")
    return date.isoformat(value) if isinstance(value, date) else str(value)
