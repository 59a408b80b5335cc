"""Which weights a run trains."""

from collections.abc import Collection
from typing import TypeAlias

from peft import PeftConfig, PeftModel, get_peft_model, load_peft_weights
from transformers import PreTrainedModel

from ..modeling.backends.choice import backend_of
from ..modeling.core.adapters import fit_vocabulary
from ..utils.errors import InputError
from .lora import lora_config
from .settings import Settings

TrainableModel: TypeAlias = PreTrainedModel | PeftModel

# The modalities whose examples give a part a gradient. Any example reaches the parts that are not here.
_REACHED_BY = {"vision": {"image", "video"}, "audio": {"audio"}, "connector": {"image", "video", "audio"}}


def require_gradient(parts: Collection[str] | None, modalities: set[str]) -> None:
    """Refuse a run in which no example, given the `modalities` in the data, reaches any of the trained `parts`."""
    if parts and all(part in _REACHED_BY and not _REACHED_BY[part] & modalities for part in parts):
        raise InputError(f"no example has media that passes through the parts {list(parts)}. Choose other `--parts`.")


def make_trainable(model: PreTrainedModel, settings: Settings, adapter: str | None) -> TrainableModel:
    """`model` with gradients on what `settings` ask for. `adapter` is one to start from."""
    if adapter is not None:
        fit_vocabulary(model, load_peft_weights(adapter, device="cpu"), PeftConfig.from_pretrained(adapter).to_dict())
        adapted = PeftModel.from_pretrained(model, adapter, is_trainable=True)
        if not settings.full:
            adapted.active_peft_config.base_model_name_or_path = model.name_or_path
            return adapted
        model = adapted.merge_and_unload().requires_grad_(True)
    if settings.full:
        return model if settings.parts is None else _freeze_others(model, settings.parts)
    options = {"r": settings.rank, "lora_alpha": settings.alpha, "lora_dropout": settings.dropout}
    return get_peft_model(model, lora_config(model, settings.parts or (), **options))


def _freeze_others(model: PreTrainedModel, parts: Collection[str]) -> PreTrainedModel:
    part_of = backend_of(model).part_of_each_weight(head="language")
    if not set(parts) <= (present := set(part_of.values())):
        raise InputError(f"`parts` is {list(parts)}, but this model has the parts: {', '.join(sorted(present))}.")
    for weight, part in part_of.items():
        weight.requires_grad_(weight.requires_grad and part in parts)
    return model
