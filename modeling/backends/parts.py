"""The parts of a stock model, found by its structure."""

from collections.abc import Iterator
from types import UnionType

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


def find_parts(model: PreTrainedModel) -> dict[str, list[str]]:
    """The full names of each part's modules. The connector is whatever has weights and belongs to no other part."""
    names = {module: name for name, module in model.named_modules()}
    parts = {
        "language": [names[model.get_decoder()]],
        "vision": [names[tower] for tower in find_towers(model, "image")],
        "audio": [names[tower] for tower in find_towers(model, "audio")],
    }
    head = model.get_output_embeddings()
    taken = [*(name for group in parts.values() for name in group), *([] if head is None else [names[head]])]
    connector = list(_others(model, "", taken))
    if not any(weight.ndim > 1 for name in connector for weight in model.get_submodule(name).parameters()):
        connector += [names[module] for tower in find_towers(model, "image") for module in _after_blocks(tower)]
    return {part: group for part, group in (parts | {"connector": connector}).items() if group}


def find_towers(model: PreTrainedModel, modality: str) -> list[nn.Module]:
    """The encoder that `get_encoder` knows, and those beside it that were built from a config for `modality`."""
    word, base = "audio" if modality == "audio" else "vision", model.base_model
    configs = [getattr(model.config, name, None) for name in model.config.sub_configs if word in name]
    beside = (module for module in base.children() if isinstance(module, PreTrainedModel))
    built = [module for module in beside if any(module.config is config for config in configs)]
    found = dict.fromkeys((model.get_encoder(modality=modality), *built))
    return [tower for tower in found if tower not in (None, model, base, model.get_decoder())]


def part_of(name: str, parts: dict[str, list[str]]) -> str:
    """The part of the module or weight `name`. Where a connector lies inside its tower, the innermost counts."""
    owners = {root: part for part, roots in parts.items() for root in roots if f"{name}.".startswith(f"{root}.")}
    return owners[max(owners, key=len)] if owners else "connector"


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that PEFT and bitsandbytes can replace, by their full names. The head is not among them."""
    head = model.get_output_embeddings()  # type: ignore[operator]
    excluded = set() if head is None else set(head.modules())
    # torch's attention reads the weight of its projection and never calls that.
    excluded |= {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and not (module in excluded or ".lora_" in name or _is_special(module))
    }


def _is_special(layer: nn.Linear) -> bool:
    """A model's own subclass, such as a router, computes something else than a linear layer does."""
    return type(layer).forward.__module__.startswith("transformers.models.")


def _others(module: nn.Module, prefix: str, taken: list[str]) -> Iterator[str]:
    """The outermost modules with weights that neither are nor hold one of those named in `taken`."""
    for name, child in module.named_children():
        if prefix + name in taken:
            continue
        if any(root.startswith(f"{prefix}{name}.") for root in taken):
            yield from _others(child, f"{prefix}{name}.", taken)
        elif next(child.parameters(), None) is not None:
            yield prefix + name


def _after_blocks(tower: nn.Module) -> list[nn.Module]:
    """The projections that follow a tower's blocks. They are the connector of a model that has none beside it."""
    children = list(tower.children())
    blocks = [index for index, child in enumerate(children) if holds(child, GradientCheckpointingLayer)]
    return [child for child in children[blocks[-1] + 1 :] if holds(child, nn.Linear | nn.Conv2d)] if blocks else []


def holds(module: nn.Module, kind: type | UnionType) -> bool:
    """Whether `module` or one inside it is of the class `kind`."""
    return any(isinstance(inner, kind) for inner in module.modules())
