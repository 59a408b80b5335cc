"""The JSONL file of `polyvlm predict`: a line for each example, in order, from which a later run goes on."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.checks import media_checksum, media_paths
from ..data.dataset import Examples
from ..data.layouts import Example, question_of
from ..utils.atomic_files import RESUMES, replacing
from ..utils.errors import InputError, writing
from .predict import Prediction

Line = dict[str, Any]
_START = b'{"index": '
_LINE_BREAKS = {
    code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)
}  # JSON allows these, and readers split there.


@dataclass
class PredictionFile:
    path: Path
    examples: Examples
    settings: object  # Everything besides the example that decides a reply.

    def __iter__(self) -> Iterator[Line]:
        with self.path.open("rb") as file:
            yield from map(json.loads, file)

    def resume(self, overwrite: bool) -> tuple[int, list[int]]:
        """Cut the file after its last prediction. Returns how many lines it then has, and which of them are errors."""
        lines, size, errors = 0, 0, []
        if self.path.exists() and not overwrite:
            with self.path.open("rb") as file:
                for index, raw in enumerate(file):
                    if self._is_prediction(index, raw):
                        lines, size = index + 1, file.tell()
                    else:
                        errors.append(index)
        with writing(self.path, RESUMES), self.path.open("ab") as file:
            file.truncate(size)
        return lines, [index for index in errors if index < lines]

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
        line = {"index": index, "prediction": prediction.text, "finish_reason": prediction.finish_reason}
        return line | {"media": media_paths(example), "checksum": self._checksum(example)}

    def _is_prediction(self, index: int, raw: bytes) -> bool:
        """An error is none, and nor is a line that a kill cut short. Any other line must be what this run writes."""
        if not raw.endswith(b"\n") and (index or _START.startswith(raw[: len(_START)])):
            return False
        line: Any = None
        with suppress(ValueError):
            line = json.loads(raw)
        remedy = "Choose another `--out`, or pass `--overwrite` to start again."
        if not isinstance(line, dict) or line.get("index") != index or line.keys().isdisjoint({"error", "checksum"}):
            raise InputError(f"{self.path} exists, and `polyvlm predict` did not write its line {index + 1}. {remedy}")
        if "error" in line:
            return False
        with suppress(InputError, IndexError):
            if line["checksum"] == self._checksum(self.examples[index]):
                return True
        raise InputError(f"{self.path}, line {index + 1}, is for another model, other settings or other data. {remedy}")

    def _checksum(self, example: Example) -> str:
        """The reference is left out, so that it can be corrected without predicting again."""
        asked = [question_of(example), example.get("tools"), example.get("chat_template_kwargs")]
        text = json.dumps([self.settings, asked, media_checksum(example)], sort_keys=True, default=_stand_in)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def _stand_in(value: object) -> str:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)


def _encoded(line: Line) -> bytes:
    return (json.dumps(line, ensure_ascii=False).translate(_LINE_BREAKS) + "\n").encode(errors="backslashreplace")
