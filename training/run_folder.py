"""The folder of a run: whether a command may write there, where it resumes, and the record of what it did."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from ..utils.atomic_files import locked, replacing, write_json
from ..utils.checkpoint_files import read_json
from ..utils.errors import InputError
from .checkpoints import CONFIGS, copy_model, is_whole, list_checkpoints
from .scoring import best_step
from .settings import CUSTOMARY_LEARNING_RATE

FORMAT = 1
RECORD = "training.json"
CONFIG = "training.yaml"
SKIPPED = "skipped-rows.json"
PLOT = "loss.png"
Errors = dict[str, dict[int, str]]  # For `data` and `eval_data`, what is wrong with each bad example.
Checksums = dict[str, list[int]]  # For the same two, a checksum of each example's media files.
_MEDIA = "media-checksums.json"
_LOCK = ".lock"
# What would mix with a new run's files: an earlier run's, or another model's weights and processor.
_REPLACED = (
    *(RECORD, CONFIG, SKIPPED, _MEDIA, PLOT, *CONFIGS, "generation_config.json"),
    *("adapter_model.*", "model*.safetensors", "model.safetensors.index.json"),
    *("*processor_config.json", "chat_template.j*", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json"),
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
        try:
            with locked(self.path / _LOCK, self.path):
                yield
        finally:
            if new:
                with suppress(OSError):
                    self.path.rmdir()

    def earlier_run(self, new_record: dict[str, Any]) -> dict[str, Any] | None:
        """The record of the run that `new_record` continues, or None if there is nothing to lose. Else it refuses."""
        if all(path.name in (_LOCK, f".{RECORD}.draft") for path in self.path.iterdir()):
            return None
        remedy = "Choose another `--out`, or pass `--overwrite` to start again there."
        try:
            record = json.loads((self.path / RECORD).read_bytes())
            if record["format"] != FORMAT:
                raise InputError(f"{self.path} holds a run of another version of polyvlm. {remedy}")
            if not record["results"] and not list_checkpoints(self.path):
                return None
            changes = _changes(record, new_record)
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(f"{self.path} exists and is not empty. {remedy}") from None
        if changes:
            then = "To train its result further, pass it as MODEL." if record["results"] else "To resume, undo that."
            raise InputError(f"{self.path} holds a run with {', '.join(changes)}. {then} {remedy}")
        return record

    def has_earlier_default_rate(self) -> bool:
        """Whether the run here has the rate that was the default for every model, and does not say that it chose it."""
        with suppress(OSError, ValueError, LookupError, TypeError):  # `earlier_run` reports a damaged record.
            record = json.loads((self.path / RECORD).read_bytes())
            return record["settings"]["learning_rate"] == CUSTOMARY_LEARNING_RATE and record.get("default_rate", True)
        return False

    def start(self, record: dict[str, Any], config: dict[str, Any], skipped: Errors, checksums: Checksums) -> None:
        """Remove an earlier model and its checkpoints. Other files stay."""
        self._remove_model()
        for checkpoint in list_checkpoints(self.path).values():
            shutil.rmtree(checkpoint)
        write_json(self.path / RECORD, record)
        if config:
            with replacing(self.path / CONFIG) as draft:
                draft.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")
        if any(skipped.values()):
            write_json(self.path / SKIPPED, skipped)
        if any(map(any, checksums.values())):
            write_json(self.path / _MEDIA, checksums)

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
        record = json.loads((self.path / RECORD).read_bytes())
        write_json(self.path / RECORD, record | {"results": record["results"] | results})

    def skipped_examples(self) -> Errors:
        listed = json.loads((self.path / SKIPPED).read_bytes())
        return {name: {int(index): error for index, error in errors.items()} for name, errors in listed.items()}

    def media_checksums(self) -> Checksums:
        """There are none for a run without media files, and for one that an early release began."""
        return read_json(self.path, _MEDIA, {})

    def last_whole_checkpoint(self) -> tuple[int, Path | None]:
        checkpoints = reversed(list_checkpoints(self.path).items())
        return next(((step, path) for step, path in checkpoints if is_whole(path)), (0, None))

    def history(self, step: int) -> list[dict[str, Any]]:
        """What `Trainer` has logged up to the checkpoint of `step`."""
        return read_json(self.path / f"checkpoint-{step}", "trainer_state.json", {})["log_history"]

    def best_step(self, step: int, metrics: list[str] | None) -> int | None:
        """The best of the whole checkpoints up to `step`, if they were scored."""
        return best_step(self.history(step), metrics, self._whole_steps(step)) if metrics else None

    def prune(self, step: int, keep: int, metrics: list[str] | None) -> None:
        """Keep the last `keep` whole checkpoints up to `step`, and the best."""
        kept = {*self._whole_steps(step)[-keep:], self.best_step(step, metrics)}
        for number, checkpoint in list_checkpoints(self.path).items():
            if number not in kept:
                shutil.rmtree(checkpoint)

    def _whole_steps(self, last: int) -> list[int]:
        return [step for step, path in list_checkpoints(self.path).items() if step <= last and is_whole(path)]

    def has_model(self) -> bool:
        return any(self.path.glob("*.safetensors")) and any((self.path / name).exists() for name in CONFIGS)

    def finish(self, checkpoint: Path, record: dict[str, Any]) -> None:
        copy_model(checkpoint, self.path)
        write_json(self.path / RECORD, record)


def _changes(record: dict[str, Any], new_record: dict[str, Any]) -> list[str]:
    before = record["settings"]
    changes = [
        f"{name.replace('_', '-')} {json.dumps(before.get(name))} (now {json.dumps(value)})"
        for name, value in new_record["settings"].items()
        if before.get(name) != value  # A setting that an earlier release lacks is None by default.
    ]
    for name in ("data", "eval_data"):
        if (record[name] or {}).get("sha256") != (new_record[name] or {}).get("sha256"):
            changes.append(f"other {name.replace('_', '-')} than now")
    return changes
