"""The rows of a CSV or TSV file, with every cell as the text that it is."""

import csv
import gzip
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..utils.errors import InputError
from .turns import keyword

_SEPARATORS = ",;\t|"
_LAST_HEADER_ROW = 50


class _Header(NamedTuple):
    separator: str
    number: int  # As a spreadsheet counts its rows.
    cells: list[str]


class DelimitedRecords(Sequence[Any]):
    """The header is the row with the most names that `is_known`, which also shows what the separator is."""

    def __init__(self, path: Path, is_known: Callable[[str], bool]) -> None:
        self.name, self._rows = str(path), []
        csv.field_size_limit(2**31 - 1)  # A cell may hold an image in base64.
        header = _find_header(path, is_known)
        self._names = [keyword(cell) or f"column {number}" for number, cell in enumerate(header.cells, 1)]
        if twice := next((name for name in self._names if self._names.count(name) > 1), None):
            raise InputError(f"{path}, row {header.number}: two columns are called `{twice}`. Rename one.")
        # Spaces that line up the header's cells also line up the others'.
        padded = any(cell != cell.strip() for cell in header.cells)
        for number, cells in _rows(path, header.separator, padded):
            if number < header.number and _filled(cells) >= max(_filled(header.cells), 2):
                raise InputError(
                    f"{path}: row {header.number} looks like the header, but row {number} is as wide. Remove the rows "
                    "above the header, or name the columns with `--columns`."
                )
            if number > header.number and _filled(cells) and [*map(keyword, cells)] != [*map(keyword, header.cells)]:
                self._rows.append((number, [cell.strip() for cell in cells] if padded else cells))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        _, cells = self._rows[index]
        if len(cells) > len(self._names):
            raise InputError(
                f"it has {len(cells)} cells, but the header has {len(self._names)}. Put double quotes around a cell "
                "that holds the separator."
            )
        return dict.fromkeys(self._names, "") | dict(zip(self._names, cells, strict=False))

    def place(self, index: int) -> str:
        return f"{self.name}, row {self._rows[index][0]}"


def _find_header(path: Path, is_known: Callable[[str], bool]) -> _Header:
    candidates = []
    for separator in sorted(_SEPARATORS, key=lambda one: one != "\t" or ".tsv" not in path.name.lower()):
        # With the wrong separator, quotes are out of place. Reading the whole file reports what is really wrong.
        with suppress(InputError), closing(_rows(path, separator, strict=False)) as rows:  # type: ignore[type-var]
            candidates += [_Header(separator, *row) for row in islice(rows, _LAST_HEADER_ROW)]
    first = min(candidates, key=lambda row: (not _filled(row.cells), row.number, -len(row.cells)), default=None)
    known = [row for row in candidates if any(map(is_known, row.cells))]
    best = max(known, key=lambda row: (len({*map(keyword, filter(is_known, row.cells))}), len(row.cells)), default=None)
    return best or first or _Header(",", 0, [])


def _rows(path: Path, separator: str, padded: bool = False, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Each row's number and its cells, without the blank ones at its end."""
    number = 0
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            reader = csv.reader(file, delimiter=separator, skipinitialspace=padded, strict=strict)
            for number, cells in enumerate(reader, 1):
                while cells and not cells[-1].strip():
                    cells.pop()
                yield number, cells
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number + 1}: a double quote is out of place ({error}). Put quotes around the whole cell, "
            "and double those inside it. The file may also be cut off."
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not text in UTF-8. Save it as "CSV UTF-8".') from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}). Pass a whole file.") from error


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
