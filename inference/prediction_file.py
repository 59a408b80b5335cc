"""The JSONL file of `polyvlm predict`. It has a line for each example, in order, so a later run can resume it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import cast

from ..data.checks import media_paths
from ..data.dataset import Examples
from ..utils.atomic_files import RESUMES, locked, replacing
from ..utils.checkpoint_files import without_nones
from ..utils.distributed import on_main
from ..utils.errors import InputError, writing
from .checksums import Checksums
from .confidence import Confidence
from .predict import Prediction
from .request import FinishReason

_START = b'{"index": '
# JSON allows these characters in a text, but some readers split lines at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class StalePredictions(InputError):
    """The predictions in a file are not those that this run would make."""


class Line(Confidence, total=False):
    """Besides its `index`, a line has either an `error` or the keys of a prediction. `eval` adds the last two.

    A line that an earlier version wrote has no confidence.
    """

    index: int
    error: str
    prediction: str
    finish_reason: FinishReason | None
    media: list[str]
    checksum: str
    config: str
    needs_review: bool
    references: Sequence[str]
    scores: dict[str, float]


@dataclass
class PredictionFile:
    path: Path
    examples: Examples
    checksums: Checksums

    def __iter__(self) -> Iterator[Line]:
        return read_lines(self.path)

    def find_predictions(self) -> tuple[int, list[int]]:
        """The number of lines up to the last prediction, and the indices of the errors among those."""
        done, errors = 0, []
        for index, line in enumerate(self):
            if "error" in line:
                errors.append(index)
            elif self._is_current(index, line):
                done = index + 1
            else:
                raise StalePredictions(
                    f"{self.path}, line {index + 1}, is for another model, other settings or other data. Choose "
                    "another `--out`, or pass `--overwrite` to start again."
                )
        return done, [index for index in errors if index < done]

    def count_problems(self) -> tuple[list[str], int]:
        """The errors in the file, and the number of replies that the token limit cut off."""
        errors = [line["error"] for line in self if "error" in line]
        return errors, sum(line.get("finish_reason") == "length" for line in self)

    def truncate(self, lines: int) -> None:
        """Keep the first `lines` lines. The file is created if it is missing."""
        with writing(self.path, RESUMES), self.path.open("ab+") as file:
            file.seek(0)
            if (size := sum(map(len, islice(file, lines)))) < self.path.stat().st_size:
                file.truncate(size)

    def append(self, predictions: Iterable[tuple[int, Prediction]]) -> None:
        for index, prediction in predictions:
            encoded = _encoded(self._line(index, prediction))
            with writing(self.path, RESUMES), self.path.open("ab") as file:
                file.write(encoded)

    def correct(self, predictions: Iterable[tuple[int, Prediction]]) -> None:
        """Put `predictions` in the place of the lines with their indices."""
        if new := {index: self._line(index, prediction) for index, prediction in predictions}:
            self.rewrite(new.get(line["index"], line) for line in self)

    def rewrite(self, lines: Iterable[Line]) -> None:
        with replacing(self.path) as draft, draft.open("wb") as file:
            file.writelines(map(_encoded, lines))

    def _line(self, index: int, prediction: Prediction) -> Line:
        if prediction.error is not None:
            return {"index": index, "error": prediction.error}
        example = self.examples[index]
        confidence = without_nones({key: getattr(prediction, key) for key in Confidence.__annotations__})
        return Line(
            index=index,
            prediction=prediction.text or "",
            finish_reason=prediction.finish_reason,
            **cast(Confidence, confidence),
            media=media_paths(example),
            checksum=self.checksums.of(example),
            config=self.checksums.config,
        )

    def _is_current(self, index: int, line: Line) -> bool:
        written = self.path.stat().st_mtime_ns
        with suppress(InputError, IndexError):
            return self.checksums.matches(self.examples[index], line["checksum"], line.get("config"), written)
        return False


def read_lines(path: Path) -> Iterator[Line]:
    """Skip a truncated last line, so that it is retried. A file that another program wrote is refused."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for index, raw in enumerate(file):
            start = _START + b"%d, " % index
            if not raw.endswith(b"\n") and start.startswith(raw[: len(start)]) and (index or b"}" not in raw[-1:]):
                return
            line = None
            with suppress(ValueError):
                line = json.loads(raw)
            if not isinstance(line, dict) or line.get("index") != index or not line.keys() & {"error", "checksum"}:
                raise InputError(
                    f"{path} exists, and polyvlm did not write its line {index + 1}, so it is never replaced. "
                    "Choose another `--out`."
                )
            if raw.endswith(b"\n"):
                yield cast(Line, line)


def check_output(path: Path, examples: Examples) -> None:
    """Refuse to write to anything but a regular file, and to one of the files that `examples` come from."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Choose another `--out`.")
    if path.exists() and any(map(path.samefile, examples.files)):
        raise InputError(f"{path} is an input of this command, so it is never replaced. Choose another `--out`.")


@contextmanager
def claim_predictions(path: Path, examples: Examples, out: Path) -> Iterator[None]:
    """Keep other commands from writing to `out`, whose predictions are at `path`. All processes call this."""
    check_output(path, examples)
    with ExitStack() as claim:
        with writing(path, RESUMES):
            path.parent.mkdir(parents=True, exist_ok=True)
            target = path.resolve()
            on_main(claim.enter_context, locked(target.with_name(f".{target.name}.lock"), out))
        on_main(lambda: sum(1 for _ in read_lines(path)))
        yield


def _encoded(line: Line) -> bytes:
    return (json.dumps(line, ensure_ascii=False).translate(_LINE_BREAKS) + "\n").encode(errors="backslashreplace")
