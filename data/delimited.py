"""The rows of a CSV or TSV file, with every cell as the text that it is."""

import csv
import re
from itertools import takewhile
from pathlib import Path

from ..utils.errors import InputError
from .grid import Grid, IsKnown, Row, filled, find_header
from .records import open_text, reading

# What no program that quotes cells writes: a quote in a cell without quotes, or quotes that the cell does not need.
_PLAIN_QUOTE = re.compile(r'[^"].*".*|"[^",]+"')
# What a spreadsheet would compute, which a negative number and a dash by itself are not.
_FORMULA = re.compile(r"(?!-([$€£¥]?[0-9.,]+([eE][+-]?[0-9]+)? ?[%$€£¥]?)?\Z)(\s*[=+@-]|[\t\r])")
_PREDICTION_COLUMNS = {"confidence", "error"}  # Every table that `polyvlm predict` writes has these.


def read_delimited(path: Path, is_known: IsKnown, encoding: str | None) -> Grid:
    with reading(path), path.open("rb") as stored:
        lines = [line.removeprefix("\ufeff") for line in open_text(stored, encoding)]
    csv.field_size_limit(2**31 - 1)  # A cell may hold an image in base64.
    separator, start, header = _find_separator(lines, "\t,;|" if ".tsv" in path.name.lower() else ",;\t|", is_known)
    # A TSV file may have no quoting at all. Then each line is a whole row, and its quotes are text.
    may_be_plain = separator == "\t" and any('"' in line for line in lines) and '"' not in lines[start - 1]
    plain = [line.rstrip("\n").split("\t") for line in lines] if may_be_plain else []
    may_be_plain &= all(len(cells) == len(header) for cells in plain[start:] if filled(cells))
    rows: list[Row] = []
    try:
        is_padded = any(cell.startswith(" ") for cell in header)
        rows += csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=True)
    except csv.Error as error:
        if not may_be_plain:
            raise InputError(
                f"{path}, row {len(rows) + 1}: a double quote is out of place ({error}). Put quotes around the whole "
                "cell, and double those inside it. The file may also be cut off."
            ) from error
    if may_be_plain and (len(rows) < len(plain) or any(_PLAIN_QUOTE.fullmatch(cell) for row in plain for cell in row)):
        rows = plain
    if _PREDICTION_COLUMNS.issubset(header):
        rows = [[cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell for cell in row] for row in rows]
    return Grid(str(path), rows, is_known)


def quote_formula(text: str) -> str:
    """`text` with an apostrophe before it, if a spreadsheet would take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _find_separator(lines: list[str], separators: str, is_known: IsKnown) -> tuple[str, int, Row]:
    """The separator that gives the earliest header of several columns, with that header's number and cells."""
    headers = []
    for separator in separators:
        # A cell with an odd number of quotes shows that the lines after it lie inside a cell.
        rows = csv.reader(lines, delimiter=separator)
        outside = takewhile(lambda cells: not any(cell.count('"') % 2 for cell in cells), rows)
        number, cells = find_header(outside, is_known)
        number, cells = (number, cells) if cells else find_header(csv.reader(lines[:1], delimiter=separator), is_known)
        names = sum(map(is_known, cells))
        headers.append(((not names, len(cells) < 2, number, -names, -len(cells)), (separator, number, cells)))
    return min(headers, key=lambda header: header[0])[1]
