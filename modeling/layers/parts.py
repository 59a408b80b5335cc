"""Which of a model's parts each module and weight belongs to."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel


def backbone_of(model: PreTrainedModel) -> Any:
    """The `MultimodalModel` that `model` is or holds. This folder cannot import that class."""
    return model.base_model


def part_paths(model: PreTrainedModel) -> dict[str, list[str]]:
    """For each of the model's parts, the full names of its modules."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    return {part: [prefix + name for name in names] for part, names in backbone_of(model).parts.items()}


def part_of_each_weight(model: PreTrainedModel, head: str) -> dict[nn.Parameter, str]:
    """The head's weights go to the part `head`, unless they are tied to the embeddings."""
    backbone = backbone_of(model)
    prefixes = {f"{name}.": part for part, names in backbone.parts.items() for name in names}
    experts = {weight for module in backbone.lora_targets("experts") for weight in module.parameters()}
    parts = dict.fromkeys(model.get_output_embeddings().parameters(), head)
    for name, weight in backbone.named_parameters():
        # One part may lie inside another, as a connector inside its tower. The innermost one counts.
        prefix = max((prefix for prefix in prefixes if f"{name}.".startswith(prefix)), key=len)
        parts[weight] = "experts" if weight in experts else prefixes[prefix]
    return parts
