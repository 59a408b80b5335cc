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
from .json_files import is_hub_id, read_object
from .tensors import has_weights

CONFIG, ADAPTER_CONFIG, CARD = "config.json", "adapter_config.json", "README.md"
STATE = "trainer_state.json"
OTHER_WEIGHTS = ["pytorch_model*", "consolidated*", "*.gguf", "*.h5", "*.msgpack", "*.pth"]
OTHER_WEIGHTS += ["*.onnx", "*.onnx_data", "onnx/*"]
LICENCE_FILES = ("LICEN[SC]E*", "NOTICE*", "COPYING*", "USE_POLICY*")
TRAINER_TAG = "generated_from_trainer"
_NEEDED = ("*processor_config.json", "tokenizer_config.json", "generation_config.json", "chat_template.j*")
_CACHED = re.compile(r"models--(.+)")


@dataclass(frozen=True)
class ModelFiles:
    """A model's files on this machine, and its name on the hub if it has one."""

    folder: Path
    hub_id: str | None

    def card_data(self) -> dict[str, Any]:
        """The metadata of its model card. It is empty if there is no card, or none that can be read."""
        try:
            text = (self.folder / CARD).read_text(encoding="utf-8-sig")
            return ModelCard(text, ignore_metadata_errors=True).data.to_dict() if text.startswith("---") else {}
        except Exception:  # The header may hold any YAML.
            return {}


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
    def folders(self) -> list[Path]:
        return [files.folder for files in (self.files, self.base) if files]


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

    card = files.card_data()
    named = record.base_model if record else card.get("base_model") if has_tag(card, TRAINER_TAG) else None
    base = None
    if isinstance(named, str):
        try:
            base = _fetch_base(named) if whole_base else _fetch(named, allow_patterns=[CARD, *LICENCE_FILES])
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
        return ModelFiles(Path(snapshot_download(name, ignore_patterns=list(OTHER_WEIGHTS), **options)), name)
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
