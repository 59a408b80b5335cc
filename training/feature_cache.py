"""Running frozen encoders once per item in a run, and not once per epoch or per reply."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import BatchFeature

from ..modeling.core.adapters import unwrap
from ..modeling.core.backbone import MAIN_INPUTS, MultimodalModel
from ..modeling.core.spans import Features, encoder_outputs_of, features_of
from ..processors.core.sequences import TokenSequence
from .collator import ChatCollator


@dataclass(frozen=True)
class FrozenItem:
    """An item's inputs to the frozen encoders. They alone decide its features, so their hash is its key."""

    tensors: dict[str, torch.Tensor]
    key: bytes

    @classmethod
    def of(cls, tensors: dict[str, torch.Tensor]) -> "FrozenItem":
        digest = hashlib.sha256()
        for name, tensor in sorted(tensors.items()):
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return cls(tensors, digest.digest())


def take_frozen(sequences: Iterable[TokenSequence], frozen: Collection[str]) -> list[FrozenItem]:
    """Remove the pixels and the audio features of the modalities `frozen` from `sequences`, and return them."""
    taken = {MAIN_INPUTS[modality] for modality in frozen}
    left = set(MAIN_INPUTS.values()) - taken
    items = []
    for item in (item for sequence in sequences for item in sequence.items if not item.modalities.isdisjoint(frozen)):
        items.append(FrozenItem.of({name: value for name, value in item.tensors.items() if name not in left}))
        item.tensors = {name: value for name, value in item.tensors.items() if name not in taken}
    return items


class ItemCollator(ChatCollator):
    """Hands the media of the modalities `frozen` to a `FeatureCache`, item by item, in place of the joined pixels."""

    frozen: frozenset[str] = frozenset()

    def __call__(self, rows: Sequence[Mapping[str, Any] | TokenSequence]) -> BatchFeature:
        encoded = [self.encode(example).truncated(self.max_length) for example in rows]
        items = take_frozen(encoded, self.frozen)
        batch = super().__call__(encoded)  # type: ignore[arg-type]
        if items:
            batch["frozen_items"] = items
        return batch

    def encode(self, example: Mapping[str, Any] | TokenSequence) -> TokenSequence:
        return example if isinstance(example, TokenSequence) else super().encode(example)


class FeatureCache:
    """Gives the features of `FrozenItem`s, and caches up to `budget` bytes of them.

    An item is encoded alone and in evaluation mode, so a hit and a miss give the same result and draw no random
    numbers. A full cache evicts nothing, because the next epoch would find each entry gone just before its use.
    With a `reference` model, a modality counts as frozen only if both give it the same features.
    """

    def __init__(self, model: torch.nn.Module, budget: int, reference: torch.nn.Module | None = None) -> None:
        self.backbone = backbone = unwrap(model).base_model
        other = None if reference is None else unwrap(reference).base_model
        self.modalities = frozenset(name for name in backbone.config.loaded_modalities if self._is_frozen(name, other))
        self.budget, self.size = budget, 0
        self._entries: dict[bytes, Features] = {}

    def attach(self) -> "FeatureCache":
        """Turn `frozen_items` into features inside each call of the model, where the run's autocast applies."""
        self.backbone.register_forward_pre_hook(self._supply, with_kwargs=True)
        return self

    def features(self, items: Sequence[FrozenItem]) -> list[Features]:
        """The features of each item. Equal items are encoded once, even when the cache is full."""
        distinct = {item.key: item for item in items}
        found = {key: self._entries.get(key) or self._encode(item) for key, item in distinct.items()}
        return [found[item.key] for item in items]

    def _supply(self, backbone: MultimodalModel, args: object, kwargs: dict[str, Any]) -> tuple[object, dict[str, Any]]:
        outputs = encoder_outputs_of(self.features(kwargs.pop("frozen_items", ())))
        return args, (kwargs | {"mm_encoder_outputs": outputs} if outputs else kwargs)

    @torch.no_grad()
    def _encode(self, item: FrozenItem) -> Features:
        backbone, training = self.backbone, self.backbone.training
        try:
            media = {name: tensor.to(backbone.device) for name, tensor in item.tensors.items()}
            features = features_of(backbone.eval().encode_media(media))
        finally:
            backbone.train(training)
        size = sum(tensor.nbytes for tensors in features.values() for tensor in tensors)
        if self.size + size <= self.budget:
            # A copy, since a view would keep the whole of a larger tensor alive.
            self._entries[item.key] = {
                name: [part.to("cpu", copy=True) for part in parts] for name, parts in features.items()
            }
            self.size += size
        return features

    def _is_frozen(self, modality: str, reference: torch.nn.Module | None) -> bool:
        """Whether nothing is trained outside the decoder and the towers of other modalities."""
        backbone = self.backbone
        towers = {backbone.get_encoder(name) for name in backbone.config.loaded_modalities}
        others = (backbone.get_decoder(), *(towers - {backbone.get_encoder(modality)}))
        elsewhere = {weight for module in others for weight in module.parameters()}
        outside = {name: weight for name, weight in backbone.named_parameters() if weight not in elsewhere}
        copies = outside if reference is None else dict(reference.named_parameters())
        return not any(weight.requires_grad for weight in outside.values()) and all(
            name in copies and (copies[name] is weight or copies[name].to(weight.device).equal(weight))
            for name, weight in outside.items()
        )
