"""A conversation that keeps its cache, and its media's features, between turns."""

import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager

from transformers import PreTrainedModel, ProcessorMixin

from ..modeling.backends.base import evaluating, modalities_of
from ..processors.core.messages import Message, parse_messages
from ..processors.core.sequences import TokenSequence
from .confidence import Confidence
from .constraints import Schema, grammar_of, schema_dict
from .model_state import model_state
from .prefix import Prefix
from .prompts import encode_prompt, for_model, matching_processor, override_task
from .request import FinishReason, Request
from .runner import Runner

Content = str | Sequence[str | Mapping[str, object]]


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
        self._prefix: Prefix | None = None  # What the last turn computed,
        self._model_state: list[object] = []  # and with which weights.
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
        with self._turn(runner, content, schema, choices) as request:
            runner.complete(request, ())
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
        with self._turn(runner, content, schema, choices) as request:
            yield from runner.stream(request)

    @contextmanager
    def _turn(
        self, runner: Runner, content: Content, schema: Schema | None, choices: Sequence[str] | None
    ) -> Iterator[Request]:
        """The request for a new message. Afterwards it records the reply."""
        if schema is None and choices is None:
            schema, choices = self._processor.task.schema, self._processor.task.choices
        grammar, message = grammar_of(schema, choices), {"role": "user", "content": content}
        history, messages = self._parsed, [*self._parsed, *parse_messages([message])]
        prompt = encode_prompt(self._processor, messages, grammar, self._kwargs)
        request, state = runner.request(prompt, grammar, choices=choices), self._model_state
        if runner.takes_prefixes:
            with evaluating(self._model):
                state = model_state(self._model)
            request.prefix = self._take_prefix(prompt, state, runner)

        yield request
        if request.error:
            raise request.error
        if self._parsed is not history:
            return
        if grammar and request.finish_reason == "length":
            warnings.warn("The reply is cut off, so it may break its schema. Raise `max_new_tokens`.", stacklevel=4)
        if request.prefix:
            self._prefix, self._model_state = request.prefix, state
        reply = {"role": "assistant", "content": request.text}
        self._messages, self._parsed = [*self._messages, message, reply], [*messages, reply]
        self._finish_reason = request.finish_reason
        self._confidence = request.confidence(schema_dict(schema))

    def _take_prefix(self, prompt: TokenSequence, state: list[object], runner: Runner) -> Prefix:
        """What `prompt` can use of the last turn's work. The request changes that, so `Chat` forgets it for now."""
        before, self._prefix = self._prefix, None
        if before:  # A single question gains nothing from features, so it does not wait for the check of a stock model.
            runner.backend.feature_inputs(self._processor, modalities_of([prompt]))
        if not before or state != self._model_state:
            before = Prefix()
        elif not runner.uses_caches:
            before.take_cache()
        return before.for_prompt(prompt, prompt.items, runner.backend, self._processor)
