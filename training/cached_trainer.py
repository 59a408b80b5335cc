"""The base of all of polyvlm's trainers: frozen encoders run outside of the model's passes."""

from typing import Any

import torch
from transformers import Trainer

from ..inference.feature_cache import FrozenInputs
from ..processors.core.processor import MultimodalProcessor
from .feature_cache import TrainingCache


class CachedTrainer(Trainer):
    feature_cache: TrainingCache

    def _make_cache(
        self, model: torch.nn.Module, processor: MultimodalProcessor, reference: torch.nn.Module | None
    ) -> None:
        self.feature_cache = TrainingCache(model, processor, reference)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:  # All processes must then run the same encoders.
            self.feature_cache.inputs = FrozenInputs()

    def _with_features(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The model's inputs for a batch from `ItemCollator`."""
        with self.accelerator.autocast():
            return self.feature_cache.completed(batch)
