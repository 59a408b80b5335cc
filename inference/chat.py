"""A conversation that keeps its cache, and its media's features, between turns."""

import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from transformers import DynamicCache, PreTrainedModel, ProcessorMixin

from ..modeling.backends.base import evaluating, modalities_of
from ..modeling.backends.features import ItemFeatures
from ..modeling.core.adapters import reads_whole_prompt
from ..processors.core.messages import Message, parse_messages
from ..processors.core.replies import common_length
from ..processors.core.sequences import TokenSequence
from .confidence import Confidence
from .constraints import Schema, grammar_of, schema_dict
from .model_state import model_state
from .prompts import encode_prompt, for_model, matching_processor, override_task
from .request import FinishReason, Request
from .runner import Runner

Content = str | Sequence[str | Mapping[str, object]]


@dataclass
class _Memory:
    """What the last turn computed: its prompt, the features by item, and a cache that holds `cached_ids`."""

    prompt: TokenSequence = field(default_factory=TokenSequence)
    features: dict[int, ItemFeatures] = field(default_factory=dict)
    cache: DynamicCache | None = None
    cached_ids: list[int] = field(default_factory=list)
    model_state: list[object] = field(default_factory=list)


class Chat:
    """A conversation that reuses its cache and its media's features. A turn that fails leaves it as it was.

    Args:
        model: A model from `polyvlm.load` or `AutoModelForImageTextToText`, with or without adapters.
        processor: Its processor. Its task gives the defaults of the other arguments, and those of `send`.
        system: The text of a system message. An empty one drops the task's.
        **kwargs: Keywords of `apply_chat_template` for every turn, such as `enable_thinking` or `fps`.

    Example:
        >>> chat = polyvlm.Chat(model, processor, system="Be brief.")
        >>> chat.send([{"type": "image", "path": "cat.jpg"}, "What is this?"])
    """

    def __init__(
        self,
        model: PreTrainedModel,
        processor: ProcessorMixin,
        *,
        system: str | None = None,
        **kwargs: object,
    ) -> None:
        self._model, self._kwargs = model, kwargs
        self._processor = for_model(override_task(matching_processor(processor, model), system=system), model)
        self.reset()

    @property
    def messages(self) -> list[Message]:
        """The conversation so far, as a new list in transformers' chat format."""
        return list(self._messages)

    @property
    def finish_reason(self) -> FinishReason | None:
        """How the last reply ended: "stop" by itself, or "length" if `max_new_tokens` cut it off."""
        return self._finish_reason

    @property
    def confidence(self) -> float | None:
        """How sure the model is of the last reply, from 0 to 1."""
        return self._confidence.get("confidence")

    @property
    def probabilities(self) -> dict[str, float] | None:
        """The probability of each choice, if the last reply had choices. They sum to 1."""
        return self._confidence.get("probabilities")

    @property
    def field_confidence(self) -> dict[str, float] | None:
        """The confidence in each field of the last reply, if it had a schema for an object."""
        return self._confidence.get("field_confidence")

    def reset(self) -> None:
        """Start again. A reply that is still being streamed is not added to the new conversation."""
        system = self._processor.task.system
        self._messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self._parsed = list(self._messages)  # The same messages, holding their media as it was read.
        self._memory = _Memory()
        self._finish_reason: FinishReason | None = None
        self._confidence = Confidence()

    def send(
        self,
        content: Content,
        *,
        schema: Schema | None = None,
        choices: Sequence[str] | None = None,
        **generate_kwargs: object,
    ) -> str:
        """Add a user message and answer it.

        Args:
            content: A string, or a list of strings and parts such as `{"type": "video", "path": "clip.mp4"}`.
                Media without any text gets the task's prompt.
            schema: A JSON schema, as a dict or a pydantic model, that the reply must follow.
            choices: The texts of which the reply must be one.
            **generate_kwargs: Keywords of `generate`. `max_new_tokens` defaults to 1,024.

        Returns:
            The text of the reply, as in `chat.send("Why?", max_new_tokens=50)`.
        """
        runner = Runner(self._model, self._processor, 1, generate_kwargs)
        with self._turn(runner, content, schema, choices) as (request, inputs):
            runner.complete(request, (), **inputs)
        return request.text

    def stream(
        self,
        content: Content,
        *,
        schema: Schema | None = None,
        choices: Sequence[str] | None = None,
        **generate_kwargs: object,
    ) -> Generator[str, None, None]:
        """As `send`, but yield the reply while it is written: `for piece in chat.stream("Why?"): print(piece)`."""
        runner = Runner(self._model, self._processor, 1, generate_kwargs)
        with self._turn(runner, content, schema, choices) as (request, inputs):
            yield from runner.stream(request, **inputs)

    @contextmanager
    def _turn(
        self, runner: Runner, content: Content, schema: Schema | None, choices: Sequence[str] | None
    ) -> Iterator[tuple[Request, dict[str, object]]]:
        """The request for a new message, and further inputs of `generate`. Afterwards it records the reply."""
        if schema is None and choices is None:
            schema, choices = self._processor.task.schema, self._processor.task.choices
        grammar, message = grammar_of(schema, choices), {"role": "user", "content": content}
        history, messages = self._parsed, [*self._parsed, *parse_messages([message])]
        prompt = encode_prompt(self._processor, messages, grammar, self._kwargs)
        inputs: dict[str, object]
        if any(map(runner.setting, ("adapter_names", "assistant_model"))) or reads_whole_prompt(self._model):
            memory, sequence, inputs = self._memory, prompt, {}  # These need the media itself, or an empty cache.
        else:
            memory, sequence, inputs = self._resume(prompt, runner)
        request = runner.request(sequence, grammar)

        yield request, inputs
        if request.error:
            raise request.error
        if self._parsed is not history:
            return
        if grammar and request.finish_reason == "length":
            warnings.warn("The reply is cut off, so it may break its schema. Raise `max_new_tokens`.", stacklevel=4)
        if inputs.get("return_dict_in_generate") and isinstance(request.cache, DynamicCache):
            memory.cache = request.cache
            memory.cached_ids = [*prompt.ids, *request.ids][: int(request.cache.get_seq_length())]
        reply = {"role": "assistant", "content": request.text}
        self._messages, self._parsed = [*self._messages, message, reply], [*messages, reply]
        self._memory, self._finish_reason = memory, request.finish_reason
        self._confidence = request.confidence(schema_dict(schema))

    @torch.no_grad()
    def _resume(self, prompt: TokenSequence, runner: Runner) -> tuple[_Memory, TokenSequence, dict[str, object]]:
        """This turn's memory, and what `generate` gets. It writes to the cache, so `Chat` forgets that for now."""
        before, self._memory = self._memory, _Memory()
        backend, keeps_cache = runner.backend, _keeps_cache(runner)
        # A single question gains nothing from features, so it does not wait for the check of a stock model.
        replaced = backend.feature_inputs(self._processor, modalities_of([prompt]), may_check=bool(before.prompt.ids))
        with evaluating(self._model):
            if before.model_state != (state := model_state(self._model)):
                before = _Memory()
            kept_items, kept_tokens = _unchanged(before, prompt)
            features = {index: item for index, item in before.features.items() if index < kept_items}
            cache = _cropped(before, kept_tokens, prompt, runner) if keeps_cache else None
            sequence, inputs = backend.resume(self._processor, prompt, replaced, features, cache)
        if keeps_cache:
            inputs["return_dict_in_generate"] = True
        return _Memory(prompt, features, model_state=state), sequence, inputs


def _keeps_cache(runner: Runner) -> bool:
    """Whether `generate` fills a plain cache with just the prompt and the reply."""
    others = any(map(runner.setting, ("cache_implementation", "prompt_lookup_num_tokens")))
    return runner.setting("num_beams", 1) == 1 and runner.setting("use_cache", True) and not others


def _cropped(before: _Memory, kept: int, prompt: TokenSequence, runner: Runner) -> DynamicCache | None:
    """The last turn's cache with only its first `kept` tokens, or None if `prompt` must start afresh."""
    surplus = len(before.cached_ids) - kept
    if before.cache is None or kept == 0 or (surplus and not runner.backend.can_crop(before.cache)):
        return None
    if not runner.backend.reuses_cache(runner.processor, modalities_of([prompt])):
        return None
    if surplus:
        before.cache.crop(-surplus)
    return before.cache


def _unchanged(before: _Memory, prompt: TokenSequence) -> tuple[int, int]:
    """How many items and how many tokens at the start of `prompt` are exactly what was computed before.

    Templates rewrite earlier turns, and a new image can change an earlier one's features without changing an id.
    """
    items = common_length(before.prompt.items, prompt.items)
    tokens = common_length(before.cached_ids, prompt.ids[:-1])
    if items < len(prompt.items):
        tokens = min(tokens, prompt.extents[items].start)
    return items, prompt.boundary_before(tokens)
