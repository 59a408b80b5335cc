"""The runners of a served model and of its adapter's base, which use the same weights in turn."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from itertools import combinations
from typing import Any

from transformers import PreTrainedModel

from ..inference.feature_cache import FeatureCache
from ..inference.model_state import encoder_checksum
from ..inference.runner import Runner
from ..modeling.backends.choice import backend_of
from ..processors.core.processor import MultimodalProcessor
from .settings import BASE


class ServedModels:
    """`runners` has one for each name in `processors`. Their features take up to `feature_bytes` in all."""

    def __init__(
        self, model: PreTrainedModel, processors: Mapping[str, MultimodalProcessor], batch_size: int, feature_bytes: int
    ) -> None:
        self.model, self._is_base, self._base_only = model, False, ExitStack()
        # The runners get copies, because a tokenizer is not safe to share between threads.
        copies = {name: deepcopy(processor) for name, processor in processors.items()}
        caches = {
            name: FeatureCache(model, processor, feature_bytes // len(copies), evicts=True)
            for name, processor in copies.items()
        }
        if BASE in copies and self._has_same_encoders():
            caches = dict.fromkeys(copies, FeatureCache(model, copies[BASE], feature_bytes, evicts=True))
        options = {"num_beams": 1, "num_return_sequences": 1}
        self.runners = {name: Runner(model, copies[name], batch_size, options, caches[name]) for name in copies}

    def use(self, name: str | None) -> None:
        """Turn the adapter off for `BASE`, and on for any other name."""
        if self._is_base != (name == BASE):
            self._is_base = name == BASE
            self._base_only.close()
            if self._is_base:
                self._base_only.enter_context(_base_only(self.model))

    def check_shortcuts(self, modalities: Collection[str]) -> None:
        """Run all checks of a stock model now. Later they would hold up every request, and could not be interrupted."""
        for runner in self.runners.values():
            for count in range(len(modalities) + 1):
                for kinds in combinations(modalities, count):
                    runner.backend.feature_inputs(runner.processor, kinds)
                    runner.backend.takes_batches(runner.processor, kinds)
                    runner.backend.joins_caches(runner.processor, kinds)

    def _has_same_encoders(self) -> bool:
        tuned = encoder_checksum(backend_of(self.model))
        with _base_only(self.model):
            return tuned is not None and tuned == encoder_checksum(backend_of(self.model))


@contextmanager
def _base_only(model: Any) -> Iterator[None]:
    if hasattr(model, "get_base_model"):
        with model.disable_adapter():
            yield
        return
    model.disable_adapters()
    try:
        yield
    finally:
        model.enable_adapters()
