"""The interface of a backend, and the steps that are the same for every model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import BatchFeature, Cache, DynamicCache, GenerationConfig, PreTrainedModel
from transformers.utils import ModelOutput

from ...processors.core.processor import MultimodalProcessor
from ...processors.core.sequences import TokenSequence
from .features import ItemFeatures, join_features

# Whatever the checkpoint's generation config says, these make `generate` read each prompt once, in one piece.
_ONE_PASS: dict[str, object] = {
    "max_new_tokens": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "do_sample": False,
    "disable_compile": True,
}
_ONE_PASS |= dict.fromkeys(("min_new_tokens", "min_length", "stop_strings", "prefill_chunk_size"))


class Backend(ABC):
    """`wrapper` is what the caller has, and `model` is the `inner_model`.

    The methods that take a processor and modalities say whether a shortcut is safe for prompts with such media. For a
    stock model, the first such call runs a check.
    """

    is_stock: ClassVar[bool]

    def __init__(self, model: nn.Module) -> None:
        self.wrapper: Any = model
        self.model: Any = inner_model(model)

    # What the model is made of. These work on the meta device.

    @property
    @abstractmethod
    def modalities(self) -> tuple[str, ...]:
        """The media that the model has encoders for."""

    @property
    @abstractmethod
    def parts(self) -> dict[str, list[str]]:
        """The full names of the modules of `language`, `vision`, `audio` and `connector`. The main one comes first."""

    @property
    @abstractmethod
    def main_inputs(self) -> dict[str, str]:
        """For each modality whose features the model takes as `mm_encoder_outputs`, the input that they replace."""

    @abstractmethod
    def lora_targets(self, part: str) -> list[nn.Module]:
        """The modules of `part` that an adapter can learn in: linear layers, or experts with fused weights."""

    @abstractmethod
    def part_of_each_weight(self, head: str) -> dict[nn.Parameter, str]:
        """The head's weights go to the part `head`, unless they are tied to the embeddings."""

    @abstractmethod
    def quantized_modules(self) -> list[str]:
        """The full names of the modules that `quantize=` takes, in a model that is not quantized yet."""

    @abstractmethod
    def tower(self, modality: str) -> nn.Module | None:
        """The encoder for one of `modalities`, or None if the model has no such module."""

    @abstractmethod
    def feature_weights(self, modality: str) -> dict[str, nn.Parameter]:
        """The weights that may decide the features of `modality`, by their full names."""

    def encoder_modules(self) -> dict[str, nn.Module]:
        """The modules outside of the decoder and the head, by their full names."""
        others = (self.model.get_decoder(), self.model.get_output_embeddings())
        elsewhere = {inner for module in others if module is not None for inner in module.modules()}
        return {name: module for name, module in self.model.named_modules() if module not in elsewhere}

    def _weights_outside(self, modules: Collection[nn.Module | None]) -> dict[str, nn.Parameter]:
        others = (self.model.get_decoder(), self.model.get_output_embeddings(), *modules)
        elsewhere = {weight for module in others if module is not None for weight in module.parameters()}
        return {name: weight for name, weight in self.model.named_parameters() if weight not in elsewhere}

    # The shortcuts.

    @abstractmethod
    def feature_inputs(
        self, processor: MultimodalProcessor, modalities: Collection[str], may_check: bool = True
    ) -> frozenset[str]:
        """The inputs, such as `pixel_values`, that features can replace. Without `may_check`, no check is run."""

    @abstractmethod
    def takes_batches(self, processor: MultimodalProcessor, modalities: Collection[str]) -> bool:
        """Whether a prompt gets the same reply in a left-padded batch as alone."""

    @abstractmethod
    def reuses_cache(self, processor: MultimodalProcessor, modalities: Collection[str]) -> bool:
        """Whether `generate` can go on from the cache of an earlier call."""

    @abstractmethod
    def joins_caches(self, processor: MultimodalProcessor, modalities: Collection[str]) -> bool:
        """Whether a batch can go on from caches that were split from those of other batches."""

    @abstractmethod
    def selects_labels(self) -> bool:
        """Whether `loss` runs the head on the labelled positions only."""

    # Running it.

    @property
    def device(self) -> torch.device:
        """Where the inputs belong."""
        return self.model.device

    @abstractmethod
    def loss(self, model: nn.Module, /, **inputs: Any) -> ModelOutput:
        """An output with the `loss` for a batch with `labels`, and perhaps `num_items_in_batch`.

        `model` is this backend's model as the trainer has wrapped it, for example for DDP.
        """

    @abstractmethod
    def encode(self, items: Sequence[Mapping[str, Any]]) -> list[ItemFeatures]:
        """The features for the tensors of each item. The caller chooses the mode and whether a graph is built."""

    def encoder_inputs(self, features: Sequence[ItemFeatures]) -> dict[str, Any]:
        """The model's inputs for the `features` of a batch's items, in their order."""
        outputs = join_features([item.to(self.device) for item in features])
        return {"mm_encoder_outputs": outputs} if outputs else {}

    def generate(self, inputs: Mapping[str, Any], **kwargs: Any) -> Any:
        """The model's `generate` for a batch from the processor."""
        return self.wrapper.generate(**self.placed(inputs), **kwargs)

    def prefill(self, inputs: Mapping[str, Any], count: int, **kwargs: Any) -> tuple[torch.Tensor, Cache | None]:
        """The first forward pass of `generate`, which prepares the positions, the features and the cache for it.

        Returns the logits after each of the last `count` tokens, as (batch, count, vocabulary), and the cache.
        """
        outputs = []

        def forward(model: Any, input_ids: torch.Tensor, generation_config: GenerationConfig, **prepared: Any) -> Any:
            del prepared["logits_processor"], prepared["stopping_criteria"]
            if "logits_to_keep" in prepared:
                prepared["logits_to_keep"] = count
            outputs.append(model._prefill(input_ids, generation_config, prepared))
            return input_ids

        self.generate(inputs, custom_generate=forward, **_ONE_PASS | kwargs)
        return outputs[0].logits[:, -count:].clone(), outputs[0].get("cache")

    def placed(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """`inputs` as the model takes them."""
        device = self.device
        return {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}

    def resume(
        self,
        processor: MultimodalProcessor,
        prompts: Sequence[TokenSequence],
        replaced: Collection[str],
        features: Sequence[dict[int, ItemFeatures]],
        cache: Cache | None,
        encode: Callable[[list[dict[str, torch.Tensor]]], list[ItemFeatures]] | None = None,
    ) -> tuple[list[TokenSequence], dict[str, Any]]:
        """The sequences to collate, and the further inputs of `generate`, for a call that uses earlier work.

        Features take the place of the inputs `replaced`. For each prompt, `features` has those that are known, by the
        item's index, and gets the new ones from `encode` or the encoders. `cache` holds the start of the left-padded
        `prompts`, and ends outside of any item.
        """
        bare = [_without_inputs(prompt, replaced) for prompt in prompts]
        firsts, inputs = ([0] * len(prompts), {}) if cache is None else self._after_cache(processor, bare, cache)
        used = []
        for prompt, first, known in zip(prompts, firsts, features, strict=True):
            needed = [index for index, item in enumerate(prompt.items[first:], first) if item.tensors.keys() & replaced]
            if new := [index for index in needed if index not in known]:
                encoded = (encode or self.encode)([prompt.items[index].tensors for index in new])
                known.update(zip(new, encoded, strict=True))
            used += [known[index] for index in needed]
        sequences = [
            replace(sequence, items=sequence.items[first:], extents=sequence.extents[first:])
            for sequence, first in zip(bare, firsts, strict=True)
        ]
        return sequences, inputs | self.encoder_inputs(used)

    def _after_cache(
        self, processor: MultimodalProcessor, prompts: Sequence[TokenSequence], cache: Cache
    ) -> tuple[list[int], dict[str, Any]]:
        """The index of each prompt's first item that the model must get with `cache`, and the inputs that go along."""
        return [0] * len(prompts), {"cache": cache}

    def can_crop(self, cache: DynamicCache) -> bool:
        """A sliding window has dropped the entries that going back would need."""
        return not any(cache.is_sliding)


def _without_inputs(prompt: TokenSequence, names: Collection[str]) -> TokenSequence:
    items = [
        replace(item, tensors={name: value for name, value in item.tensors.items() if name not in names})
        for item in prompt.items
    ]
    return replace(prompt, items=items)


def inner_model(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of PEFT, DDP or `torch.compile`, or `model` itself."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((module for module in modules if isinstance(module, PreTrainedModel)), model)


def left_padded(processor: MultimodalProcessor, prompts: Sequence[TokenSequence]) -> BatchFeature:
    """The inputs of `generate` for `prompts`."""
    inputs = processor.collate(prompts, "left")
    for padded, prompt in zip(inputs["input_ids"], prompts, strict=True):
        # A repetition penalty also counts padding, so each prompt is padded with a token that it has anyway.
        padded[: len(padded) - len(prompt.ids)] = prompt.ids[prompt.token_types.index(0)]
    return inputs


def modalities_of(prompts: Sequence[TokenSequence]) -> set[str]:
    return {modality for prompt in prompts for item in prompt.items for modality in item.modalities}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode for a while. In training mode it would use dropout and keep no cache."""
    in_training = [module for module in model.modules() if module.training]
    for module in in_training:
        module.training = False
    try:
        yield
    finally:
        for module in in_training:
            module.training = True
