"""What the encoders make of one item, and joining that of several into `mm_encoder_outputs`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils import ModelOutput

_TOWER_STATES = ("last_hidden_state", "hidden_states", "attentions")  # They are large, and no decoder reads them.


@dataclass(frozen=True)
class ItemFeatures:
    """For each modality, the class of `get_<modality>_features`'s output and the fields that the decoder reads."""

    classes: Mapping[str, type[ModelOutput]]
    fields: Mapping[str, Mapping[str, Any]]

    @classmethod
    def of(cls, outputs: Mapping[str, ModelOutput]) -> "ItemFeatures":
        fields = {
            modality: {name: value for name, value in output.items() if name not in _TOWER_STATES}
            for modality, output in outputs.items()
        }
        return cls({modality: type(output) for modality, output in outputs.items()}, fields)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in _tensors(self.fields))

    def to(self, device: torch.device | str, copy: bool = False) -> "ItemFeatures":
        """With `copy`, no tensor is a view that keeps a larger one alive."""
        return ItemFeatures(self.classes, _moved(self.fields, device, copy))


def join_features(items: Sequence[ItemFeatures]) -> dict[str, ModelOutput]:
    """`mm_encoder_outputs` for `items` in the batch's order. The objects are new, since beam search edits them."""
    outputs = {}
    for modality, output_class in {name: kind for item in items for name, kind in item.classes.items()}.items():
        parts = [item.fields[modality] for item in items if modality in item.fields]
        fields = {name: _joined([part[name] for part in parts], name != "pooler_output") for name in parts[0]}
        outputs[modality] = output_class(**fields)
    return outputs


def _joined(values: Sequence[Any], is_per_layer: bool) -> Any:
    """A list in `pooler_output` runs over the items or their tiles. One in another field runs over layers."""
    if isinstance(values[0], torch.Tensor):
        return torch.cat(list(values))
    if is_per_layer:
        return [_joined(layer, False) for layer in zip(*values, strict=True)]
    return [tensor for value in values for tensor in value]


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(inner)


def _moved(value: Any, device: torch.device | str, copy: bool) -> Any:
    if isinstance(value, Mapping):
        return {name: _moved(inner, device, copy) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_moved(inner, device, copy) for inner in value]
    return value.to(device, copy=copy) if isinstance(value, torch.Tensor) else value
