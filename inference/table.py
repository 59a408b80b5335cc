"""Predictions as a table: the columns of the input, and then those of the replies."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ..data.dataset import Examples
from ..data.fields import completed_values
from ..data.values import keyword
from ..processors.core.task import Task
from ..utils.errors import InputError
from .prediction_file import Line, PredictionFile
from .review import needs_review


@dataclass
class Row:
    cells: dict[str, object]  # By column. An empty cell is None or missing.
    doubtful: set[str] = field(default_factory=set)  # The columns whose cells need review.
    media: list[str] = field(default_factory=list)  # The files that the model got.


class PredictionTable:
    """A row for each line of `file`, made on demand.

    Attributes:
        input_columns: The name in this table of each column of the input. It differs only where a reply's has it too.
        reply_columns: The type of the values in each column that follows those.
    """

    def __init__(self, file: PredictionFile, task: Task, threshold: float | None) -> None:
        self._file, self._threshold = file, threshold
        self._fields: list[str] = list((task.schema or {}).get("properties", ()))
        # A schema of the user's may allow more than its properties, so its reply is also given whole.
        self.reply_columns: dict[str, type] = {} if task.fields else {"prediction": str}
        self.reply_columns |= {f"predicted_{name}": str for name in self._fields}
        self.reply_columns |= {"confidence": float} | {f"confidence_{name}": float for name in self._fields}
        self.reply_columns |= {"error": str} | ({} if threshold is None else {"needs_review": bool})
        self.input_columns = self._name_input_columns()

    @property
    def columns(self) -> list[str]:
        return [*self.input_columns.values(), *self.reply_columns]

    def __len__(self) -> int:
        return len(self._file.examples)

    def __iter__(self) -> Iterator[Row]:
        for line in self._file:
            record = _record(self._file.examples, line["index"])
            cells = {self.input_columns[name]: value for name, value in record.items()}
            yield Row(cells | self._reply_cells(line), self._doubtful(line), line.get("media", []))

    def _name_input_columns(self) -> dict[str, str]:
        examples = self._file.examples
        names = {name: name for index in range(len(examples)) for name in _record(examples, index)}
        reserved = {*map(keyword, self.reply_columns), "needs_review"}  # An earlier run's would look like this one's.
        taken = reserved | {*map(keyword, names)}
        for name in (name for name in names if keyword(name) in reserved):
            while keyword(names[name]) in taken:
                names[name] = f"input_{names[name]}"
            taken.add(keyword(names[name]))
        return names

    def _reply_cells(self, line: Line) -> dict[str, object]:
        cells: dict[str, object] = {name: line.get(name) for name in ("prediction", "confidence", "error")}
        values, confidence = completed_values(line.get("prediction", ""), self._fields), line.get("field_confidence")
        for name, value in values.items():
            cells |= {f"predicted_{name}": value, f"confidence_{name}": (confidence or {}).get(name)}
        # Without an error, a part of a text would pass for the whole, and empty cells for absent fields.
        is_cut_off = line.get("finish_reason") == "length"
        if "error" not in line and (len(values) < len(self._fields) if self._fields else is_cut_off):
            cause = "was cut off by --max-new-tokens" if is_cut_off else "is no JSON object"
            cells["error"] = f"The reply {cause}: {line['prediction']}"
        if self._threshold is not None:
            cells["needs_review"] = needs_review(line, self._threshold)
        return {name: cells.get(name) for name in self.reply_columns}

    def _doubtful(self, line: Line) -> set[str]:
        if self._threshold is None:
            return set()
        columns = {f"predicted_{name}" for name in self._fields if needs_review(line, self._threshold, name)}
        return columns | ({"prediction", "needs_review"} if needs_review(line, self._threshold) else set())


def _record(examples: Examples, index: int) -> dict[str, object]:
    """A record that cannot be read has no cells. Its row's error says where it is."""
    with suppress(InputError):
        if isinstance(record := examples.record(index), Mapping):
            return {str(name): value for name, value in record.items()}
    return {}
