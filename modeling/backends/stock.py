"""The backend for transformers' own classes. It takes a shortcut only after a check has shown it to be safe."""

import inspect
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import Cache, DynamicCache, DynamicLayer, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from ...configs.base import TOKEN_TYPES
from ...processors.core.processor import MultimodalProcessor
from ...processors.core.sequences import TokenSequence
from ...utils.errors import InputError
from ..core.adapters import reads_whole_prompt
from ..layers.parallel import is_sharded
from . import checks
from .base import Backend, evaluating
from .features import ItemFeatures
from .loss import head_on_labels, labelled_positions
from .parts import find_parts, find_towers, linear_layers, part_of

Check = Callable[..., bool]  # It gets the backend, and `Samples` for each modality.


@dataclass
class _Shared:
    """What all backends of one model share: the results of its checks, and the right to run it."""

    results: dict[Hashable, bool] = field(default_factory=dict)
    lock: RLock = field(default_factory=RLock)


# It is kept beside the models, which stay as transformers made them and can be copied and pickled.
_SHARED: WeakKeyDictionary[nn.Module, _Shared] = WeakKeyDictionary()


class StockBackend(Backend):
    is_stock = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        name = type(self.model).__name__
        if not (isinstance(self.model, PreTrainedModel) and isinstance(self.model, GenerationMixin)):
            raise InputError(f"a {name} does not generate. Use `polyvlm.load` or `AutoModelForImageTextToText`.")
        if self.model.config.is_encoder_decoder:
            raise InputError(f"a {name} is an encoder-decoder model. Use a decoder-only chat model.")
        if not self.modalities:
            raise InputError(f"a {name} is a text-only model. Use a checkpoint with a vision tower.")
        self._shared = _SHARED.setdefault(self.model, _Shared())

    @property
    def modalities(self) -> tuple[str, ...]:
        model = self.model
        named = (name for name in TOKEN_TYPES if name in model.input_modalities or self._encoder(name))
        return tuple(name for name in named if getattr(model.config, f"{name}_config", True) is not None)

    @property
    def parts(self) -> dict[str, list[str]]:
        return find_parts(self.model)

    def lora_targets(self, part: str) -> list[nn.Module]:
        parts, layers = self.parts, linear_layers(self.model)
        if part != "experts":
            return [layer for name, layer in layers.items() if part_of(name, parts) == part and ".experts." not in name]
        fused = [module for module in self._experts() if any(weight.ndim == 3 for weight in module.parameters())]
        inside = {inner for module in self._experts() if module not in fused for inner in module.modules()}
        return [*fused, *(layer for layer in layers.values() if layer in inside)]

    def part_of_each_weight(self, head: str) -> dict[nn.Parameter, str]:
        parts, output = self.parts, self.model.get_output_embeddings()
        found = {weight: part_of(name, parts) for name, weight in self.model.named_parameters()}
        found |= dict.fromkeys(() if output is None else output.parameters(), head)
        found |= dict.fromkeys(self.model.get_input_embeddings().parameters(), "language")
        return found | {weight: "experts" for module in self._experts() for weight in module.parameters()}

    def quantized_modules(self) -> list[str]:
        parts = self.parts
        return [name for name in linear_layers(self.model) if part_of(name, parts) == "language"]

    def tower(self, modality: str) -> nn.Module | None:
        return next(iter(find_towers(self.model, modality)), None)

    def feature_weights(self, modality: str) -> dict[str, nn.Parameter]:
        return self._weights_outside(find_towers(self.model, "image" if modality == "audio" else "audio"))

    def _experts(self) -> list[nn.Module]:
        return [module for name, module in self.model.get_decoder().named_modules() if name.endswith(".experts")]

    def _encoder(self, modality: str) -> Callable[..., Any] | None:
        return getattr(self.model.base_model, f"get_{modality}_features", None)

    @property
    def main_inputs(self) -> dict[str, str]:
        """transformers' models encode audio only in `forward`."""
        names: dict[str, str] = {}
        if "mm_encoder_outputs" in inspect.signature(type(self.model).forward).parameters:
            for modality in ("image", "video"):
                encoder = self._encoder(modality)
                if encoder and (name := next(iter(inspect.signature(encoder).parameters))) not in names.values():
                    names[modality] = name
        return names

    # The shortcuts.

    def feature_inputs(
        self, processor: MultimodalProcessor, modalities: Collection[str], may_check: bool = True
    ) -> frozenset[str]:
        """It is all or nothing, because a stock model takes no pixels beside features."""
        visual = set(modalities) - {"audio"}
        is_safe = visual and self.main_inputs and self._all_shown(checks.features, processor, visual, may_check)
        return frozenset(self.main_inputs.values() if is_safe else ())

    def takes_batches(self, processor: MultimodalProcessor, modalities: Collection[str]) -> bool:
        # A check runs the model without PEFT's wrapper, and so without virtual tokens.
        is_safe = not reads_whole_prompt(self.wrapper) and self._all_shown(checks.batches, processor, modalities)
        return is_safe and (len(modalities) < 2 or self._shown_with(checks.batches, processor, sorted(modalities)))

    def reuses_cache(self, processor: MultimodalProcessor, modalities: Collection[str]) -> bool:
        return self._all_shown(checks.cache, processor, modalities)

    def joins_caches(self, processor: MultimodalProcessor, modalities: Collection[str]) -> bool:
        is_safe = self.reuses_cache(processor, modalities) and self.takes_batches(processor, modalities)
        return is_safe and self._all_shown(checks.joined_caches, processor, modalities)

    def selects_labels(self) -> bool:
        if reads_whole_prompt(self.wrapper):  # PEFT's virtual tokens would move the positions.
            return False
        return self._is_shown("Running the head on labels only", checks.head)

    def _all_shown(
        self, check: Check, processor: MultimodalProcessor, modalities: Collection[str], may_check: bool = True
    ) -> bool:
        return all(self._shown_with(check, processor, [name], may_check) for name in sorted(modalities) or ["text"])

    def _shown_with(
        self, check: Check, processor: MultimodalProcessor, modalities: Sequence[str], may_check: bool = True
    ) -> bool:
        def run(backend: Backend) -> bool:
            return check(backend, *(checks.Samples(processor, modality) for modality in modalities))

        subject = f"{checks.SUBJECTS[check]} with {' and '.join(modalities)}"
        return self._is_shown(subject, run, repr(processor.task.processor_kwargs), may_check)

    def _is_shown(self, subject: str, check: Check, options: str = "", may_check: bool = True) -> bool:
        """The result of `check`, which runs once for each model. A sharded one cannot run on its own schedule."""
        results, key = self._shared.results, (subject, options, self.model.config._attn_implementation)
        if key not in results and may_check and not is_sharded(self.model):
            with self._alone():
                if key not in results:
                    results[key] = self._run_check(check, subject)
        return results.get(key, False)

    def _run_check(self, check: Check, subject: str) -> bool:
        keep_4bit_layout(self.model)
        try:
            with torch.no_grad(), evaluating(self.model):
                if check(StockBackend(self.model)):
                    return True
            cause = "it gave other results"
        except Exception as error:  # Whatever goes wrong, the shortcut is not shown to be safe.
            cause = f"{type(error).__name__}: {error}"
        name = type(self.model).__name__
        warnings.warn(f"{subject} failed a check on this {name} ({cause}), so it runs the slower way.", stacklevel=2)
        return False

    # Running it.

    @property
    def device(self) -> torch.device:
        """If the embeddings are offloaded, this is where they are brought to run."""
        embeddings = self.model.get_input_embeddings()
        device = next(embeddings.parameters()).device
        places = (getattr(getattr(inner, "_hf_hook", None), "execution_device", None) for inner in embeddings.modules())
        return torch.device(next((place for place in places if device.type == "meta" and place is not None), device))

    def placed(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Not every tower casts its input. Vectors, such as a video's seconds per frame, keep their precision."""
        dtype = self.model.dtype
        return {
            name: value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() and value.ndim > 1 else value
            for name, value in super().placed(inputs).items()
        }

    def loss(self, model: nn.Module, /, **inputs: Any) -> CausalLMOutput:
        """The model gives the batch's mean, with any auxiliary loss. Under accumulation a batch adds its share."""
        labels, total = inputs.pop("labels"), inputs.pop("num_items_in_batch", None)
        inputs.pop("skip_logits", None)
        count, head = labelled_positions(labels).sum(), self.model.get_output_embeddings()
        with head_on_labels(head, labels) if self.selects_labels() else nullcontext(labels) as labels:
            loss = model(**self.placed({"use_cache": False, **inputs, "labels": labels}), return_dict=True).loss
        share = 1 if total is None else count.to(loss.device) / torch.as_tensor(total, device=loss.device)
        return CausalLMOutput(loss=loss * share)

    def encode(self, items: Sequence[Mapping[str, Any]]) -> list[ItemFeatures]:
        with self._alone():
            return [self._encode(self.placed(item)) for item in items]

    def _encode(self, item: Mapping[str, Any]) -> ItemFeatures:
        outputs = {}
        for modality, main in self.main_inputs.items():
            if main in item and (encoder := self._encoder(modality)):
                names = item.keys() & inspect.signature(encoder).parameters
                outputs[modality] = encoder(**{name: item[name] for name in names}, return_dict=True)
        return ItemFeatures.of(outputs)

    def generate(self, inputs: Mapping[str, Any], **kwargs: Any) -> Any:
        with self._alone():
            return super().generate(inputs, **kwargs)

    def _after_cache(
        self, processor: MultimodalProcessor, prompts: Sequence[TokenSequence], cache: Cache
    ) -> tuple[list[int], dict[str, Any]]:
        """The model takes only the new media. Left to itself, it would take the positions from its last call."""
        inputs: dict[str, Any] = {"cache": cache}
        if "position_ids" in inspect.signature(type(self.model).forward).parameters:
            whole = self.placed(processor.collate(prompts, "left"))
            with self._alone():  # The method is private, so `checks.cache` also shows that it still does this.
                inputs["position_ids"] = self.model._prepare_position_ids_for_generation(whole.pop("input_ids"), whole)
        uncached = max(len(prompt.ids) for prompt in prompts) - int(cache.get_seq_length())
        ends = ((prompt.extents, len(prompt.ids) - uncached) for prompt in prompts)
        return [sum(extent.stop <= end for extent in extents) for extents, end in ends], inputs

    def can_crop(self, cache: DynamicCache) -> bool:
        """Recurrent and convolution layers cannot go back either, although they may claim to."""
        return all(type(layer) is DynamicLayer for layer in cache.layers)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Some models keep a call's state, such as `rope_deltas`, on themselves. So calls take turns and leave none."""
        with self._shared.lock:
            before = [(vars(owner), dict(vars(owner))) for owner in {self.model, self.model.base_model}]
            try:
                yield
            finally:
                for attributes, earlier in before:
                    _restore_tensors(attributes, earlier)


def _restore_tensors(attributes: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    for name in list(attributes):
        if name in earlier and (torch.is_tensor(attributes[name]) or torch.is_tensor(earlier[name])):
            attributes[name] = earlier[name]
        elif torch.is_tensor(attributes[name]):
            del attributes[name]


def keep_4bit_layout(model: nn.Module) -> None:
    """With AVX512-bf16, bitsandbytes would repack the weights on first use, which breaks saving and training."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
