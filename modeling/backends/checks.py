"""Short runs of a stock model that show whether a shortcut gives the logits of a plain `forward`.

Two results agree if they differ by little more than rounding makes them. That is measured on the model itself, so
the same checks hold in float32, in 16 bits and for quantized weights.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from transformers import PreTrainedConfig

from ...processors.core.processor import MultimodalProcessor
from ...processors.core.sequences import TokenSequence
from ...processors.core.task import Task
from ..core.prompts import IGNORE
from .base import Backend, left_padded
from .caches import is_joinable, join_caches, split_cache
from .features import ItemFeatures
from .loss import head_on_labels, labelled_positions

_STEPS = 3  # Tokens of the reply that are compared.
_POSITIONS = 16  # Positions of the prompt that are compared.
_EQUAL = 1e-3  # A relative difference that needs no measurement of the rounding.
_ROUNDINGS = 3  # A difference may be this many times the measured one,
_UNEQUAL = 0.3  # but no more than this.
_MASKED = -1e4  # A model gives lower logits only to tokens that it forbids.
# A processor may enlarge a small image to many tiles, so the checks take the sizes that cost it least.
_SIZES = ((64, 64), (96, 48), (256, 32), (32, 320))
_GENERATE = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
_GENERATE |= {"disable_compile": True, "output_logits": True, "return_dict_in_generate": True}
_GREETING: list[object] = ["Hi."]
_QUESTIONS = ("What is this?", "Please say in a few plain words what else there is to notice in this one.")


@dataclass
class Samples:
    """Prompts with generated media of one modality, or with "text" alone."""

    processor: MultimodalProcessor
    modality: str

    def encode(self, *turns: Sequence[object]) -> TokenSequence:
        """The prompt for a reply to the last of the user's `turns`. The task's prompts would only lengthen it."""
        messages: list[dict[str, object]] = []
        for turn in turns:
            messages += [{"role": "user", "content": list(turn)}, {"role": "assistant", "content": "A pattern."}]
        return self._untasked.encode_conversation(messages[:-1], add_generation_prompt=True)

    @cached_property
    def _untasked(self) -> MultimodalProcessor:
        return self.processor.with_task(Task(processor_kwargs=self.processor.task.processor_kwargs))

    @cached_property
    def turns(self) -> list[list[object]]:
        """Two turns with different items, which also differ in shape if the processor allows it."""
        if self.modality == "text":
            return [[question] for question in _QUESTIONS]
        parts = [self._part(size) for size in _SIZES]
        shapes = [[tensor.shape for tensor in self.encode([part, "?"]).items[0].tensors.values()] for part in parts]
        first, *others = sorted(range(len(parts)), key=lambda index: sum(map(torch.Size.numel, shapes[index])))
        second = next((index for index in others if shapes[index] != shapes[first]), others[0])
        return [[parts[index], question] for index, question in zip((first, second), _QUESTIONS, strict=True)]

    @cached_property
    def reply(self) -> list[int]:
        return self.processor.tokenizer.encode("It is a pattern.", add_special_tokens=False)[:_STEPS]

    def _part(self, size: tuple[int, int]) -> dict[str, object]:
        random = np.random.default_rng(size)
        if self.modality == "audio":
            samples = random.uniform(-0.5, 0.5, 80 * size[0])
            return {"type": "audio", "audio": {"array": samples, "sampling_rate": 16000}}
        frames = [Image.fromarray(random.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize(size) for _ in range(4)]
        return {"type": self.modality, self.modality: frames if self.modality == "video" else frames[0]}


class Reference:
    """The logits of a plain `forward` on one sequence with its media, at some positions and at the last ones."""

    def __init__(self, backend: Backend, inputs: Mapping[str, Any]) -> None:
        self.backend, self.inputs = backend, backend.placed(inputs)
        length = inputs["input_ids"].shape[1]
        spread = torch.linspace(0, length - _STEPS - 1, _POSITIONS).long().unique()
        self.positions = torch.cat([spread, torch.arange(length - _STEPS, length)]).to(backend.device)
        dtypes: list[torch.dtype] = []  # Under autocast, the weights do not show what the model computes in.
        head = backend.model.get_output_embeddings()
        with head.register_forward_hook(lambda _module, _args, logits: dtypes.append(logits.dtype)):
            self.logits = self.forward(self.inputs)
        is_quantized = getattr(backend.model, "is_quantized", False)
        self.epsilon = torch.finfo(torch.bfloat16 if is_quantized else (*dtypes, backend.model.dtype)[0]).eps

    @classmethod
    def of(cls, backend: Backend, samples: Samples, prompt: TokenSequence) -> "Reference":
        """Its last logits are those that `generate` has for the tokens of `samples.reply`."""
        return cls(backend, samples.processor.collate([prompt.extended(samples.reply[:-1])], "left"))

    def forward(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        model = self.backend.model
        can_keep = "logits_to_keep" in inspect.signature(type(model).forward).parameters
        keeps = {"logits_to_keep": self.positions} if can_keep else {}
        logits = model(**self.backend.placed(inputs), **keeps, use_cache=False, return_dict=True).logits[0]
        return logits if len(logits) == len(self.positions) else logits[self.positions.to(logits.device)]

    def agrees(self, logits: torch.Tensor) -> bool:
        """Whether `logits` are those of the last of the positions."""
        error = _difference(logits, self.logits[-len(logits) :])
        if error <= _EQUAL or not error <= _UNEQUAL:
            return error <= _EQUAL
        return error <= _ROUNDINGS * _difference(self._rounded_otherwise[-len(logits) :], self.logits[-len(logits) :])

    @cached_property
    def _rounded_otherwise(self) -> torch.Tensor:
        """The logits after the embeddings and the media were changed in their last bit."""
        generator = torch.Generator().manual_seed(0)

        def changed(values: torch.Tensor) -> torch.Tensor:
            steps = torch.randint(-1, 2, values.shape, generator=generator).to(values)
            return values + values * steps * self.epsilon

        embeddings: nn.Module = self.backend.model.get_input_embeddings()
        with embeddings.register_forward_hook(lambda _module, _args, output: changed(output)):
            media = {name: changed(value) for name, value in self.inputs.items() if _is_media(name, value)}
            return self.forward(self.inputs | media)


def _is_media(name: str, value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1 and "mask" not in name


def _difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The mean over the positions of the distance between two rows of logits, relative to their spread."""
    allowed = expected > _MASKED
    found, expected = (rows.to(expected.device).float().where(allowed, 0) for rows in (found, expected))
    return float(((found - expected).std(-1) / expected.std(-1)).mean())


def _generate(
    backend: Backend, samples: Samples, prompts: Sequence[TokenSequence], steps: int = _STEPS, **inputs: Any
) -> tuple[torch.Tensor, Any]:
    """The logits (prompts, steps, vocabulary) while `generate` is made to write `samples.reply`, and its cache."""
    batch = left_padded(samples.processor, prompts)

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        forced = torch.full_like(scores, -torch.inf)
        forced[:, samples.reply[ids.shape[1] - batch["input_ids"].shape[1]]] = 0
        return forced

    output = backend.generate(batch, **_GENERATE, max_new_tokens=steps, logits_processor=[force], **inputs)
    return torch.stack(output.logits, 1), output.cache


def batches(backend: Backend, samples: Samples, *others: Samples) -> bool:
    """Prompts of different lengths, with and without media, get the same logits together as alone.

    With `others`, each prompt has media of another modality.
    """
    turns = [kind.turns[0] for kind in (samples, *others)] if others else [_GREETING, *samples.turns]
    prompts = [samples.encode(turn) for turn in turns]
    together = zip(prompts, _generate(backend, samples, prompts)[0], strict=True)
    return all(Reference.of(backend, samples, prompt).agrees(logits) for prompt, logits in together)


def features(backend: Backend, samples: Samples) -> bool:
    """The joined features of items that were encoded alone give the logits of their pixels, also in `generate`."""
    prompt, known = samples.encode(*samples.turns), dict[int, ItemFeatures]()
    reference, replaced = Reference.of(backend, samples, prompt), set(backend.main_inputs.values())
    [bare], inputs = backend.resume(samples.processor, [prompt], replaced, [known], None)
    batch = samples.processor.collate([bare.extended(samples.reply[:-1])], "left")
    if len(known) < len(prompt.items) or not reference.agrees(reference.forward({**batch, **inputs})):
        return False
    [bare], inputs = backend.resume(samples.processor, [prompt], replaced, [known], None)
    return reference.agrees(_generate(backend, samples, [bare], **inputs)[0][0])


def cache(backend: Backend, samples: Samples) -> bool:
    """A cache is continued with a new item, cropped if it can be, and continued with text after another prompt."""
    prompt, processor = samples.encode(*samples.turns), samples.processor
    replaced = backend.feature_inputs(processor, {samples.modality} - {"text"})
    last = prompt.extents[-1] if prompt.extents else range(len(prompt.ids) // 2, len(prompt.ids) - 2 * _STEPS)
    known, kept = dict[int, ItemFeatures](), None
    for end in (prompt.boundary_before(last.start - 2), last.stop + 2):
        steps = _STEPS if kept is not None and backend.can_crop(kept) else 1
        [start], inputs = backend.resume(processor, [prompt.cut(0, max(end, 1))], replaced, [known], kept)
        kept = _generate(backend, samples, [start], steps, **inputs)[1]
        if steps > 1:
            kept.crop(1 - steps)
    _generate(backend, samples, [samples.encode(_GREETING)], 1)
    [whole], inputs = backend.resume(processor, [prompt], replaced, [known], kept)
    return Reference.of(backend, samples, prompt).agrees(_generate(backend, samples, [whole], **inputs)[0][0])


def joined_caches(backend: Backend, samples: Samples) -> bool:
    """Caches that are split from a batch's, and joined with a longer one, give the logits of each prompt alone."""
    greeting, processor = samples.encode(_GREETING), samples.processor
    first, longer = samples.encode(samples.turns[0]), samples.encode(_GREETING, samples.turns[0])
    caches = []
    for group in ([greeting, first], [longer]):
        kept = _generate(backend, samples, [prompt.cut(0, len(prompt.ids) - 1) for prompt in group], 1)[1]
        if not is_joinable(kept):
            raise TypeError("its cache has layers of an unknown kind")
        width = max(len(prompt.ids) for prompt in group)
        caches += [split_cache(kept, index, width - len(prompt.ids)) for index, prompt in enumerate(group)]
    prompts = [greeting, first, longer]
    sequences, inputs = backend.resume(processor, prompts, (), [{} for _ in prompts], join_caches(caches))
    together = zip(prompts, _generate(backend, samples, sequences, **inputs)[0], strict=True)
    return all(Reference.of(backend, samples, prompt).agrees(logits) for prompt, logits in together)


def text_ids(config: PreTrainedConfig) -> torch.Tensor:
    """Two short sequences of ordinary tokens."""
    special = [value for name, value in vars(config).items() if name.endswith(("_token_id", "_token_index"))]
    middle = config.get_text_config().vocab_size // 3
    return torch.tensor([index for index in range(middle, middle + 48) if index not in special][:24]).view(2, -1)


def head(backend: Backend) -> bool:
    """With the head on the labelled positions only, the model gives the same logits there, and the same loss."""
    model = backend.model
    ids = text_ids(model.config)
    inputs = backend.placed({"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False})
    labels = inputs["input_ids"].masked_fill(inputs["input_ids"] % 3 == 0, IGNORE)
    plain = model(**inputs, labels=labels, return_dict=True)
    with head_on_labels(model.get_output_embeddings(), labels) as selected:
        short = model(**inputs, labels=selected, return_dict=True)
    # Only the head's product is computed differently, so the results are a few roundings apart at most.
    tolerance = max(_EQUAL, _ROUNDINGS * Reference(backend, {"input_ids": ids[:1]}).epsilon)
    expected = plain.logits[labelled_positions(labels).to(plain.logits.device)]
    is_same_loss = torch.allclose(short.loss, plain.loss, rtol=tolerance / 10)
    return _difference(short.logits[0, :-1], expected) <= tolerance and is_same_loss


SUBJECTS: dict[object, str] = {
    batches: "Batching",
    features: "Reusing features",
    cache: "Reusing the cache",
    joined_caches: "Joining caches",
}
