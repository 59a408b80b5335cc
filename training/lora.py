"""LoRA configs that name a model's parts instead of its modules."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from ..configs.errors import InputError
from ..modeling.adapters import unwrap
from ..modeling.backbone import MultimodalModel
from ..modeling.causal_lm import MultimodalForCausalLM

if TYPE_CHECKING:
    from peft import LoraConfig

PARTS = ("language", "experts", "connector", "vision", "audio")


def lora_config(model: Any, parts: str | Sequence[str] = ("language",), **kwargs: Any) -> "LoraConfig":
    """A `peft.LoraConfig` for every linear layer of the model's `parts`. The head is never among them.

    Parts: `language`, `experts`, `connector`, `vision`, `audio`. `kwargs` go to `LoraConfig`; the defaults are
    rank 16 and `lora_alpha` twice the rank.
    """
    from peft import LoraConfig

    model = unwrap(model)
    if not isinstance(model, MultimodalForCausalLM | MultimodalModel):
        raise InputError(f"a {type(model).__name__} is not one of polyvlm's models. Import polyvlm before loading it.")
    if kwargs.keys() & {"target_modules", "target_parameters"}:
        raise InputError("`parts` decides the targets. To name modules yourself, use `peft.LoraConfig`.")
    layers = {part: model.base_model.lora_targets(part) for part in PARTS}
    parts = [parts] if isinstance(parts, str) else list(parts)
    if not parts or not all(layers.get(part) for part in parts):
        present = ", ".join(part for part in PARTS if layers[part])
        raise InputError(f"`parts` is {parts}, but this model has the parts: {present}. Choose at least one of those.")

    chosen = {layer for part in parts for layer in layers[part]}
    modules, fused = [], []
    for name, module in model.named_modules():
        if module not in chosen or ".lora_" in name:
            continue
        # In a model that already has adapters, the adapted module lies under `base_layer`.
        if isinstance(module, nn.Linear):
            modules.append(name.replace(".base_layer", ""))
        else:
            owners = module.named_modules(prefix=name)
            weights = (pair for path, owner in owners for pair in owner.named_parameters(path, recurse=False))
            fused += [key.replace(".base_layer", "") for key, weight in weights if weight.ndim == 3]
    task = "CAUSAL_LM" if isinstance(model, MultimodalForCausalLM) else None
    defaults = {"r": 16, "lora_alpha": 2 * kwargs.get("r", 16), "task_type": task}
    return LoraConfig(target_modules=modules, target_parameters=fused or None, **defaults | kwargs)
