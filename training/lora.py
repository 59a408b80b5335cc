"""LoRA configs that name a model's parts instead of its modules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import GenerationMixin

from ..modeling.backends.choice import backend_of
from ..modeling.core.adapters import LoadedAdapter, is_plain_lora
from ..utils.defaults import PARTS
from ..utils.errors import InputError

if TYPE_CHECKING:
    from peft import LoraConfig

RANK = 16


def lora_config(model: nn.Module, parts: str | Sequence[str] = ("language",), **kwargs: Any) -> "LoraConfig":
    """Target every linear layer of some of a model's parts. The head is never among them.

    If `polyvlm.load` has put an adapter into the model, the config continues that adapter and adds `parts` to it.

    Args:
        model: The model to adapt.
        parts: Any of "language", "experts", "connector", "vision" and "audio".
        **kwargs: Keywords of `peft.LoraConfig`. `r` defaults to 16 and `lora_alpha` to twice `r`.

    Returns:
        The `peft.LoraConfig`.

    Example:
        >>> model = peft.get_peft_model(model, polyvlm.lora_config(model, ["language", "connector"], r=8))
    """
    from peft import LoraConfig

    backend = backend_of(model)
    model = backend.model
    if kwargs.keys() & {"target_modules", "target_parameters"}:
        raise InputError("`parts` decides the targets. To name modules yourself, use `peft.LoraConfig`.")
    layers = {part: backend.lora_targets(part) for part in PARTS}
    parts = [parts] if isinstance(parts, str) else list(parts)
    if not parts or not all(layers.get(part) for part in parts):
        present = ", ".join(part for part in PARTS if layers[part])
        raise InputError(f"`parts` is {parts}, but this model has the parts: {present}. Choose at least one of those.")

    targets = {layer for part in parts for layer in layers[part]}
    modules, fused = [], []
    for name, module in model.named_modules():
        if module not in targets or ".lora_" in name:
            continue
        # In a model that already has adapters, the adapted module lies under `base_layer`.
        if isinstance(module, nn.Linear):
            modules.append(name.replace(".base_layer", ""))
        else:
            owners = module.named_modules(prefix=name)
            weights = (pair for path, owner in owners for pair in owner.named_parameters(path, recurse=False))
            fused += [key.replace(".base_layer", "") for key, weight in weights if weight.ndim == 3]
    loaded = getattr(model, "loaded_adapter", None)
    if loaded and kwargs.get("r") in (None, getattr(loaded.config, "r", None)):
        if fused:
            raise loaded.refusal()
        return continued_config(loaded, modules, **kwargs)
    task = "CAUSAL_LM" if isinstance(model, GenerationMixin) else None
    defaults = {"r": RANK, "lora_alpha": 2 * kwargs.get("r", RANK), "task_type": task}
    return LoraConfig(target_modules=modules, target_parameters=fused or None, **defaults | kwargs)


def continued_config(adapter: LoadedAdapter, more_modules: Sequence[str] = (), **kwargs: Any) -> "LoraConfig":
    """A config with which `get_peft_model` keeps the loaded `adapter` and makes it trainable."""
    if not is_plain_lora(adapter.config):
        raise adapter.refusal()
    targets = sorted({*adapter.config.target_modules, *more_modules})
    changes = {"target_modules": targets, "init_lora_weights": True, "inference_mode": False}
    return replace(adapter.config, **changes | {"base_model_name_or_path": None} | kwargs)
