"""A conversation that keeps its cache, and its media's features, between turns."""

import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from transformers import DynamicCache

from ..modeling.core.adapters import reads_whole_prompt, unwrap
from ..modeling.core.backbone import MAIN_INPUTS
from ..modeling.core.causal_lm import MultimodalForCausalLM
from ..modeling.core.spans import Features, encoder_outputs_of, features_of
from ..processors.core.messages import Message, parse_messages
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.replies import common_length
from ..processors.core.sequences import TokenSequence, join_items
from .constraints import Schema, grammar_of
from .model_state import evaluating, model_state
from .prompts import encode_prompt, for_model, override_task
from .request import FinishReason, Request
from .runner import Runner

Content = str | Sequence[str | Mapping[str, object]]


@dataclass
class _Memory:
    """What the last turn computed: its prompt, each item's features, and a cache that holds `cached_ids`."""

    prompt: TokenSequence = field(default_factory=TokenSequence)
    features: list[Features] = field(default_factory=list)
    cache: DynamicCache | None = None
    cached_ids: list[int] = field(default_factory=list)
    model_state: list[object] = field(default_factory=list)


class Chat:
    """A conversation that reuses its cache and its media's features. A turn that fails leaves it as it was.

    Args:
        model: A model of any family, with or without adapters.
        processor: Its processor. Its task gives the defaults of the other arguments, and those of `send`.
        system: The text of a system message. An empty one drops the task's.
        **kwargs: Keywords of `apply_chat_template` for every turn, such as `enable_thinking` or `fps`.

    Example:
        >>> chat = polyvlm.Chat(model, processor, system="Be brief.")
        >>> chat.send([{"type": "image", "path": "cat.jpg"}, "What is this?"])
    """

    def __init__(
        self,
        model: MultimodalForCausalLM,
        processor: MultimodalProcessor,
        *,
        system: str | None = None,
        **kwargs: object,
    ) -> None:
        self._model, self._kwargs = model, kwargs
        self._processor = for_model(override_task(processor, system=system), model)
        self.reset()

    @property
    def messages(self) -> list[Message]:
        """The conversation so far, as a new list in transformers' chat format."""
        return list(self._messages)

    @property
    def finish_reason(self) -> FinishReason | None:
        """How the last reply ended: "stop" by itself, or "length" if `max_new_tokens` cut it off."""
        return self._finish_reason

    def reset(self) -> None:
        """Start again. A reply that is still being streamed is not added to the new conversation."""
        system = self._processor.task.system
        self._messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self._parsed = list(self._messages)  # The same messages, holding their media as it was read.
        self._memory = _Memory()
        self._finish_reason: FinishReason | None = None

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
            memory, inputs = self._memory, {}  # These need the media itself, or an empty cache.
        else:
            memory = self._take_memory(prompt, runner)
            inputs = {"mm_encoder_outputs": encoder_outputs_of(memory.features), "cache": memory.cache}
        request = runner.request(_without_content(prompt) if inputs else prompt, grammar)

        yield request, inputs
        if request.error:
            raise request.error
        if self._parsed is not history:
            return
        if grammar and request.finish_reason == "length":
            warnings.warn("The reply is cut off, so it may break its schema. Raise `max_new_tokens`.", stacklevel=4)
        if inputs and memory.cache is not None:
            memory.cached_ids = [*prompt.ids, *request.ids][: memory.cache.get_seq_length()]
        reply = {"role": "assistant", "content": request.text}
        self._messages, self._parsed = [*self._messages, message, reply], [*messages, reply]
        self._memory, self._finish_reason = memory, request.finish_reason

    @torch.no_grad()
    def _take_memory(self, prompt: TokenSequence, runner: Runner) -> _Memory:
        """The features and the cache for `prompt`. Generation writes to that cache, so `Chat` forgets it for now."""
        before, self._memory = self._memory, _Memory()
        with evaluating(self._model):
            if before.model_state != (state := model_state(self._model)):
                before = _Memory()
            kept_items, kept_tokens = _unchanged(before, prompt)
            features = before.features[:kept_items] + self._encode(prompt, kept_items)
        return _Memory(prompt, features, self._cache(before, kept_tokens, runner), model_state=state)

    def _encode(self, prompt: TokenSequence, start: int) -> list[Features]:
        """The features of the prompt's items from `start` on."""
        items = prompt.items[start:]
        model = unwrap(self._model)
        media = {name: tensor.to(model.device) for name, tensor in join_items(items).items()}
        features = features_of(model.base_model.encode_media(media))
        return [{modality: [features[modality].pop(0)] for modality in item.modalities} for item in items]

    def _cache(self, before: _Memory, kept: int, runner: Runner) -> DynamicCache | None:
        """A cache of the first `kept` tokens or of none, or None where `generate` must make its own."""
        if (
            runner.setting("num_beams", 1) != 1
            or not runner.setting("use_cache", True)
            or any(map(runner.setting, ("cache_implementation", "prompt_lookup_num_tokens")))
            or unwrap(self._model).compile_options
        ):
            return None
        surplus = len(before.cached_ids) - kept
        # A sliding window has dropped the entries that going back would need.
        if before.cache is None or kept == 0 or (surplus and any(before.cache.is_sliding)):
            return DynamicCache(config=self._model.config)
        if surplus:
            before.cache.crop(-surplus)
        return before.cache


def _without_content(prompt: TokenSequence) -> TokenSequence:
    """`prompt` with just the inputs that describe its media, for a call that gets the features."""
    layouts = (
        {name: item.tensors[name] for name in item.tensors.keys() - MAIN_INPUTS.values()} for item in prompt.items
    )
    return replace(prompt, items=[replace(item, tensors=next(layouts)) for item in prompt.items])


def _unchanged(before: _Memory, prompt: TokenSequence) -> tuple[int, int]:
    """How many items and how many tokens at the start of `prompt` are exactly what was computed before.

    Templates rewrite earlier turns, and a new image can change an earlier one's features without changing an id.
    """
    items = common_length(before.prompt.items, prompt.items)
    tokens = common_length(before.cached_ids, prompt.ids[:-1])
    if items < len(prompt.items):
        tokens = min(tokens, prompt.extents[items].start)
    return items, prompt.boundary_before(tokens)
