"""Running frozen encoders once per item in a run, and not once per epoch or per reply."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import BatchFeature

from ..modeling.backends.base import evaluating, modalities_of
from ..modeling.backends.choice import backend_of
from ..modeling.backends.features import ItemFeatures
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.sequences import TokenSequence
from .collator import ChatCollator

_FROZEN = "frozen_media"  # The key of a batch's `FrozenMedia`.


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


@dataclass(frozen=True)
class FrozenInputs:
    """The names of the model's main inputs, such as `pixel_values`, that go to frozen and to trained encoders."""

    frozen: frozenset[str] = frozenset()
    trained: frozenset[str] = frozenset()

    def split(self, sequence: TokenSequence) -> tuple[TokenSequence, list[FrozenItem]]:
        """`sequence` without its frozen inputs, and the items that had some."""
        taken = (item.tensors for item in sequence.items if item.tensors.keys() & self.frozen)
        left = [replace(item, tensors=_without(item.tensors, self.frozen)) for item in sequence.items]
        return replace(sequence, items=left), [FrozenItem.of(_without(tensors, self.trained)) for tensors in taken]


@dataclass(frozen=True)
class FrozenMedia:
    """The items that were left out of a batch, and its whole sequences for a model that needs the pixels after all."""

    items: list[FrozenItem]
    sequences: list[TokenSequence]


class ItemCollator(ChatCollator):
    """Leaves the media of frozen encoders out of a batch, item by item. `FeatureCache.completed` then supplies it."""

    inputs = FrozenInputs()

    def __call__(self, rows: Sequence[Mapping[str, Any] | TokenSequence]) -> BatchFeature:
        encoded = [self.encode(example).truncated(self.max_length) for example in rows]
        bare, taken = zip(*map(self.inputs.split, encoded), strict=True)
        batch = super().__call__(bare)
        if any(taken):
            batch[_FROZEN] = FrozenMedia([item for items in taken for item in items], encoded)
        return batch

    def encode(self, example: Mapping[str, Any] | TokenSequence) -> TokenSequence:
        return example if isinstance(example, TokenSequence) else super().encode(example)


class FeatureCache:
    """Gives the features of `FrozenItem`s, and caches up to `budget` bytes of them.

    An item is encoded alone and in evaluation mode, so a hit and a miss give the same result and draw no random
    numbers. A full cache evicts nothing, because the next epoch would find each entry gone just before its use.
    With a `reference` model, a modality counts as frozen only if both give it the same features.
    """

    def __init__(
        self, model: torch.nn.Module, processor: MultimodalProcessor, reference: torch.nn.Module | None = None
    ) -> None:
        self.backend, self.processor = backend_of(model), processor
        names = {name: modality for modality, name in self.backend.main_inputs.items()}
        loaded = self.backend.modalities
        frozen = {name for name in names if names[name] in loaded and self._is_frozen(names[name], reference)}
        self.inputs = FrozenInputs(frozenset(frozen), frozenset(names.keys() - frozen))
        self.budget = self.size = 0
        self._entries: dict[bytes, ItemFeatures] = {}

    def is_safe(self, sequences: Sequence[TokenSequence]) -> bool:
        """Whether features can replace such media. A stock model is checked when it first meets a modality."""
        return bool(self.inputs.frozen and self.backend.feature_inputs(self.processor, modalities_of(sequences)))

    def completed(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The model's inputs for a batch from `ItemCollator`."""
        inputs = dict(batch)
        if media := inputs.pop(_FROZEN, None):
            if self.is_safe(media.sequences):
                inputs |= self.backend.encoder_inputs(self.features(media.items))
            else:
                inputs = dict(self.processor.collate(media.sequences, "right")) | inputs
        return self.backend.placed(inputs)

    def features(self, items: Sequence[FrozenItem]) -> list[ItemFeatures]:
        """The features of each item. Equal items are encoded once, even when the cache is full."""
        distinct = {item.key: item for item in items}
        found = {key: self._entries.get(key) or self._encode(item) for key, item in distinct.items()}
        return [found[item.key] for item in items]

    def _encode(self, item: FrozenItem) -> ItemFeatures:
        with torch.no_grad(), evaluating(self.backend.model):
            [features] = self.backend.encode([item.tensors])
        if self.size + features.nbytes <= self.budget:
            self._entries[item.key] = features.to("cpu", copy=True)
            self.size += features.nbytes
        return features

    def _is_frozen(self, modality: str, reference: torch.nn.Module | None) -> bool:
        weights = self.backend.feature_weights(modality)
        copies = weights if reference is None else dict(backend_of(reference).model.named_parameters())
        return not any(weight.requires_grad for weight in weights.values()) and all(
            name in copies and (copies[name] is weight or copies[name].to(weight.device).equal(weight))
            for name, weight in weights.items()
        )


def _without(tensors: dict[str, torch.Tensor], names: frozenset[str]) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name not in names}
