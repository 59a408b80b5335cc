"""Finding the model to export and its base model, in a folder, on the hub or among a run's checkpoints."""

import fnmatch
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError

from ..loading.run_record import CHECKPOINT_NAME, RunRecord
from ..utils.checkpoint_files import listed_files
from ..utils.errors import InputError
from .json_files import read_object
from .model_files import ADAPTER_CONFIG, CARD, CONFIG, LOADED, find_files
from .privacy import is_hub_id
from .tensors import has_weights

STATE = "trainer_state.json"
TRAINER_TAG = "generated_from_trainer"
# These patterns choose what is downloaded. `model_files` decides what is exported.
_OTHER_WEIGHTS = ["pytorch_model*", "consolidated*", "*.gguf", "*.h5", "*.msgpack", "*.pth"]
_OTHER_WEIGHTS += ["*.onnx", "*.onnx_data", "onnx/*"]
_CARD_AND_LICENCE = [CARD, "*LICEN[SC]E*", "NOTICE*", "COPYING*", "USE_POLICY*"]
_NEEDED = ("*processor_config.json", "tokenizer_config.json", "generation_config.json", "chat_template.j*", "task.json")
_CACHED = re.compile(r"models--(.+)")


@dataclass(frozen=True)
class ModelFiles:
    """A model's files on this machine, and its name on the hub if it has one."""

    folder: Path
    hub_id: str | None


@dataclass(frozen=True)
class SourceModel:
    """The model to export."""

    files: ModelFiles
    # The model that it was trained from, if known. Only the card and licence are downloaded unless more is needed.
    base: ModelFiles | None
    is_adapter: bool
    record: RunRecord | None

    @property
    def weights(self) -> Path:
        """The folder with the config and the full weights, before any adapter."""
        return self.files.folder if has_weights(self.files.folder) or self.base is None else self.base.folder

    @property
    def layout(self) -> Path:
        """The folder whose files the export follows."""
        return self.base.folder if self.base and has_weights(self.base.folder) else self.files.folder

    @property
    def is_tuned(self) -> bool:
        return self.is_adapter or self.base is not None or self.record is not None

    @property
    def trained_quantized(self) -> str | None:
        """For a run with QLoRA, "4bit" or "8bit"."""
        return self.record.settings.get("quantize") if self.record and self.is_adapter else None

    def inputs(self) -> list[Path]:
        """The folders and files that the export reads, and the models and data that the source was trained from."""
        folders = [files.folder for files in (self.files, self.base) if files]
        names = [read_object(self.files.folder / ADAPTER_CONFIG).get("base_model_name_or_path")]
        if self.record:
            names += [self.record.base_model, self.record.settings.get("model"), *self.record.data_paths]
        files = [folder / name for folder in folders for name in sorted(find_files(folder, LOADED))]  # Maybe links.
        return [*folders, *(Path(name) for name in names if name), *files]


def read_card_data(folder: Path) -> dict[str, Any]:
    """The metadata of the model card in `folder`. It is empty if there is no card, or none that can be read."""
    try:
        text = (folder / CARD).read_text(encoding="utf-8-sig")
        return ModelCard(text, ignore_metadata_errors=True).data.to_dict() if text.startswith("---") else {}
    except Exception:  # The header may hold any YAML.
        return {}


def has_tag(card: dict[str, Any], tag: str) -> bool:
    return tag in (card.get("tags") or ())


def find_source(name: str, base_name: str | None, whole_base: bool) -> SourceModel:
    """The model `name`. `base_name` overrides its base, and `whole_base` downloads that for a full model too."""
    files = _fetch(name)
    if not any((files.folder / file).is_file() for file in (CONFIG, ADAPTER_CONFIG)):
        files = ModelFiles(_last_checkpoint(files.folder, name), files.hub_id)
    adapter = read_object(files.folder / ADAPTER_CONFIG)
    record = RunRecord.of_model(files.folder)
    if base_name is not None:
        return SourceModel(files, _fetch_base(base_name), bool(adapter), record)
    if adapter and not has_weights(files.folder):
        return SourceModel(files, _adapted_base(name, adapter), True, record)

    card = read_card_data(files.folder)
    named = card.get("base_model") if has_tag(card, TRAINER_TAG) else None
    named = record.base_model if record else named
    base = None
    if isinstance(named, str):
        try:
            base = _fetch_base(named) if whole_base else _fetch(named, allow_patterns=_CARD_AND_LICENCE)
        except InputError as error:
            warnings.warn(f"The export goes without its base model's files and licence: {error}", stacklevel=3)
    return SourceModel(files, base, bool(adapter), record)


def _adapted_base(name: str, adapter: dict[str, Any]) -> ModelFiles:
    remedy = "Name the model that it was trained on with `--base-model`."
    if not (named := adapter.get("base_model_name_or_path")):
        raise InputError(f"the adapter {name!r} names no base model. {remedy}")
    try:
        return _fetch_base(named, revision=adapter.get("revision"))
    except InputError as error:
        raise InputError(f"{name!r} is an adapter for {named!r}, but {error} {remedy}") from error.__cause__


def _fetch_base(name: str, **options: Any) -> ModelFiles:
    base = _fetch(name, **options)
    if not (base.folder / CONFIG).is_file() or not has_weights(base.folder):
        raise InputError(f"the base model {name!r} has no {CONFIG} or no weights in safetensors files.")
    return base


def _fetch(name: str, **options: Any) -> ModelFiles:
    folder = Path(os.path.expanduser(name))
    if name and folder.is_dir():
        folder = folder.resolve()
        cached = _CACHED.fullmatch(folder.parent.parent.name) if folder.parent.name == "snapshots" else None
        return ModelFiles(folder, cached[1].replace("--", "/") if cached else None)
    if not is_hub_id(name):
        raise InputError(f"there is no folder {name!r}, and it is no hub id.")
    try:
        return ModelFiles(Path(snapshot_download(name, ignore_patterns=_OTHER_WEIGHTS, **options)), name)
    except IncompleteSnapshotError as error:  # Offline, and the cache holds only the files that loading needed.
        folder, listed = Path(error.snapshot_path), listed_files(name, revision=options.get("revision"))
        for pattern in () if options.get("allow_patterns") else _NEEDED:
            if fnmatch.filter(listed, pattern) and not any(folder.glob(pattern)):
                raise InputError(f"the hub cannot be reached, and {name!r} has no {pattern} in the cache.") from error
        return ModelFiles(folder, name)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name!r} is no folder, and could not be fetched from the hub ({reason}).") from error


def _last_checkpoint(folder: Path, name: str) -> Path:
    """The last checkpoint whose model is complete. `Trainer` writes its state file after the model."""
    names = [CHECKPOINT_NAME.fullmatch(state.parent.name) for state in folder.glob(f"checkpoint-*/{STATE}")]
    if not any(names):
        raise InputError(
            f"{name!r} has no {CONFIG}, no {ADAPTER_CONFIG} and no checkpoint. Pass a model, an adapter or the folder "
            "of a training run."
        )
    last = max(filter(None, names), key=lambda match: int(match[1]))[0]
    warnings.warn(f"{name} holds no final model, so its {last} is exported.", stacklevel=4)
    return folder / last
