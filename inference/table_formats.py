"""Writing a table of predictions as CSV or Parquet."""

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ..data.delimited import quote_formula
from ..data.values import BadCell, as_text, is_absent
from .table import PredictionTable, Row

if TYPE_CHECKING:
    import pyarrow

_BATCH_ROWS = 256  # The input's cells may hold media, so that not all fit in memory.


def cell_text(value: object) -> str:
    """The text for a cell of the input or of a reply. A list or an object becomes JSON."""
    if isinstance(value, BadCell):
        value = value.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False, default=cell_text)
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    text = "" if is_absent(value) else str(as_text(value))
    return text.encode(errors="backslashreplace").decode()  # JSON can spell half of a surrogate pair.


def write_csv(table: PredictionTable, path: Path) -> None:
    # Without the byte-order mark, Excel reads the file in the system's legacy encoding.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer, columns = csv.writer(file), table.columns
        writer.writerow(quote_formula(cell_text(name)) for name in columns)
        writer.writerows([quote_formula(cell_text(row.cells.get(name))) for name in columns] for row in table)


def write_parquet(table: PredictionTable, path: Path) -> None:
    import pyarrow
    from pyarrow import parquet

    types = {name: pyarrow.null() for name in table.input_columns.values()}
    for rows in _batches(table):
        types = {name: _common_type(known, [row.cells.get(name) for row in rows]) for name, known in types.items()}
    types |= {name: pyarrow.array([kind()]).type for name, kind in table.reply_columns.items()}
    schema = pyarrow.schema(zip(map(cell_text, types), types.values(), strict=True))
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        for rows in _batches(table):
            columns = [[row.cells.get(name) for row in rows] for name in types]
            for position, kind in enumerate(schema.types):
                if kind == pyarrow.string():
                    columns[position] = [None if is_absent(cell) else cell_text(cell) for cell in columns[position]]
            writer.write_table(pyarrow.table(columns, schema=schema))


def _common_type(known: "pyarrow.DataType", values: list[object]) -> "pyarrow.DataType":
    """The type for a column that has had values of the type `known`. If they have none in common, it is text."""
    import pyarrow
    from pyarrow import parquet

    with suppress(pyarrow.ArrowException, OverflowError, UnicodeError):
        schemas = [pyarrow.schema({"cell": kind}) for kind in (known, pyarrow.array(values).type)]
        schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        parquet.write_table(schema.empty_table(), pyarrow.MockOutputStream())  # It has no type for an empty object.
        return schema.types[0]
    return pyarrow.string()


def _batches(table: PredictionTable) -> Iterator[list[Row]]:
    rows = iter(table)
    while batch := list(islice(rows, _BATCH_ROWS)):
        yield batch
