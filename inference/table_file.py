"""The table that `polyvlm predict` writes. A hidden JSONL file beside it holds the predictions, so that it resumes."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..data.dataset import Examples
from ..data.folders import lines_beside
from ..utils.atomic_files import replacing
from ..utils.distributed import on_main, say
from ..utils.errors import InputError
from .prediction_file import PredictionFile, StalePredictions, check_output
from .run import Run
from .table import PredictionTable
from .table_formats import write_csv, write_parquet
from .workbook import MAX_ROWS, write_workbook

WRITERS: dict[str, Callable[[PredictionTable, Path], None]] = {
    ".csv": write_csv,
    ".xlsx": write_workbook,
    ".parquet": write_parquet,
}


@dataclass(frozen=True)
class TableFile:
    path: Path

    @property
    def lines(self) -> Path:
        return lines_beside(self.path)

    @property
    def _checksums(self) -> Path:
        """The file with the hash of the table as it was written, which tells whether a person has changed it."""
        return self.path.with_name(f".{self.path.name}.sha256")

    def check(self, examples: Examples) -> None:
        """Refuse a table that cannot be written or must be kept, before there is work to lose."""
        check_output(self.path, examples)
        if WRITERS[self.path.suffix.lower()] is write_workbook and len(examples) >= MAX_ROWS:
            raise InputError(f"a sheet holds {MAX_ROWS - 1:,} rows, and not {len(examples):,}. Write .csv or .parquet.")
        self._require_unchanged()

    def predict(self, run: Run, examples: Examples, overwrite: bool) -> PredictionFile:
        """Complete the hidden predictions. All processes call this."""
        try:
            return run.write(examples, self.lines, overwrite)
        except StalePredictions:
            if on_main(self._was_removed):
                return run.write(examples, self.lines, True)
            raise InputError(
                f"an earlier run that wrote to {self.path} is for another model, other settings or other data. Choose "
                "another `--out`, or pass `--overwrite` to start again."
            ) from None

    def write(self, table: PredictionTable) -> None:
        with replacing(self.path) as draft:
            WRITERS[self.path.suffix.lower()](table, draft)
            self._require_unchanged()  # It may have been edited while the model ran.
            # Both hashes are stored, since a kill may come before or after the draft replaces the table.
            with replacing(self._checksums) as checksums:
                checksums.write_text("".join(f"{_sha256(file)}\n" for file in (draft, self.path) if file.exists()))
        for name, renamed in table.input_columns.items():
            if name != renamed:
                say(f"The input's column `{name}` is called `{renamed}` in {self.path}.")

    def _was_removed(self) -> bool:
        """Whether the table was finished and is gone, so that its hidden predictions need not be kept."""
        if is_removed := self._checksums.exists() and not self.path.exists():
            self._checksums.unlink()
        return is_removed

    def _require_unchanged(self) -> None:
        if not self.path.exists() or not self.path.stat().st_size:
            return
        if not (self._checksums.is_file() and self.lines.is_file()):
            raise InputError(
                f"{self.path} exists, and polyvlm did not write it here, so it is never replaced. Choose another "
                "`--out`."
            )
        if _sha256(self.path).encode() not in self._checksums.read_bytes().split():
            raise InputError(
                f"{self.path} has changed since polyvlm wrote it, so it is never replaced. Rename it, and the same "
                "command writes a new one from the predictions that it has kept."
            )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
