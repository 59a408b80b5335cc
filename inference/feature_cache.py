"""Running frozen encoders once per item, and not once per epoch, per reply or per command."""

import hashlib
from collections import OrderedDict
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..modeling.backends.base import evaluating, modalities_of
from ..modeling.backends.choice import backend_of
from ..modeling.backends.features import ItemFeatures
from ..modeling.core.adapters import reads_whole_prompt
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.sequences import TokenSequence
from .feature_files import FeatureFiles
from .model_state import autocast_dtypes, encoder_checksum, tensor_bytes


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
            digest.update(tensor_bytes(tensor))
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


class FeatureCache:
    """Gives the features of `FrozenItem`s. It keeps up to `budget` bytes of them in memory, and others in `files`.

    The frozen encoders must not change while it is in use. An item is encoded alone and in evaluation mode, so a hit
    and a miss give the same result and draw no random numbers. Without `evicts`, a full cache keeps what it has,
    because a next epoch would find each entry gone just before its use.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        processor: MultimodalProcessor,
        budget: int = 0,
        files: FeatureFiles | None = None,
        evicts: bool = False,
    ) -> None:
        self.backend, self.processor = backend_of(model), processor
        self.inputs = FrozenInputs(frozenset(self.backend.main_inputs.values()))
        self.budget, self.files, self.evicts, self.size = budget, files, evicts, 0
        self._entries: OrderedDict[bytes, ItemFeatures] = OrderedDict()
        self._checksums: dict[str, str | None] = {}  # Of the encoders, for each state of autocast.

    def is_safe(self, sequences: Sequence[TokenSequence]) -> bool:
        """Whether features can replace such media. A stock model is checked when it first meets a modality."""
        return bool(self.inputs.frozen and self.backend.feature_inputs(self.processor, modalities_of(sequences)))

    def replace_media(self, prompts: Sequence[TokenSequence]) -> tuple[Sequence[TokenSequence], dict[str, Any]]:
        """The prompts to collate for `generate`, and the further inputs that stand for their frozen media."""
        if reads_whole_prompt(self.backend.wrapper) or not self.is_safe(prompts):
            return prompts, {}
        bare, taken = zip(*map(self.inputs.split, prompts), strict=True)
        return bare, self.backend.encoder_inputs(self.features([item for items in taken for item in items]))

    def encode(self, items: Sequence[dict[str, torch.Tensor]]) -> list[ItemFeatures]:
        """As `Backend.encode`, for a model whose encoders are all frozen."""
        return self.features([FrozenItem.of(tensors) for tensors in items])

    def features(self, items: Sequence[FrozenItem]) -> list[ItemFeatures]:
        """The features of each item. Equal items are encoded once, even when the cache is full."""
        distinct = {item.key: item for item in items}
        found = {key: self._features(item) for key, item in distinct.items()}
        return [found[item.key] for item in items]

    def _features(self, item: FrozenItem) -> ItemFeatures:
        if item.key in self._entries:
            self._entries.move_to_end(item.key)
            return self._entries[item.key]
        with torch.no_grad(), evaluating(self.backend.model), self._as_in_inference():
            features = self._read_or_encode(item)
        if item.key in self._entries:  # In a server, another request may have encoded it meanwhile.
            return features
        while self.evicts and self._entries and self.size + features.nbytes > self.budget >= features.nbytes:
            self.size -= self._entries.popitem(last=False)[1].nbytes
        if self.size + features.nbytes <= self.budget:
            self._entries[item.key] = features.to("cpu", copy=True)
            self.size += features.nbytes
        return features

    def _read_or_encode(self, item: FrozenItem) -> ItemFeatures:
        if not (self.files and (encoder := self._encoder_checksum())):
            return self.backend.encode([item.tensors])[0]
        name = f"{encoder}-{item.key.hex()}"
        if (features := self.files.read(name)) is None:
            [features] = self.backend.encode([item.tensors])
            self.files.write(name, features)
        return features

    def _encoder_checksum(self) -> str | None:
        if (state := repr(autocast_dtypes())) not in self._checksums:
            self._checksums[state] = encoder_checksum(self.backend)
        return self._checksums[state]

    def _as_in_inference(self) -> AbstractContextManager[object]:
        """`Trainer` autocasts to the dtype that the weights have anyway. Without that, `eval` has the same features."""
        device = self.backend.device.type
        is_redundant = autocast_dtypes().get(device) == self.backend.model.dtype
        return torch.autocast(device, enabled=False) if is_redundant else nullcontext()


def _without(tensors: dict[str, torch.Tensor], names: Collection[str]) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name not in names}
