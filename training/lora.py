"""LoRA configs that name a model's parts instead of its modules."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from ..modeling.core.adapters import unwrap
from ..modeling.core.backbone import MultimodalModel
from ..modeling.core.causal_lm import MultimodalForCausalLM
from ..utils.defaults import PARTS
from ..utils.errors import InputError

if TYPE_CHECKING:
    from peft import LoraConfig

RANK = 16


def lora_config(
    model: MultimodalForCausalLM, parts: str | Sequence[str] = ("language",), **kwargs: Any
) -> "LoraConfig":
    """Target every linear layer of some of a model's parts. The head is never among them.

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
    task = "CAUSAL_LM" if isinstance(model, MultimodalForCausalLM) else None
    defaults = {"r": RANK, "lora_alpha": 2 * kwargs.get("r", RANK), "task_type": task}
    return LoraConfig(target_modules=modules, target_parameters=fused or None, **defaults | kwargs)
