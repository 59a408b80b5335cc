"""`polyvlm.predict`: a reply to each of many examples, computed in batches and given in order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from ..data.dataset import DataSource, each_example
from ..data.layouts import Example, options_of, question_of
from ..modeling.core.causal_lm import MultimodalForCausalLM
from ..processors.core.processor import MultimodalProcessor, as_multimodal
from ..processors.core.sequences import TokenSequence
from ..utils.defaults import BATCH_SIZE
from ..utils.errors import InputError, require_integer
from .constraints import Schema, grammar_of, without_thinking
from .generation import FinishReason, Generation

SORTED_BATCHES = 4  # The examples of so many batches are prepared at once, and sorted by length.
_PREPARED_BYTES = 2**30  # Fewer are, once their media takes this much.
_CHEAP_PADDING = 64  # A prompt is padded to twice its length at most, and by so many tokens more.
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p")
# These would mean something else for each example of a batch.
_NOT_PER_BATCH = {"max_length": "`max_new_tokens`", "min_length": "`min_new_tokens`", "adapter_names": "`set_adapter`"}


@dataclass(frozen=True)
class Prediction:
    """What `predict` gives for one example: either `text` and `finish_reason`, or `error`."""

    text: str | None = None
    error: str | None = None
    finish_reason: FinishReason | None = None  # "length" marks a reply that `max_new_tokens` cut off.


def predict(
    model: MultimodalForCausalLM,
    processor: MultimodalProcessor,
    examples: DataSource | Iterable[Any],
    *,
    batch_size: int = BATCH_SIZE,
    schema: Schema | None = None,
    choices: Sequence[str] | None = None,
    processor_kwargs: Mapping[str, Any] | None = None,
    **generate_kwargs: Any,
) -> Iterator[Prediction]:
    """Answer many examples, in batches of similar length. A bad example gets an `error`, and the others go on.

    Args:
        model: A model of any family, with or without adapters.
        processor: Its processor.
        examples: What `read_dataset` takes or returns, or any iterable of examples or of lists of messages. A last
            assistant message is the reference, and the model does not see it.
        batch_size: The most examples in a batch. A batch that runs out of memory is halved.
        schema: A JSON schema, as a dict or a pydantic model, that each reply must follow.
        choices: The texts of which each reply must be one.
        processor_kwargs: Keywords of `apply_chat_template`, such as `enable_thinking` or `fps`.
        **generate_kwargs: Keywords of `generate`. Decoding is greedy unless they ask for sampling, and
            `max_new_tokens` defaults to 1,024.

    Returns:
        An iterator of predictions in the examples' order, each with `text`, `error` and `finish_reason`.

    Example:
        >>> for prediction in polyvlm.predict(model, processor, "photos.csv", choices=["cat", "dog"]):
        ...     print(prediction.error or prediction.text)
    """
    grammar = grammar_of(schema, choices)
    predictor = Predictor(model, processor, batch_size, grammar, processor_kwargs or {}, generate_kwargs)
    return predictor.predict(each_example(examples))


class Predictor:
    """The settings of `predict`, checked, and what it has learned about the size of batch that fits in memory."""

    def __init__(
        self,
        model: MultimodalForCausalLM,
        processor: MultimodalProcessor,
        batch_size: int,
        grammar: str | None,
        options: Mapping[str, Any],
        kwargs: dict[str, Any],
    ) -> None:
        require_integer("batch_size", batch_size)
        if name := next((name for name in _NOT_PER_BATCH if kwargs.get(name) is not None), None):
            raise InputError(f"`{name}` does not go with batches. Use {_NOT_PER_BATCH[name]}.")
        if kwargs.get("generation_config") is None and kwargs.get("do_sample") is None:
            kwargs = kwargs | {"do_sample": any(map(kwargs.get, _SAMPLING)) and kwargs.get("temperature") != 0}
        self.processor, self.options = as_multimodal(processor), options
        self.processor.sort_arguments(**options)  # An unknown option is then one error, and not one in every example.
        if grammar:
            without_thinking(options)
        self.generation = Generation(model, self.processor, grammar, kwargs)
        one_at_a_time = ("assistant_model", "prompt_lookup_num_tokens", "streamer")
        self.batch_size = 1 if any(map(self.generation.setting, one_at_a_time)) else batch_size
        self.most_tokens = inf  # In a batch's padded prompts.

    def predict(self, examples: Iterable[tuple[str, Example | InputError]]) -> Iterator[Prediction]:
        """`examples` come with their places, as from `each_example`."""
        window: list[tuple[str, TokenSequence | Prediction]] = []
        size = 0
        for place, example in examples:
            window.append((place, prompt := self._encode(place, example)))
            size += sum(tensor.nbytes for item in getattr(prompt, "items", ()) for tensor in item.tensors.values())
            if len(window) >= SORTED_BATCHES * self.batch_size or size >= _PREPARED_BYTES:
                yield from self._predict_window(window)
                window, size = [], 0
        yield from self._predict_window(window)

    def _encode(self, place: str, example: Example | InputError) -> TokenSequence | Prediction:
        if isinstance(example, InputError):
            return Prediction(error=str(example))
        try:
            options = options_of(example, self.options)
            options = without_thinking(options) if self.generation.grammar else options
            return self.processor.encode_conversation(question_of(example), add_generation_prompt=True, **options)
        except InputError as error:
            return Prediction(error=f"{place}: {error}")

    def _predict_window(self, window: list[tuple[str, TokenSequence | Prediction]]) -> Iterator[Prediction]:
        done = {index: one for index, (_, one) in enumerate(window) if isinstance(one, Prediction)}
        prompts = {index: one for index, (_, one) in enumerate(window) if isinstance(one, TokenSequence)}
        for index in range(len(window)):
            while index not in done:
                waiting = {other: len(prompt.ids) for other, prompt in prompts.items() if other not in done}
                batches = batches_by_length(waiting, self.batch_size, self.most_tokens)
                batch = next(batch for batch in batches if index in batch)
                replies = self._answer([(window[other][0], prompts[other]) for other in batch])
                done |= zip(batch, replies, strict=False)
            yield done[index]

    def _answer(self, batch: list[tuple[str, TokenSequence]]) -> list[Prediction]:
        """A prediction for each prompt, or none at all if they must be tried again in smaller batches."""
        places, prompts = zip(*batch, strict=True)
        try:
            with _evaluating(self.generation.model):
                replies = self.generation.run(prompts)
        except InputError as error:
            if len(batch) > 1:
                return [prediction for one in batch for prediction in self._answer([one])]
            return [Prediction(error=f"{places[0]}: {error}")]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        else:
            decode, reason = self.processor.text_encoder().decode_reply, self.generation.finish_reason
            return [Prediction(decode(ids), None, reason(one, ids)) for one, ids in zip(prompts, replies, strict=True)]
        clear_device_cache(garbage_collection=True)  # Only here has the traceback let go of the tensors.
        tokens = len(batch) * max(len(prompt.ids) for prompt in prompts)
        if len(batch) > 1:
            self.most_tokens = tokens / 2
            return []
        remedy = "Use fewer or smaller images and frames, or quantize the model."
        return [Prediction(error=f"{places[0]}: its {tokens:,} tokens run out of memory, even alone. {remedy}")]


def batches_by_length(lengths: dict[int, int], batch_size: int, most_tokens: float = inf) -> Iterator[list[int]]:
    """The keys of `lengths` in batches that need little padding."""
    batch: list[int] = []
    for index in sorted(lengths, key=lengths.__getitem__):
        is_full = len(batch) == batch_size or (len(batch) + 1) * lengths[index] > most_tokens
        if batch and (is_full or lengths[index] > 2 * lengths[batch[0]] + _CHEAP_PADDING):
            yield batch
            batch = []
        batch.append(index)
    yield batch


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """A model that is being trained would use dropout, and keep no cache."""
    in_training = [module for module in model.modules() if module.training]
    for module in in_training:
        module.training = False
    try:
        yield
    finally:
        for module in in_training:
            module.training = True
