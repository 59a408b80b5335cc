"""What SOURCE is: a checkpoint or an adapter, in a folder, on the hub or among a run's checkpoints, and its base."""

import fnmatch
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError

from ..utils.checkpoint_files import listed_files
from ..utils.errors import InputError
from .documents import is_hub_id, read_document
from .tensors import has_weights

CONFIG, ADAPTER_CONFIG, CARD = "config.json", "adapter_config.json", "README.md"
RECORD, STATE = "training.json", "trainer_state.json"
OTHER_WEIGHTS = ["pytorch_model*", "consolidated*", "*.gguf", "*.h5", "*.msgpack", "*.pth"]
OTHER_WEIGHTS += ["*.onnx", "*.onnx_data", "onnx/*"]
LICENCE_FILES = ("LICEN[SC]E*", "NOTICE*", "COPYING*", "USE_POLICY*")
TRAINER_TAG = "generated_from_trainer"
_NEEDED = ("*processor_config.json", "tokenizer_config.json", "generation_config.json", "chat_template.j*")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_CACHED = re.compile(r"models--(.+)")


@dataclass(frozen=True)
class Place:
    """A model's files on this machine, and its name on the hub if it has one."""

    folder: Path
    hub_id: str | None

    def card_data(self) -> dict[str, Any]:
        """The metadata of its model card. A card that cannot be read says nothing."""
        try:
            text = (self.folder / CARD).read_text(encoding="utf-8-sig")
            return ModelCard(text, ignore_metadata_errors=True).data.to_dict() if text.startswith("---") else {}
        except Exception:  # Any YAML can stand there.
            return {}


@dataclass(frozen=True)
class Source:
    place: Place
    # What it was trained from, if that is known. Where only the card needs it, its folder may lack the model.
    base: Place | None
    is_adapter: bool
    # What `polyvlm train` recorded.
    record: dict[str, Any]

    @property
    def weights(self) -> Path:
        """The folder with the config and the full weights, before any adapter."""
        return self.place.folder if has_weights(self.place.folder) or self.base is None else self.base.folder

    @property
    def layout(self) -> Path:
        """The folder whose files the export follows."""
        return self.base.folder if self.base and has_weights(self.base.folder) else self.place.folder

    @property
    def folders(self) -> list[Path]:
        return [place.folder for place in (self.place, self.base) if place]


def has_tag(card: dict[str, Any], tag: str) -> bool:
    return tag in (card.get("tags") or ())


def find_source(name: str, base_name: str | None, whole_base: bool) -> Source:
    """`base_name` overrides the base that the source names. `whole_base` fetches its weights for a full model too."""
    place = _fetch(name)
    if not any((place.folder / file).is_file() for file in (CONFIG, ADAPTER_CONFIG)):
        place = Place(_last_checkpoint(place.folder, name), place.hub_id)
    adapter = read_document(place.folder / ADAPTER_CONFIG)
    run = place.folder.parent if _CHECKPOINT.fullmatch(place.folder.name) else place.folder
    record = read_document(run / RECORD)
    record = record if record.get("format") == 1 else {}
    if base_name is not None:
        return Source(place, _fetch_base(base_name), bool(adapter), record)
    if adapter and not has_weights(place.folder):
        return Source(place, _adapted_base(name, adapter), True, record)

    card = place.card_data()
    named = record.get("base_model") or (card.get("base_model") if has_tag(card, TRAINER_TAG) else None)
    base = None
    if isinstance(named, str):
        try:
            base = _fetch_base(named) if whole_base else _fetch(named, allow_patterns=[CARD, *LICENCE_FILES])
        except InputError as error:
            warnings.warn(f"The export goes without its base model's files and licence: {error}", stacklevel=3)
    return Source(place, base, bool(adapter), record)


def _adapted_base(name: str, adapter: dict[str, Any]) -> Place:
    remedy = "Name the model that it was trained on with `--base-model`."
    if not (named := adapter.get("base_model_name_or_path")):
        raise InputError(f"the adapter {name!r} names no base model. {remedy}")
    try:
        return _fetch_base(named, revision=adapter.get("revision"))
    except InputError as error:
        raise InputError(f"{name!r} is an adapter for {named!r}, but {error} {remedy}") from error.__cause__


def _fetch_base(name: str, **options: Any) -> Place:
    base = _fetch(name, **options)
    if not (base.folder / CONFIG).is_file() or not has_weights(base.folder):
        raise InputError(f"the base model {name!r} has no {CONFIG} or no weights in safetensors files.")
    return base


def _fetch(name: str, **options: Any) -> Place:
    folder = Path(os.path.expanduser(name))
    if name and folder.is_dir():
        folder = folder.resolve()
        cached = _CACHED.fullmatch(folder.parent.parent.name) if folder.parent.name == "snapshots" else None
        return Place(folder, cached[1].replace("--", "/") if cached else None)
    if not is_hub_id(name):
        raise InputError(f"there is no folder {name!r}, and it is no hub id.")
    try:
        return Place(Path(snapshot_download(name, ignore_patterns=list(OTHER_WEIGHTS), **options)), name)
    except IncompleteSnapshotError as error:  # Offline, with just the files that loading once needed.
        folder, listed = Path(error.snapshot_path), listed_files(name, revision=options.get("revision"))
        for pattern in () if options.get("allow_patterns") else _NEEDED:
            if fnmatch.filter(listed, pattern) and not any(folder.glob(pattern)):
                raise InputError(f"the hub cannot be reached, and {name!r} has no {pattern} in the cache.") from error
        return Place(folder, name)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name!r} is no folder, and could not be fetched from the hub ({reason}).") from error


def _last_checkpoint(folder: Path, name: str) -> Path:
    """`Trainer` writes its state after the model, so a checkpoint that has one was not cut short before that."""
    names = [_CHECKPOINT.fullmatch(state.parent.name) for state in folder.glob(f"checkpoint-*/{STATE}")]
    if not any(names):
        raise InputError(
            f"{name!r} has no {CONFIG}, no {ADAPTER_CONFIG} and no checkpoint. Pass a model, an adapter or the folder "
            "of a training run."
        )
    last = max(filter(None, names), key=lambda match: int(match[1]))[0]
    warnings.warn(f"{name} holds no final model, so its {last} is exported.", stacklevel=4)
    return folder / last
