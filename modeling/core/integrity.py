"""Refusing a checkpoint that would leave weights random. transformers only logs most such errors."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from ...utils.errors import InputError

_REMEDY = "Download or save the checkpoint again"
_SHOWN = 3


class CheckpointError(InputError, OSError, RuntimeError):
    """An error in a checkpoint. It also subclasses what transformers raises for one, so callers still catch it."""


class IntegrityMixin:
    """A class must list this before `PreTrainedModel`."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """transformers' `from_pretrained`, for which a missing or misshapen tensor is an error."""
        try:
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)  # type: ignore[misc]
        except (FileNotFoundError, SafetensorError) as error:
            folder = Path(str(pretrained_model_name_or_path), kwargs.get("subfolder") or "")
            damaged = [file.name for file in sorted(folder.glob("*.safetensors")) if not _opens(file)]
            cause = f"{', '.join(damaged)} is damaged" if damaged else "a file is missing or damaged"
            raise _error(pretrained_model_name_or_path, f"{cause} ({error}). {_REMEDY}.") from error

    # Private, but the only step that sees the base model's report also when the folder holds an adapter.
    @staticmethod
    def _finalize_model_loading(model: PreTrainedModel, load_config: Any, loading_info: Any) -> Any:
        checkpoint = load_config.pretrained_model_name_or_path
        if loading_info.conversion_errors:
            name = min(loading_info.conversion_errors)
            raise _error(checkpoint, f"the tensors that make up `{name}` are incomplete or misshapen. {_REMEDY}.")
        if not load_config.ignore_mismatched_sizes:
            _refuse_shapes(model, checkpoint, {name: shapes for name, *shapes in loading_info.mismatched_keys})
        _refuse_shapes(model, checkpoint, _misshapen_quantized(model, loading_info.missing_keys))
        loading_info = super(IntegrityMixin, type(model))._finalize_model_loading(model, load_config, loading_info)  # type: ignore[misc]

        # What a subclass adds beside the backbone and the head is meant to start fresh.
        prefixes = ("",) if model.base_model is model else (f"{model.base_model_prefix}.", "lm_head.")
        if missing := sorted(name for name in loading_info.missing_keys if name.startswith(prefixes)):
            raise _error(
                checkpoint,
                f"it lacks {len(missing)} weights, which would stay random: {_official_names(model, missing)}. "
                f"{_REMEDY}. If it was saved without an encoder, leave that out of `modalities`.",
            )
        return loading_info


def _refuse_shapes(model: PreTrainedModel, checkpoint: object, shapes: Mapping[str, Any]) -> None:
    if shapes:
        found, expected = map(tuple, shapes[min(shapes)])
        raise _error(
            checkpoint,
            f"{len(shapes)} weights have the wrong shape. {_official_names(model, [min(shapes)])} has {found}, and the "
            f"config asks for {expected}. Use the config.json that was saved with these weights.",
        )


def _misshapen_quantized(model: PreTrainedModel, missing: Collection[str]) -> dict[str, Any]:
    """transformers does not check the shapes of weights that bitsandbytes holds."""
    shapes = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and f"{name}.weight" not in missing:
            state = getattr(module.weight, "quant_state", None)
            if state is not None or hasattr(module.weight, "SCB"):
                found = module.weight.shape if state is None else state.shape
                if tuple(found) != (module.out_features, module.in_features):
                    shapes[f"{name}.weight"] = (found, (module.out_features, module.in_features))
    return shapes


def _official_names(model: PreTrainedModel, names: Sequence[str]) -> str:
    """The first of these weights, named as in the official files."""
    vars(model)["_weight_conversions"] = None  # Loading kept only the renamings that it used, and we need all.
    tensors = model.state_dict()
    spelled = list(revert_weight_conversion(model, {name: tensors[name].to("meta") for name in names[:_SHOWN]}))
    return ", ".join(f"`{name}`" for name in spelled[:_SHOWN]) + " and more" * (max(len(names), len(spelled)) > _SHOWN)


def _opens(file: Path) -> bool:
    try:
        with safe_open(file, "pt"):
            return True
    except (OSError, SafetensorError):
        return False


def _error(checkpoint: object, message: str) -> CheckpointError:
    return CheckpointError(f"checkpoint {str(checkpoint)!r}: {message}")
