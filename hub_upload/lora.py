"""A LoRA adapter as changes to single tensors, so that it merges without the model in memory."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ..modeling.core.adapters import vocabulary_of
from ..modeling.core.causal_lm import MultimodalForCausalLM
from ..modeling.layers.names import Slot, renamer
from ..utils.errors import InputError
from .documents import read_document
from .source import ADAPTER_CONFIG

_LAYER_KEY = re.compile(
    r"(?P<layer>(?P<module>.+?)(\.base_layer)*)\.(?P<role>lora_[AB]\.(weight|bias)|lora_embedding_[AB]"
    r"|lora_magnitude_vector|token_adapter\.trainable_tokens_delta)"
)
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")
# Variants whose result is no sum of the base weights and a product of two factors.
_UNMERGEABLE = ["alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"]
_UNMERGEABLE += ["use_bdlora", "use_qalora"]
_CHANGES_THE_BASE = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


@dataclass
class Change:
    """What an adapter does to one tensor of the model. The steps apply in this order."""

    whole: torch.Tensor | None = None
    # The update is `scaling * up @ down`. For fused experts both factors have a first axis of experts.
    factors: tuple[torch.Tensor, torch.Tensor] | None = None
    scaling: float = 1
    magnitude: torch.Tensor | None = None  # DoRA's, shaped to broadcast over the axes that each norm covers.
    rows: tuple[list[int], torch.Tensor] | None = None
    shift: torch.Tensor | None = None

    def apply(self, weight: torch.Tensor, slot: Slot) -> torch.Tensor:
        """The new value of `weight`, which is the part `slot` of the tensor."""
        if self.whole is not None:
            weight = slot.cut(self.whole)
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
        return weight if self.shift is None else weight + self.shift

    def length(self, before: int) -> int:
        """The length of the first axis, which `rows` for new tokens add to."""
        return max(before, *(index + 1 for index in self.rows[0])) if self.rows else before


class Adapter:
    """`changes` has the change to each tensor of `model`, which may be on the meta device."""

    def __init__(self, folder: Path, model: MultimodalForCausalLM) -> None:
        self.settings = read_document(folder / ADAPTER_CONFIG)
        _require_plain_lora(self.settings)
        self.changes: dict[str, Change] = defaultdict(Change)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._rename = renamer(model, further=model.adapter_names)
        [self._tables] = model._tied_weights_keys.items()
        layers: dict[tuple[str, str], dict[str, torch.Tensor]] = defaultdict(dict)
        weights = _read_weights(folder)
        vocabulary_of(model.config, weights, self.settings)  # It refuses new tokens that have no weights.
        for key, tensor in weights.items():
            key = key.removeprefix("base_model.model.")
            if match := _LAYER_KEY.fullmatch(key):
                layers[match["module"], match["layer"]][match["role"]] = tensor
            elif ".original_module." not in key:
                self._add_whole(_WRAPPERS.sub("", key), tensor)
        for (module, _), tensors in layers.items():
            self._add_layer(module, tensors)
        if not self.changes:
            raise InputError(f"the adapter in {folder} has no weights. Save it again.")
        self.changes = dict(self.changes)

    def share(self, head: str, embeddings: str) -> None:
        """For a tied pair, give each what PEFT applies to the tensor that they have in common."""
        saved = tuple(self.settings.get("modules_to_save") or ())
        for name, other in ((head, embeddings), (embeddings, head)):
            if change := self.changes.get(name):
                twin = self.changes.setdefault(other, Change())
                is_copy = name.removesuffix(".weight").endswith(saved) and not self.settings.get("ensure_weight_tying")
                if twin.whole is None and not is_copy:
                    twin.whole = change.whole
                twin.rows = twin.rows or change.rows

    def _find(self, key: str) -> str:
        if (name := self._rename(key)) not in self._shapes:
            raise _misfit(key, "matches no weight of the base model")
        return name

    def _add_whole(self, key: str, tensor: torch.Tensor) -> None:
        name = self._find(key)
        free = int(name in self._tables)  # The vocabulary may have been resized.
        if tensor.shape[free:] != self._shapes[name][free:]:
            raise _misfit(key, f"has the shape {tuple(tensor.shape)}, not {tuple(self._shapes[name])}")
        self.changes[name].whole, self._shapes[name] = tensor, tensor.shape

    def _add_layer(self, module: str, tensors: dict[str, torch.Tensor]) -> None:
        if (rows := tensors.pop("token_adapter.trainable_tokens_delta", None)) is not None:
            ids = self.settings["trainable_token_indices"]
            if isinstance(ids, dict):
                ids = ids[next(filter(module.endswith, ids), next(iter(ids)))]
            self.changes[self._find(f"{module}.weight")].rows = (ids, rows)
            return
        if is_table := tensors.keys() >= {"lora_embedding_A", "lora_embedding_B"}:
            up, down = tensors["lora_embedding_A"].T, tensors["lora_embedding_B"].T
        elif tensors.keys() >= {"lora_A.weight", "lora_B.weight"}:  # A convolution's have further axes.
            up, down = tensors["lora_B.weight"].flatten(1), tensors["lora_A.weight"].flatten(1)
        else:
            raise _misfit(module, "lacks one of its two factors")

        target, name = self._target(module, up, down)
        shape, change = self._shapes[name], self.changes[name]
        if not name.endswith(".weight") and len(shape) == 3:
            up, down = up.unflatten(1, (-1, shape[0])).permute(2, 0, 1), down.unflatten(0, (shape[0], -1))
        change.factors, change.scaling = (up, down), self._scaling(target, rank=up.shape[-1])
        if self.settings.get("use_dora"):
            if "lora_magnitude_vector" not in tensors:
                raise _misfit(module, "lacks DoRA's magnitudes")
            spread = (1, -1) if is_table else (-1, *[1] * (len(shape) - 1))
            change.magnitude = tensors["lora_magnitude_vector"].float().reshape(spread)
        if "lora_B.bias" in tensors:
            self.changes[self._find(f"{module}.bias")].shift = change.scaling * tensors["lora_B.bias"].float()

    def _target(self, module: str, up: torch.Tensor, down: torch.Tensor) -> tuple[str, str]:
        """What the factors adapt, as the adapter's patterns spell it and as the model names it."""
        # The keys do not say which of a module's parameters is meant, but no two have the same shape.
        patterns = self.settings.get("target_parameters") or ()
        parameters = [f"{module}.{pattern.rpartition('.')[2]}" for pattern in patterns]
        for target in filter(self._is_targeted, dict.fromkeys(parameters)):
            if self._shapes.get(self._rename(target), ())[-2:] == (len(up), down.shape[1]):
                return target, self._rename(target)
        name = self._find(f"{module}.weight")
        rows, *other_axes = self._shapes[name]
        if (rows, math.prod(other_axes), len(down)) != (len(up), down.shape[1], up.shape[1]):
            raise _misfit(module, f"is for a weight of {len(up)} by {down.shape[1]}, not {tuple(self._shapes[name])}")
        return module, name

    def _is_targeted(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{pattern}") for pattern in self.settings["target_parameters"])

    def _scaling(self, target: str, rank: int) -> float:
        from peft.utils.other import get_pattern_key

        patterns = self.settings.get("alpha_pattern") or {}
        alpha = patterns.get(get_pattern_key(list(patterns), target), self.settings["lora_alpha"])
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)


def _require_plain_lora(settings: dict[str, Any]) -> None:
    start = str(settings.get("init_lora_weights")).lower()
    if settings.get("peft_type") != "LORA":
        cause = f"is of type {settings.get('peft_type')}, and only LoRA is merged"
    elif start.startswith(_CHANGES_THE_BASE):
        cause = f"was started with {start}, which changes the base weights too"
    elif used := [option for option in _UNMERGEABLE if settings.get(option)]:
        cause = f"uses `{used[0]}`, which is not merged"
    else:
        return
    raise InputError(f"the adapter {cause}. Merge it with PEFT's `merge_and_unload`, save that model and export it.")


def _read_weights(folder: Path) -> dict[str, torch.Tensor]:
    from peft import load_peft_weights

    if not any((folder / f"adapter_model.{suffix}").is_file() for suffix in ("safetensors", "bin")):
        raise InputError(f"{folder} has an {ADAPTER_CONFIG} but no adapter_model.safetensors. Get a complete copy.")
    try:
        return load_peft_weights(str(folder), device="cpu")
    except SafetensorError as error:
        raise InputError(f"the adapter's weights in {folder} are damaged ({error}). Get a complete copy.") from None


def _misfit(key: str, cause: str) -> InputError:
    return InputError(f"the adapter's `{key}` {cause}. Check that it is whole and was trained on this base model.")
