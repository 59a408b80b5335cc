"""The folder of a run: whether a command may write there, where it resumes, and the record of what it did."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..configs.errors import InputError
from .checkpoints import CONFIGS, copy_model, is_whole, list_checkpoints, write_json

FORMAT = 1
RECORD = "training.json"
SKIPPED = "skipped-rows.json"
PLOT = "loss.png"
Faults = dict[str, dict[int, str]]  # For `data` and `eval_data`, what is wrong with each bad row.
_LOCK = ".lock"
# What would mix with a new run's files: an earlier run's, or another model's weights and processor.
_REPLACED = (
    RECORD,
    SKIPPED,
    PLOT,
    *CONFIGS,
    "generation_config.json",
    "adapter_model.*",
    "model*.safetensors",
    "model.safetensors.index.json",
    "*processor_config.json",
    "chat_template.j*",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)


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
        lock = FileLock(self.path / _LOCK)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"another run is writing to {self.path}. Stop it, or choose another `--out`.") from None
        try:
            yield
        finally:
            lock.release()
            with suppress(OSError):
                (self.path / _LOCK).unlink(missing_ok=True)
                if new:
                    self.path.rmdir()

    def earlier_run(self, asked: dict[str, Any]) -> dict[str, Any] | None:
        """The record of the run that `asked` continues, or None if there is nothing to lose. Else it refuses."""
        if all(path.name in (_LOCK, f".{RECORD}.draft") for path in self.path.iterdir()):
            return None
        remedy = "Choose another `--out`, or pass `--overwrite` to start again there."
        try:
            record = json.loads((self.path / RECORD).read_bytes())
            if record["format"] != FORMAT:
                raise InputError(f"{self.path} holds a run of another version of polyvlm. {remedy}")
            if not record["results"] and not list_checkpoints(self.path):
                return None
            changes = _changes(record, asked)
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(f"{self.path} exists and is not empty. {remedy}") from None
        if changes:
            then = "To train its result further, pass it as MODEL." if record["results"] else "To resume, undo that."
            raise InputError(f"{self.path} holds a run with {', '.join(changes)}. {then} {remedy}")
        return record

    def start(self, record: dict[str, Any], skipped: Faults) -> None:
        """Remove an earlier model and its checkpoints. Other files stay."""
        for pattern in _REPLACED:
            for path in self.path.glob(pattern):
                path.unlink()
        for checkpoint in list_checkpoints(self.path).values():
            shutil.rmtree(checkpoint)
        write_json(self.path / RECORD, record)
        if any(skipped.values()):
            write_json(self.path / SKIPPED, skipped)

    def skipped_rows(self) -> Faults:
        listed = json.loads((self.path / SKIPPED).read_bytes())
        return {name: {int(row): fault for row, fault in faults.items()} for name, faults in listed.items()}

    def last_whole_checkpoint(self) -> tuple[int, Path | None]:
        checkpoints = reversed(list_checkpoints(self.path).items())
        return next(((step, path) for step, path in checkpoints if is_whole(path)), (0, None))

    def prune(self, step: int, keep: int) -> None:
        """Keep the last `keep` whole checkpoints up to `step`."""
        checkpoints = list_checkpoints(self.path)
        kept = [number for number, path in checkpoints.items() if number <= step and is_whole(path)][-keep:]
        for number in checkpoints.keys() - kept:
            shutil.rmtree(checkpoints[number])

    def has_model(self) -> bool:
        return any(self.path.glob("*.safetensors")) and any((self.path / name).exists() for name in CONFIGS)

    def finish(self, checkpoint: Path, record: dict[str, Any]) -> None:
        copy_model(checkpoint, self.path)
        write_json(self.path / RECORD, record)


def _changes(record: dict[str, Any], asked: dict[str, Any]) -> list[str]:
    before = record["settings"]
    changes = [
        f"{name.replace('_', '-')} {json.dumps(before[name])} (now {json.dumps(value)})"
        for name, value in asked["settings"].items()
        if before[name] != value
    ]
    for name in ("data", "eval_data"):
        if (record[name] or {}).get("sha256") != (asked[name] or {}).get("sha256"):
            changes.append(f"other {name.replace('_', '-')} than now")
    return changes
