"""Merging a LoRA adapter one tensor at a time, so that the model need not fit in memory."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel

from ..modeling.core.adapters import vocabulary_of
from ..modeling.layers.names import Slot, renamer
from ..utils.errors import InputError
from .json_files import read_object
from .model_files import ADAPTER_CONFIG

MERGE_WITH_PEFT = "Merge it with PEFT's `merge_and_unload`, save that model and export it."
_LAYER_KEY = re.compile(
    r"(?P<layer>(?P<module>.+?)(\.base_layer)*)\.(?P<role>lora_[AB]\.(weight|bias)|lora_embedding_[AB]"
    r"|lora_magnitude_vector|token_adapter\.trainable_tokens_delta)"
)
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")
# The keys of `LoraConfig` that may be set. An adapter that sets any other, also one of a later PEFT, is refused.
_KNOWN_OPTIONS = {
    # The merge implements these.
    *("lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "target_parameters"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "init_lora_weights"),
    # The saved tensors show what these did.
    *("r", "rank_pattern", "bias", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These do not change what a trained adapter computes in a chat model.
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "eva_config", "megatron_core", "qalora_group_size"),
    "runtime_config",
}
# The values of `init_lora_weights` that leave the base weights as they are.
_KNOWN_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass
class Change:
    """What an adapter does to one tensor of the model. The steps apply in this order."""

    replacement: torch.Tensor | None = None  # From `modules_to_save`, or a saved embedding table.
    # The update is `scaling * up @ down`. For fused experts both factors have a first axis of experts.
    factors: tuple[torch.Tensor, torch.Tensor] | None = None
    scaling: float = 1
    magnitude: torch.Tensor | None = None  # DoRA's magnitudes, with length 1 on the axes that a norm covers.
    rows: tuple[list[int], torch.Tensor] | None = None  # The ids of trainable tokens, and their new rows.
    bias_update: torch.Tensor | None = None  # From `lora_bias`.

    def apply(self, weight: torch.Tensor, slot: Slot) -> torch.Tensor:
        """The merged value of a stored `weight`, in float32. `slot` says which part of the model's tensor it is."""
        if self.replacement is not None:
            weight = slot.cut(self.replacement)
        if not weight.is_floating_point():
            return weight
        weight = weight.to(torch.float32, copy=True)
        if self.factors:
            up, down = self.factors
            if slot.expert is not None:
                up, down = slot.cut(up), down[slot.expert]
            weight += (up.float() @ down.float()).mul_(self.scaling).view_as(weight)
        if self.magnitude is not None:
            axes = [axis for axis, size in enumerate(self.magnitude.shape) if size == 1]
            weight *= self.magnitude / torch.linalg.vector_norm(weight, dim=axes, keepdim=True)
        if self.rows:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, self.length(len(weight)) - len(weight)))
            weight[self.rows[0]] = self.rows[1].float()
        return weight if self.bias_update is None else weight + self.bias_update

    def length(self, before: int) -> int:
        """The number of rows after merging, which grows if the adapter trained new tokens."""
        return max(before, *(index + 1 for index in self.rows[0])) if self.rows else before


def head_and_embeddings(model: PreTrainedModel) -> tuple[str, str]:
    """The names of those two weights. The head's is empty if the model does not say which module that is."""
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    return names.get(model.get_output_embeddings(), ""), names[model.get_input_embeddings()]


class Adapter:
    """A saved adapter. `changes` maps the names of `model`'s tensors to their changes; `model` needs no weights."""

    def __init__(self, folder: Path, model: PreTrainedModel) -> None:
        self.settings = read_object(folder / ADAPTER_CONFIG)
        _require_known_variant(self.settings)
        self.changes: dict[str, Change] = defaultdict(Change)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._rename = renamer(model, further=getattr(model, "adapter_names", ()))
        self._tables = head_and_embeddings(model)
        self._transposed = {name for name, module in model.named_modules() if getattr(module, "is_transposed", False)}
        layers: dict[tuple[str, str], dict[str, torch.Tensor]] = defaultdict(dict)
        weights = _read_weights(folder)
        vocabulary_of(model.config, weights, self.settings)  # It refuses new tokens that have no weights.
        for key, tensor in weights.items():
            key = key.removeprefix("base_model.model.")
            if match := _LAYER_KEY.fullmatch(key):
                layers[match["module"], match["layer"]][match["role"]] = tensor
            elif ".original_module." not in key:
                self._add_replacement(_WRAPPERS.sub("", key), tensor)
        for (module, _), tensors in layers.items():
            self._add_layer(module, tensors)
        if not self.changes:
            raise InputError(f"the adapter in {folder} has no weights. Save it again.")
        self.changes = dict(self.changes)

    def share_tied(self, head: str, embeddings: str) -> None:
        """Copy changes between a tied head and embedding table, where PEFT applies them to the shared tensor."""
        saved = tuple(self.settings.get("modules_to_save") or ())
        for name, other in ((head, embeddings), (embeddings, head)):
            if change := self.changes.get(name):
                twin = self.changes.setdefault(other, Change())
                is_copy = name.removesuffix(".weight").endswith(saved) and not self.settings.get("ensure_weight_tying")
                if twin.replacement is None and not is_copy:
                    twin.replacement = change.replacement
                twin.rows = twin.rows or change.rows

    def _find(self, key: str) -> str:
        if (name := self._rename(key)) not in self._shapes:
            raise _mismatch(key, "matches no weight of the base model")
        return name

    def _add_replacement(self, key: str, tensor: torch.Tensor) -> None:
        name = self._find(key)
        first_axis = 1 if name in self._tables else 0  # The vocabulary may have been resized.
        if tensor.shape[first_axis:] != self._shapes[name][first_axis:]:
            raise _mismatch(key, f"has the shape {tuple(tensor.shape)}, not {tuple(self._shapes[name])}")
        self.changes[name].replacement, self._shapes[name] = tensor, tensor.shape

    def _add_layer(self, module: str, tensors: dict[str, torch.Tensor]) -> None:
        if (rows := tensors.pop("token_adapter.trainable_tokens_delta", None)) is not None:
            ids = self.settings["trainable_token_indices"]
            if isinstance(ids, dict):
                ids = ids[next(filter(module.endswith, ids), next(iter(ids)))]
            self.changes[self._find(f"{module}.weight")].rows = (ids, rows)
            return
        if is_table := tensors.keys() >= {"lora_embedding_A", "lora_embedding_B"}:
            up, down = tensors["lora_embedding_A"].T, tensors["lora_embedding_B"].T
        elif tensors.keys() >= {"lora_A.weight", "lora_B.weight"}:  # A convolution's have more than two axes.
            up, down = tensors["lora_B.weight"].flatten(1), tensors["lora_A.weight"].flatten(1)
        else:
            raise _mismatch(module, "lacks one of its two factors")

        target, name = self._target(module, up, down)
        shape, change = self._shapes[name], self.changes[name]
        if not name.endswith(".weight") and len(shape) == 3:
            up, down = up.unflatten(1, (-1, shape[0])).permute(2, 0, 1), down.unflatten(0, (shape[0], -1))
            if self._is_transposed(name):
                up, down = down.mT, up.mT
        change.factors, change.scaling = (up, down), self._scaling(target, rank=up.shape[-1])
        if self.settings.get("use_dora"):
            if "lora_magnitude_vector" not in tensors:
                raise _mismatch(module, "lacks DoRA's magnitudes")
            spread = (1, -1) if is_table else (-1, *[1] * (len(shape) - 1))
            change.magnitude = tensors["lora_magnitude_vector"].float().reshape(spread)
        if "lora_B.bias" in tensors:
            self.changes[self._find(f"{module}.bias")].bias_update = change.scaling * tensors["lora_B.bias"].float()

    def _target(self, module: str, up: torch.Tensor, down: torch.Tensor) -> tuple[str, str]:
        """The target of a pair of factors: its name for `alpha_pattern`, and the name of its tensor in the model."""
        # The keys do not say which of a module's parameters is meant, but no two have the same shape.
        patterns = self.settings.get("target_parameters") or ()
        parameters = [f"{module}.{pattern.rpartition('.')[2]}" for pattern in patterns]
        for target in filter(self._is_targeted, dict.fromkeys(parameters)):
            name, shape = self._rename(target), (len(up), down.shape[1])
            if self._shapes.get(name, ())[-2:] == (shape[::-1] if self._is_transposed(name) else shape):
                return target, name
        name = self._find(f"{module}.weight")
        rows, *other_axes = self._shapes[name]
        if (rows, math.prod(other_axes), len(down)) != (len(up), down.shape[1], up.shape[1]):
            raise _mismatch(module, f"is for a weight of {len(up)} by {down.shape[1]}, not {tuple(self._shapes[name])}")
        return module, name

    def _is_transposed(self, name: str) -> bool:
        """Whether these fused experts have their inputs' axis before their outputs'."""
        return name.rpartition(".")[0] in self._transposed

    def _is_targeted(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{pattern}") for pattern in self.settings["target_parameters"])

    def _scaling(self, target: str, rank: int) -> float:
        from peft.utils.other import get_pattern_key

        patterns = self.settings.get("alpha_pattern") or {}
        alpha = patterns.get(get_pattern_key(list(patterns), target), self.settings["lora_alpha"])
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)


def _require_known_variant(settings: dict[str, Any]) -> None:
    initialization = str(settings.get("init_lora_weights", True)).lower()
    if settings.get("peft_type") != "LORA":
        cause = f"is of type {settings.get('peft_type')}, and only LoRA is merged"
    elif initialization not in _KNOWN_INITIALIZATIONS:
        cause = f"was initialized with `{initialization}`, which may have changed the base weights too"
    elif unknown := sorted(name for name, value in settings.items() if value and name not in _KNOWN_OPTIONS):
        cause = f"sets `{unknown[0]}`, which an export cannot merge"
    else:
        return
    raise InputError(f"the adapter {cause}. {MERGE_WITH_PEFT}")


def _read_weights(folder: Path) -> dict[str, torch.Tensor]:
    from peft import load_peft_weights

    if not any((folder / f"adapter_model.{suffix}").is_file() for suffix in ("safetensors", "bin")):
        raise InputError(f"{folder} has an {ADAPTER_CONFIG} but no adapter_model.safetensors. Get a complete copy.")
    try:
        return load_peft_weights(str(folder), device="cpu")
    except SafetensorError as error:
        raise InputError(f"the adapter's weights in {folder} are damaged ({error}). Get a complete copy.") from None


def _mismatch(key: str, cause: str) -> InputError:
    return InputError(f"the adapter's `{key}` {cause}. Check that it is whole and was trained on this base model.")
