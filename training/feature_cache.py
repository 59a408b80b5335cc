"""Leaving the media of frozen encoders out of a training batch, and supplying it from the cache of features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import BatchFeature

from ..inference.feature_cache import FeatureCache, FrozenInputs, FrozenItem
from ..modeling.backends.choice import backend_of
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.sequences import TokenSequence
from .collator import ChatCollator

_FROZEN = "frozen_media"  # The key of a batch's `FrozenMedia`.


@dataclass(frozen=True)
class FrozenMedia:
    """The items that were left out of a batch, and its whole sequences for a model that needs the pixels after all."""

    items: list[FrozenItem]
    sequences: list[TokenSequence]


class ItemCollator(ChatCollator):
    """Leaves the media of frozen encoders out of a batch, item by item. `TrainingCache.completed` then supplies it."""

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


class TrainingCache(FeatureCache):
    """It serves only the encoders that are not trained.

    With a `reference` model, a modality counts as frozen only if both give it the same features.
    """

    def __init__(
        self, model: torch.nn.Module, processor: MultimodalProcessor, reference: torch.nn.Module | None = None
    ) -> None:
        super().__init__(model, processor)
        names = {name: modality for modality, name in self.backend.main_inputs.items()}
        loaded = self.backend.modalities
        frozen = {name for name in names if names[name] in loaded and self._is_frozen(names[name], reference)}
        self.inputs = FrozenInputs(frozenset(frozen), frozenset(names.keys() - frozen))

    def completed(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The model's inputs for a batch from `ItemCollator`."""
        inputs = dict(batch)
        if media := inputs.pop(_FROZEN, None):
            if self.is_safe(media.sequences):
                inputs |= self.backend.encoder_inputs(self.features(media.items))
            else:
                inputs = dict(self.processor.collate(media.sequences, "right")) | inputs
        return self.backend.placed(inputs)

    def _is_frozen(self, modality: str, reference: torch.nn.Module | None) -> bool:
        weights = self.backend.feature_weights(modality)
        copies = weights if reference is None else dict(backend_of(reference).model.named_parameters())
        return not any(weight.requires_grad for weight in weights.values()) and all(
            name in copies and (copies[name] is weight or copies[name].to(weight.device).equal(weight))
            for name, weight in weights.items()
        )
