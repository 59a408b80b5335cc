"""Rows of text cells under a header, as a CSV file or a sheet of a workbook has them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from ..utils.errors import InputError
from .values import keyword

Row = list[str]
IsKnown = Callable[[str], bool]  # Whether a column of that name could get a role.
HEADER_ROWS = 50  # The header stands within so many rows.


class Grid(Sequence[dict[str, str]]):
    """The records of `rows`. Empty rows, and rows that repeat the header, are left out."""

    def __init__(self, name: str, rows: list[Row], is_known: IsKnown) -> None:
        self.name, (start, header) = name, find_header(rows, is_known)
        self._names: list[str] = []
        for number, cell in enumerate(header, 1):
            is_repeat = keyword(cell) in map(keyword, self._names)
            if is_repeat and is_known(cell):
                raise InputError(f"{name}, row {start}: two columns are called `{keyword(cell)}`. Rename one.")
            self._names.append(cell.strip() if cell.strip() and not is_repeat else f"column {number}")
        titles = list(map(keyword, filled(header)))
        self._rows = [
            (number, cells)
            for number, cells in enumerate(rows[start:], start + 1)
            if (texts := filled(cells)) and (len(texts) != len(titles) or list(map(keyword, texts)) != titles)
        ]
        # A column without a name and without values is only a margin.
        used = {position for _, cells in self._rows for position, cell in enumerate(cells) if cell.strip()}
        self._columns = [position for position, cell in enumerate(header) if cell.strip() or position in used]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        _, cells = self._rows[index]
        if filled(cells[len(self._names) :]):
            raise InputError(
                f"it has {len(cells)} cells, but the header has {len(self._names)}. Put double quotes around a cell "
                "that holds the separator."
            )
        return {self._names[column]: _trimmed(cells[column]) if column < len(cells) else "" for column in self._columns}

    def place(self, index: int) -> str:
        return f"{self.name}, row {self._rows[index][0]}"


def find_header(rows: Iterable[Row], is_known: IsKnown) -> tuple[int, Row]:
    """The header's number and cells. It is the first row, unless a wider one has more known names."""
    best: tuple[int, Row] = (0, [])
    for number, cells in enumerate(islice(rows, HEADER_ROWS), 1):
        names, best_names = (len({keyword(cell) for cell in row if is_known(cell)}) for row in (cells, best[1]))
        is_wider = len(filled(cells)) > len(filled(best[1])) or (not best_names and names > 1)
        if filled(cells) and (not best[1] or (names > best_names and is_wider)):
            best = number, cells
    return best


def filled(cells: Row) -> Row:
    return [cell for cell in cells if cell.strip()]


def _trimmed(cell: str) -> str:
    """Spaces around a single line are invisible in a spreadsheet. In several lines they may be indentation."""
    return cell if "\n" in cell or cell == cell.strip(" ") else cell.strip(" ")
