"""The folder of a run: whether a command may write there, where it resumes, and the record of what it did."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..loading.run_record import RECORD, DataFile, RunRecord
from ..processors.core.task import TASK_FILE
from ..utils.atomic_files import locked, replacing, write_json
from ..utils.checkpoint_files import read_json
from ..utils.errors import InputError
from .checkpoints import CONFIGS, copy_model, foreign_paths, is_complete, list_checkpoints
from .scoring import best_step

CONFIG = "training.yaml"
SKIPPED = "skipped-rows.json"
PLOT = "loss.png"
Errors = dict[str, dict[int, str]]  # For `data` and `eval_data`, what is wrong with each bad example.
Checksums = dict[str, list[int]]  # For the same two, a checksum of each example's media files.
_HELD_OUT = "held-out-rows.json"
_MEDIA = "media-checksums.json"
_LOCK = ".lock"
_REMEDY = "Choose another `--out`, or pass `--overwrite` to start again there."
_RUN_FILES = (CONFIG, SKIPPED, _HELD_OUT, _MEDIA, PLOT, RECORD)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
)
_PROCESSOR_FILES = (
    *(TASK_FILE, "*processor_config.json", "chat_template.json", "chat_template.jinja", "vocab.json", "merges.txt"),
    *("tokenizer.json", "tokenizer*.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)


@dataclass(frozen=True)
class CheckedData:
    """What the check of the data found. The folder keeps it, so a run resumes without checking again."""

    skipped: Errors
    checksums: Checksums
    held_out: list[int] | None = None  # The indices that `--eval-split` chose.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the folder against other commands. If this creates it and it stays empty, it is removed again."""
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
        if record := self._record():
            return record if record.results or list_checkpoints(self.path) else None
        raise InputError(f"{self.path} exists and is not empty. {_REMEDY}")

    def _record(self) -> RunRecord | None:
        with suppress(InputError):  # A file of that name may be anyone's.
            return RunRecord.read(self.path)
        return None

    def require_same_settings(self, earlier: RunRecord, settings: dict[str, Any]) -> None:
        changes = [
            f"{name.replace('_', '-')} {json.dumps(earlier.settings.get(name))} (now {_shown(value)})"
            for name, value in settings.items()
            if earlier.settings.get(name) != value  # A setting that an earlier release lacks is None by default.
        ]
        if changes:
            self._refuse(earlier, ", ".join(changes))

    def require_same_data(self, earlier: RunRecord, data: DataFile | None, eval_data: DataFile | None = None) -> None:
        for name, before, now in (("data", earlier.data, data), ("eval-data", earlier.eval_data, eval_data)):
            if (before and before["sha256"]) != (now and now["sha256"]):
                self._refuse(earlier, f"other {name} than now")

    def _refuse(self, earlier: RunRecord, difference: str) -> None:
        advice = "To train its result further, pass it as MODEL." if earlier.results else "To resume, undo that."
        raise InputError(f"{self.path} holds a run with {difference}. {advice} {_REMEDY}")

    def replaceable_paths(self) -> list[Path]:
        """What a new run deletes here. A file that is in its way and that no run wrote is refused."""
        checkpoints = list(list_checkpoints(self.path).values())
        in_the_way = self._matching(*_ADAPTER_FILES, *_MODEL_FILES, *_PROCESSOR_FILES, *_RUN_FILES)
        foreign = [*in_the_way, *checkpoints]
        if record := self._record():
            result = (*(_MODEL_FILES if record.settings.get("full") else _ADAPTER_FILES), *_PROCESSOR_FILES)
            written = self._matching(*_RUN_FILES, *(result if record.results or checkpoints else ()))
            foreign = [path for path in in_the_way if path not in written or path.is_symlink() or path.is_dir()]
            foreign += [path for checkpoint in checkpoints for path in foreign_paths(checkpoint)]
        if foreign:
            raise InputError(
                f"{self.path} holds {foreign[0].relative_to(self.path)}, which `polyvlm train` did not write and does "
                "not replace, even with `--overwrite`. Choose another `--out`, or move it away."
            )
        return [*in_the_way, *checkpoints]

    def _matching(self, *patterns: str) -> list[Path]:
        return [path for path in sorted(self.path.iterdir()) if any(map(path.match, patterns))]

    def require_inputs_kept(self, inputs: Iterable[Path]) -> None:
        """Refuse a new run that would delete one of its `inputs`, under any name."""
        if not (replaced := {path.resolve() for path in self.replaceable_paths()}):
            return
        for path in inputs:
            if not replaced.isdisjoint((path.resolve(), *path.resolve().parents)):
                raise InputError(
                    f"this run reads {path}, which it would replace in {self.path}. Choose another `--out`."
                )

    def start(self, record: RunRecord, config: dict[str, Any], checked: CheckedData) -> None:
        """Replace an earlier run. Its record goes last, so that the next attempt still knows its other files."""
        for path in self.replaceable_paths():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != RECORD:
                path.unlink()
        record.write(self.path)
        if config:
            with replacing(self.path / CONFIG) as draft:
                draft.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")
        if any(checked.skipped.values()):
            write_json(self.path / SKIPPED, checked.skipped)
        if any(map(any, checked.checksums.values())):
            write_json(self.path / _MEDIA, checked.checksums)
        if checked.held_out:
            write_json(self.path / _HELD_OUT, {"data": checked.held_out})

    def checked_data(self, earlier: RunRecord) -> CheckedData:
        """A run without a recorded task has no list of held-out examples, and it may have no checksums either."""
        listed = json.loads((self.path / SKIPPED).read_bytes()) if earlier.rows["skipped"] else {}
        skipped = {name: {int(index): error for index, error in errors.items()} for name, errors in listed.items()}
        held_out = None
        if earlier.task is not None and earlier.settings["eval_split"]:
            held_out = json.loads((self.path / _HELD_OUT).read_bytes())["data"]
        return CheckedData(skipped, read_json(self.path, _MEDIA, {}), held_out)

    def last_complete_checkpoint(self) -> tuple[int, Path | None]:
        checkpoints = reversed(list_checkpoints(self.path).items())
        return next(((step, path) for step, path in checkpoints if is_complete(path)), (0, None))

    def history(self, step: int) -> list[dict[str, float]]:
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


def _shown(setting: object) -> str:
    return "the default" if setting is None else json.dumps(setting)
