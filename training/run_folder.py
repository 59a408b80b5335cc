"""The folder of a run: whether a command may write there, where it resumes, and the record of what it did."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from ..loading.run_record import RECORD, DataFile, RunRecord
from ..utils.atomic_files import locked, replacing, write_json
from ..utils.checkpoint_files import read_json
from ..utils.errors import InputError
from .checkpoints import CONFIGS, copy_model, is_complete, list_checkpoints
from .scoring import best_step

CONFIG = "training.yaml"
SKIPPED = "skipped-rows.json"
PLOT = "loss.png"
Errors = dict[str, dict[int, str]]  # For `data` and `eval_data`, what is wrong with each bad example.
Checksums = dict[str, list[int]]  # For the same two, a checksum of each example's media files.
_MEDIA = "media-checksums.json"
_LOCK = ".lock"
_REMEDY = "Choose another `--out`, or pass `--overwrite` to start again there."
# What would mix with a new run's files: an earlier run's, or another model's weights and processor.
_REPLACED = (
    *(RECORD, CONFIG, SKIPPED, _MEDIA, PLOT, *CONFIGS, "generation_config.json"),
    *("adapter_model.*", "model*.safetensors", "model.safetensors.index.json"),
    *("*processor_config.json", "chat_template.j*", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json"),
)


@dataclass(frozen=True)
class CheckedData:
    """What the check of the data found. The folder keeps it, so a run resumes without checking again."""

    skipped: Errors
    checksums: Checksums


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other commands out. A folder that was made for this and stays empty is removed again."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} exists and is not a folder. Choose another `--out`.")
        new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with locked(self.path / _LOCK, self.path):
                yield
        finally:
            if new:
                with suppress(OSError):
                    self.path.rmdir()

    def earlier_run(self) -> RunRecord | None:
        """The record of the run here, or None if there is nothing to lose. A folder with other files is refused."""
        if all(path.name in (_LOCK, f".{RECORD}.draft") for path in self.path.iterdir()):
            return None
        with suppress(InputError):
            if record := RunRecord.read(self.path):
                return record if record.results or list_checkpoints(self.path) else None
        raise InputError(f"{self.path} exists and is not empty. {_REMEDY}")

    def require_same_settings(self, earlier: RunRecord, settings: dict[str, Any]) -> None:
        changes = [
            f"{name.replace('_', '-')} {json.dumps(earlier.settings.get(name))} (now {json.dumps(value)})"
            for name, value in settings.items()
            if earlier.settings.get(name) != value  # A setting that an earlier release lacks is None by default.
        ]
        if changes:
            self._refuse(earlier, ", ".join(changes))

    def require_same_data(self, earlier: RunRecord, data: DataFile | None, eval_data: DataFile | None) -> None:
        for name, before, now in (("data", earlier.data, data), ("eval-data", earlier.eval_data, eval_data)):
            if (before and before["sha256"]) != (now and now["sha256"]):
                self._refuse(earlier, f"other {name} than now")

    def _refuse(self, earlier: RunRecord, difference: str) -> None:
        advice = "To train its result further, pass it as MODEL." if earlier.results else "To resume, undo that."
        raise InputError(f"{self.path} holds a run with {difference}. {advice} {_REMEDY}")

    def start(self, record: RunRecord, config: dict[str, Any], checked: CheckedData) -> None:
        """Remove an earlier model and its checkpoints. Other files stay."""
        self._remove_model()
        for checkpoint in list_checkpoints(self.path).values():
            shutil.rmtree(checkpoint)
        record.write(self.path)
        if config:
            with replacing(self.path / CONFIG) as draft:
                draft.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")
        if any(checked.skipped.values()):
            write_json(self.path / SKIPPED, checked.skipped)
        if any(map(any, checked.checksums.values())):
            write_json(self.path / _MEDIA, checked.checksums)

    def replace_model(self, source: Path) -> None:
        """Move the files of `source` here, in the place of an earlier model's. Other files stay."""
        self._remove_model()
        for file in source.iterdir():
            file.replace(self.path / file.name)

    def _remove_model(self) -> None:
        for pattern in _REPLACED:
            for path in self.path.glob(pattern):
                path.unlink()

    def add_results(self, results: dict[str, float]) -> None:
        """Add to a finished run's `results`, which an export's card shows."""
        if record := RunRecord.read(self.path):
            replace(record, results={**(record.results or {}), **results}).write(self.path)

    def checked_data(self, earlier: RunRecord) -> CheckedData:
        """There are no checksums for a run without media files, or for one that an early release began."""
        listed = json.loads((self.path / SKIPPED).read_bytes()) if earlier.rows["skipped"] else {}
        skipped = {name: {int(index): error for index, error in errors.items()} for name, errors in listed.items()}
        return CheckedData(skipped, read_json(self.path, _MEDIA, {}))

    def last_complete_checkpoint(self) -> tuple[int, Path | None]:
        checkpoints = reversed(list_checkpoints(self.path).items())
        return next(((step, path) for step, path in checkpoints if is_complete(path)), (0, None))

    def history(self, step: int) -> list[dict[str, Any]]:
        """What `Trainer` has logged up to the checkpoint of `step`."""
        return read_json(self.path / f"checkpoint-{step}", "trainer_state.json", {})["log_history"]

    def best_step(self, step: int, metrics: list[str] | None) -> int | None:
        """The best of the complete checkpoints up to `step`, if they were scored."""
        return best_step(self.history(step), metrics, self._complete_steps(step)) if metrics else None

    def prune(self, step: int, keep: int, metrics: list[str] | None) -> None:
        """Keep the last `keep` complete checkpoints up to `step`, and the best."""
        kept = {*self._complete_steps(step)[-keep:], self.best_step(step, metrics)}
        for number, checkpoint in list_checkpoints(self.path).items():
            if number not in kept:
                shutil.rmtree(checkpoint)

    def _complete_steps(self, last: int) -> list[int]:
        return [step for step, path in list_checkpoints(self.path).items() if step <= last and is_complete(path)]

    def has_model(self) -> bool:
        return any(self.path.glob("*.safetensors")) and any((self.path / name).exists() for name in CONFIGS)

    def finish(self, step: int, record: RunRecord) -> None:
        """Make the checkpoint of `step` the run's result."""
        copy_model(self.path / f"checkpoint-{step}", self.path)
        record.write(self.path)
