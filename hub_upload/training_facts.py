"""The settings and results of the training behind a source, as far as its folder has them."""

import pickle
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from huggingface_hub import EvalResult
from huggingface_hub.repocard_data import model_index_to_eval_results

from ..utils.checkpoint_files import without_nones
from .flatten import PACKAGE
from .json_files import read_object
from .source import ADAPTER_CONFIG, STATE, SourceModel, has_tag

_ADAPTER = {"r": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout"}
_ADAPTER |= {"use_rslora": "rsLoRA", "use_dora": "DoRA", "modules_to_save": "trained in full"}
# Only these are published: the others include paths, and the hub token.
_TRAINER = {
    "learning_rate": "learning_rate",
    "lr_scheduler_type": "schedule",
    "warmup_steps": "warmup",
    "weight_decay": "weight_decay",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "accumulate",
    "optim": "optimizer",
    "seed": "seed",
}
_NOT_SETTINGS = ("model", "full", "save_steps")
_TIMINGS = ("runtime", "per_second", "preparation_time")


def training_settings(source: SourceModel) -> dict[str, Any]:
    folder, record = source.files.folder, source.record
    facts = _trainer_arguments(folder / "training_args.bin")
    adapter = read_object(folder / ADAPTER_CONFIG)
    facts |= {label: adapter[key] for key, label in _ADAPTER.items() if adapter.get(key)}
    way = "LoRA, merged" if source.is_adapter else "full fine-tuning"
    if source.is_adapter or record:
        facts = {"method": way} | facts
    if record is None:
        return facts
    settings = record.settings
    facts |= {key: value for key, value in settings.items() if key not in _NOT_SETTINGS and (value or key == "seed")}
    if method := settings.get("method"):
        facts["method"] = f"{method.upper()}, {way}"
    if rewards := settings.get("rewards"):
        facts["rewards"] = [PureWindowsPath(name).name for name in rewards]
    files = {"data": record.data, "eval_data": record.eval_data}
    # A file's name tells readers something, and its folder does not.
    facts |= {key: PureWindowsPath(file["path"]).name for key, file in files.items() if file}
    facts |= {f"{kind}_examples": count for kind, count in record.rows.items() if count}
    return facts | {"trainable_parameters": record.trainable_parameters, "versions": record.versions}


def training_results(source: SourceModel) -> dict[str, Any]:
    state = read_object(source.files.folder / STATE)
    if not state:  # A checkpoint has its own, and the record's are those of the finished run.
        return without_nones(source.record.results or {}) if source.record else {}
    results = {"steps": state.get("global_step"), "epochs": state.get("epoch")}
    for entry in state.get("log_history", ()):
        for key, value in entry.items():
            if key in ("loss", "eval_loss"):
                results.setdefault(f"first_{key}", value)
            if key in ("loss", "train_loss") or (key.startswith("eval_") and not key.endswith(_TIMINGS)):
                results["mean_loss" if key == "train_loss" else key] = value
    return without_nones(results)


def eval_results(source: SourceModel) -> list[EvalResult]:
    """The scores of `polyvlm train --metric`, for the card's `model-index`. An export's export keeps them."""
    if has_tag(card := source.files.card_data(), PACKAGE) and not source.record and not source.is_adapter:
        return model_index_to_eval_results(card["model-index"])[1] if card.get("model-index") else []
    if source.record is None or not (file := source.record.eval_data or source.record.data):
        return []
    results, data = training_results(source), PureWindowsPath(file["path"]).name
    names = [name for name in source.record.settings.get("metrics") or () if f"eval_{name}" in results]
    return [
        EvalResult("image-text-to-text", "custom", data, name, results[f"eval_{name}"], dataset_split="validation")
        for name in names
    ]


class _Inert:
    """Replaces each class that a pickle names. It only stores its arguments and its state."""

    def __init__(self, *arguments: object, **_: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


def _trainer_arguments(path: Path) -> dict[str, Any]:
    """`Trainer` keeps its settings in a pickle. None of the code that it names is run."""
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in named]):
            values = dict(torch.load(path, map_location="cpu", weights_only=True).state)
    except (OSError, ValueError, TypeError, RuntimeError, AttributeError, pickle.UnpicklingError):
        return {}
    found = {label: values[key] for key, label in _TRAINER.items() if values.get(key) is not None}
    return {label: value.arguments[0] if isinstance(value, _Inert) else value for label, value in found.items()}
