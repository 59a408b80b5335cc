"""`training.json`: the record that `polyvlm train` keeps of a run."""

import os
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

from ..utils.atomic_files import write_json
from ..utils.checkpoint_files import read_json
from ..utils.errors import InputError

RECORD = "training.json"
FORMAT = 1
CHECKPOINT_NAME = re.compile(r"checkpoint-(\d+)")


class DataFile(TypedDict):
    """Where a run's data was, and a hash of its content."""

    path: str
    sha256: str
    more_paths: NotRequired[list[str]]  # If several sources were joined.


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What a run was asked to do, on which data, and how it ended. Earlier releases lack the fields with defaults."""

    base_model: str  # The hub id or absolute path of the model under any adapter.
    settings: dict[str, Any]  # The fields of `training.settings.Settings`.
    data: DataFile | None
    eval_data: DataFile | None
    rows: dict[str, int]  # The numbers of examples under "training", "evaluation" and "skipped".
    trainable_parameters: int
    versions: dict[str, str]
    results: dict[str, float | None] | None  # None until the run ends.
    default_rate: bool = True  # Whether LoRA's learning rate was left to its default.
    largest_batch: dict[str, int] = field(default_factory=dict)
    media: list[str] | None = None  # The modality of each media part of the first training example.
    task: dict[str, Any] | None = None  # The fields of the `Task` that the run trains with.
    defaults: list[str] | None = None  # The names of the `settings` that the dataset or the machine decided.
    early_stopping_loss: float | None = None  # The run ends once its loss has stayed below this for an epoch.

    @classmethod
    def read(cls, run: str | os.PathLike[str]) -> Self | None:
        """The record in the folder or hub repository `run`, or None if it has no record in this format."""
        try:
            content = read_json(run, RECORD, {})
        except ValueError as error:
            raise InputError(f"{Path(run, RECORD)} is not valid JSON ({error}). Get a complete copy.") from None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            return None
        try:
            return cls(**{entry.name: content[entry.name] for entry in fields(cls) if entry.name in content})
        except TypeError as error:
            raise InputError(f"{Path(run, RECORD)} is incomplete ({error}). Get a complete copy.") from None

    @classmethod
    def of_model(cls, model: str | os.PathLike[str]) -> Self | None:
        """The record of the run whose result or checkpoint `model` is."""
        folder = Path(model).resolve()
        return cls.read(folder.parent if folder.is_dir() and CHECKPOINT_NAME.fullmatch(folder.name) else model)

    def write(self, run: Path) -> None:
        write_json(run / RECORD, {"format": FORMAT} | asdict(self))

    @property
    def data_paths(self) -> list[str]:
        """The absolute paths or hub ids of the training and evaluation data."""
        files = [file for file in (self.data, self.eval_data) if file]
        return [path for file in files for path in (file["path"], *file.get("more_paths", ()))]
