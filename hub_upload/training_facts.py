"""The settings and results of the training behind a source, as far as its folder has them."""

import pickle
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import EvalResult
from huggingface_hub.repocard_data import model_index_to_eval_results

from ..utils.checkpoint_files import without_nones
from .flatten import PACKAGE
from .json_files import read_object
from .model_files import ADAPTER_CONFIG
from .privacy import file_name
from .source import STATE, SourceModel, has_tag, read_card_data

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
# Of a run's settings, the card lists the numbers and these. Any other text may be a path, or come from the data.
_PUBLIC_TEXTS = ("parts", "quantize", "dtype", "schedule", "metrics")
_UNLISTED_NUMBERS = ("full", "save_steps", "sheet")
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
    for key, value in settings.items():
        is_public = key in _PUBLIC_TEXTS or (isinstance(value, int | float) and key not in _UNLISTED_NUMBERS)
        if is_public and (value or key == "seed"):
            facts[key] = value
    if method := settings.get("method"):
        facts["method"] = f"{method.upper()}, {way}"
    if rewards := settings.get("rewards"):
        facts["rewards"] = list(map(file_name, rewards))
    files = {"data": record.data, "eval_data": record.eval_data}
    facts |= {key: file_name(file["path"]) for key, file in files.items() if file}
    facts |= {f"{kind}_examples": count for kind, count in record.rows.items() if count}
    return facts | {"trainable_parameters": record.trainable_parameters, "versions": record.versions}


def training_results(source: SourceModel) -> dict[str, Any]:
    state = read_object(source.files.folder / STATE)
    if not state:  # A checkpoint has a state file. The record's results are those of the finished run.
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
    """The scores of `polyvlm train --metric`, for the card's `model-index`. Exporting an export again keeps them."""
    if has_tag(card := read_card_data(source.files.folder), PACKAGE) and not source.record and not source.is_adapter:
        return model_index_to_eval_results(card["model-index"])[1] if card.get("model-index") else []
    if source.trained_quantized:  # They are those of the adapter on other weights.
        return []
    if source.record is None or not (file := source.record.eval_data or source.record.data):
        return []
    results, data = training_results(source), file_name(file["path"])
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
    """`Trainer` keeps its settings in a pickle. This reads the public ones, and runs no code that the pickle names."""
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in named]):
            values = dict(torch.load(path, map_location="cpu", weights_only=True).state)
    except (OSError, ValueError, TypeError, RuntimeError, AttributeError, pickle.UnpicklingError):
        return {}
    found = {label: values[key] for key, label in _TRAINER.items() if values.get(key) is not None}
    return {label: value.arguments[0] if isinstance(value, _Inert) else value for label, value in found.items()}
