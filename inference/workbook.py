"""Writing a table of predictions as a workbook that a person checks. openpyxl is imported when one is written."""

import math
import os
import re
from contextlib import suppress
from datetime import date, time, timedelta
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, TypeGuard
from urllib.parse import quote

from ..data.values import SheetCell
from ..utils.distributed import say
from .table import PredictionTable, Row
from .table_formats import cell_text

if TYPE_CHECKING:
    from openpyxl.cell import Cell
    from openpyxl.worksheet.worksheet import Worksheet

# Excel's limits: the rows of a sheet, its links, the UTF-16 units of a cell, and the digits of a number.
MAX_ROWS, _MAX_LINKS, _MAX_TEXT, _MAX_DIGITS = 2**20, 65_530, 32_767, 15
_CUT = " [cut: too long for a cell]"
_MEASURED_ROWS, _WIDEST = 200, 50  # The first rows decide a column's width in characters.
_HEADER_COLOR, _DOUBTFUL_COLOR, _LINK_COLOR = "FFE7E6E6", "FFFFE699", "FF0563C1"
# A workbook spells what XML cannot hold as in _x0001_, and so also the start of a text that only looks like that.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_workbook(table: PredictionTable, path: Path) -> None:
    from openpyxl import Workbook

    book = Workbook(write_only=True)
    writer = _SheetWriter(book.create_sheet("Predictions"), table, path.parent)
    writer.write_header()
    for number, row in enumerate(table):
        writer.write_row(row, with_link=number < _MAX_LINKS - 1)
    book.save(path)
    if writer.cut_cells:
        say(f"{writer.cut_cells:,} cell(s) are too long for a workbook, and are cut. CSV and Parquet keep them whole.")


class _SheetWriter:
    def __init__(self, sheet: "Worksheet", table: PredictionTable, folder: Path) -> None:
        self.sheet, self.table, self.folder = sheet, table, folder.resolve()
        self.cut_cells = 0

    def write_header(self) -> None:
        from openpyxl.styles import Font, PatternFill
        from openpyxl.utils import get_column_letter

        columns, rows = self.table.columns, list(islice(self.table, _MEASURED_ROWS))
        for number, name in enumerate(columns, 1):
            is_confidence = self.table.reply_columns.get(name) is float
            texts = [name, *(cell_text(row.cells.get(name)) for row in rows if not is_confidence)]
            width = min(max(map(len, texts)), _WIDEST) + 4  # The filter's button needs room.
            self.sheet.column_dimensions[get_column_letter(number)].width = width
        self.sheet.freeze_panes = "B2"
        self.sheet.auto_filter.ref = f"A1:{get_column_letter(len(columns))}{len(self.table) + 1}"
        cells = list(map(self._cell, columns))
        for cell in cells:
            cell.font, cell.fill = Font(name="Calibri", sz=11, bold=True), PatternFill("solid", _HEADER_COLOR)
        self.sheet.append(cells)

    def write_row(self, row: Row, with_link: bool) -> None:
        from openpyxl.styles import Font, PatternFill

        cells = {name: self._cell(row.cells.get(name)) for name in self.table.columns}
        for name, kind in self.table.reply_columns.items():
            # In a cell that is formatted as text, a correction such as 007 or 8.20 stays as it is typed.
            cells[name].number_format = {str: "@", float: "0.000"}.get(kind, "General")
            if name in row.doubtful:
                cells[name].fill = PatternFill("solid", _DOUBTFUL_COLOR)
        if with_link and (link := self._link(row)):
            cell = cells[link[0]]
            cell.hyperlink, cell.font = link[1], Font(name="Calibri", sz=11, color=_LINK_COLOR, underline="single")
        self.sheet.append(list(cells.values()))

    def _link(self, row: Row) -> tuple[str, str] | None:
        """The column that names the row's first local file, and the way there from the workbook."""
        for file in filter(os.path.isfile, row.media):
            for name in self.table.input_columns.values():
                if isinstance(text := row.cells.get(name), str) and PureWindowsPath(text).name == Path(file).name:
                    with suppress(ValueError):  # No relative path leads to another drive.
                        return name, quote(os.fsencode(Path(os.path.relpath(file, self.folder)).as_posix()))
        return None

    def _cell(self, value: object) -> "Cell":
        from openpyxl.cell import WriteOnlyCell

        cell = WriteOnlyCell(self.sheet)
        if isinstance(value, SheetCell) and _is_native(value.value):
            cell.value, cell.number_format = value.value, value.number_format
        elif _is_native(value):
            cell.value = value
        elif text := self._text(cell_text(value)):
            cell.value = text
            cell.data_type, cell.number_format = "s", "@"  # openpyxl would take "=1" for a formula.
        return cell

    def _text(self, text: str) -> str:
        text = _ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
        if len(units := text.encode("utf-16-le")) <= 2 * _MAX_TEXT:
            return text
        self.cut_cells += 1
        return units[: 2 * (_MAX_TEXT - len(_CUT))].decode("utf-16-le", "ignore") + _CUT


def _is_native(value: object) -> TypeGuard[float | date | time | timedelta]:
    """Whether a workbook holds `value` as something other than text, without changing it."""
    if isinstance(value, int | float):
        return abs(value) < 10**_MAX_DIGITS if isinstance(value, int) else math.isfinite(value)
    is_time = isinstance(value, date | time | timedelta)
    return is_time and getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
