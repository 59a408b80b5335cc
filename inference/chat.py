"""A conversation that keeps its cache, and its media's features, between turns."""

import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from ..modeling.core.adapters import reads_whole_prompt, unwrap
from ..modeling.core.backbone import MAIN_INPUTS
from ..modeling.core.causal_lm import MultimodalForCausalLM
from ..modeling.core.spans import Features, encoder_outputs_of, features_of
from ..modeling.core.streaming import stream_reply
from ..processors.core.messages import Message, parse_messages
from ..processors.core.processor import MultimodalProcessor, as_multimodal
from ..processors.core.replies import common_length
from ..processors.core.sequences import TokenSequence, join_items
from ..utils.errors import InputError
from .constraints import Schema, grammar_of, without_thinking
from .generation import FinishReason, Generation
from .model_state import model_state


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
        processor: Its processor.
        system: The text of a system message.
        **kwargs: Keywords of `apply_chat_template` for every turn, such as `enable_thinking` or `fps`.

    Example:
        >>> chat = polyvlm.Chat(model, processor, system="Be brief.")
        >>> chat.send([{"type": "image", "path": "cat.jpg"}, "What is this?"])
    """

    def __init__(
        self, model: MultimodalForCausalLM, processor: MultimodalProcessor, *, system: str | None = None, **kwargs: Any
    ) -> None:
        processor = as_multimodal(processor)
        self._model, self._processor, self._system, self._kwargs = model, processor, system, kwargs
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
        self._messages: list[Message] = [{"role": "system", "content": self._system}] if self._system else []
        self._parsed = list(self._messages)  # The same messages, holding their media as it was read.
        self._memory = _Memory()
        self._finish_reason: FinishReason | None = None

    def send(
        self,
        content: str | Sequence[Any],
        *,
        schema: Schema | None = None,
        choices: Sequence[str] | None = None,
        **generate_kwargs: Any,
    ) -> str:
        """Add a user message and answer it.

        Args:
            content: A string, or a list of strings and parts such as `{"type": "video", "path": "clip.mp4"}`.
            schema: A JSON schema, as a dict or a pydantic model, that the reply must follow.
            choices: The texts of which the reply must be one.
            **generate_kwargs: Keywords of `generate`. `max_new_tokens` defaults to 1,024.

        Returns:
            The text of the reply, as in `chat.send("Why?", max_new_tokens=50)`.
        """
        generation = Generation(self._model, self._processor, grammar_of(schema, choices), generate_kwargs)
        message = {"role": "user", "content": content}
        messages = [*self._parsed, *parse_messages([message])]
        return self._record(message, messages, generation, *self._generate(messages, generation))

    def stream(
        self,
        content: str | Sequence[Any],
        *,
        schema: Schema | None = None,
        choices: Sequence[str] | None = None,
        **generate_kwargs: Any,
    ) -> Generator[str, None, None]:
        """As `send`, but yield the reply while it is written: `for piece in chat.stream("Why?"): print(piece)`."""
        generation = Generation(self._model, self._processor, grammar_of(schema, choices), generate_kwargs)
        if generation.setting("num_beams") not in (None, 1):
            raise InputError("beam search cannot stream. Use `send`, or pass `num_beams=1`.")
        message = {"role": "user", "content": content}
        history, messages = self._parsed, [*self._parsed, *parse_messages([message])]
        result = yield from stream_reply(partial(self._generate, messages, generation), self._processor.text_encoder())
        if self._parsed is history:
            self._record(message, messages, generation, *result)

    def _record(
        self, message: Message, parsed: list[Message], generation: Generation, prompt: TokenSequence, ids: list[int]
    ) -> str:
        reason = generation.finish_reason(prompt, ids)
        if generation.grammar and reason == "length":
            warnings.warn("The reply is cut off, so it may break its schema. Raise `max_new_tokens`.", stacklevel=3)
        reply = {"role": "assistant", "content": self._processor.text_encoder().decode_reply(ids)}
        self._messages, self._parsed = [*self._messages, message, reply], [*parsed, reply]
        self._finish_reason = reason
        return reply["content"]

    @torch.no_grad()
    def _generate(
        self, messages: list[Message], generation: Generation, **more: Any
    ) -> tuple[TokenSequence, list[int]]:
        """The prompt for `messages`, and the ids of the reply."""
        options = without_thinking(self._kwargs) if generation.grammar else self._kwargs
        prompt = self._processor.encode_conversation(messages, add_generation_prompt=True, **options)
        if any(map(generation.kwargs.get, ("adapter_names", "assistant_model"))) or reads_whole_prompt(self._model):
            return prompt, generation.run([prompt], **more)[0]  # These need the media itself, or an empty cache.

        # Generation writes to the cache, so until it has succeeded nothing is remembered.
        before, self._memory = self._memory, _Memory()
        if before.model_state and before.model_state != model_state(self._model):
            before = _Memory()
        kept_items, kept_tokens = _unchanged(before, prompt)
        features = before.features[:kept_items] + self._encode(prompt, kept_items)
        cache = self._cache(before, kept_tokens, generation)
        encoded = encoder_outputs_of(features)
        [ids] = generation.run([_without_content(prompt)], mm_encoder_outputs=encoded, cache=cache, **more)
        cached_ids = [] if cache is None else [*prompt.ids, *ids][: cache.get_seq_length()]
        self._memory = _Memory(prompt, features, cache, cached_ids, model_state(self._model))
        return prompt, ids

    def _encode(self, prompt: TokenSequence, start: int) -> list[Features]:
        """The features of the prompt's items from `start` on."""
        items = prompt.items[start:]
        model = unwrap(self._model)
        media = {name: tensor.to(model.device) for name, tensor in join_items(items).items()}
        features = features_of(model.base_model.encode_media(media))
        return [{modality: [features[modality].pop(0)] for modality in item.modalities} for item in items]

    def _cache(self, before: _Memory, kept: int, generation: Generation) -> DynamicCache | None:
        """A cache of the first `kept` tokens or of none, or None where `generate` must make its own."""
        beams, kind, wanted = map(generation.setting, ("num_beams", "cache_implementation", "use_cache"))
        drafts = generation.setting("prompt_lookup_num_tokens")
        if (
            beams not in (None, 1)
            or kind is not None
            or wanted is False
            or drafts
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
    return replace(prompt, items=[replace(item, tensors=one) for item, one in zip(prompt.items, layouts, strict=True)])


def _unchanged(before: _Memory, prompt: TokenSequence) -> tuple[int, int]:
    """How many items and how many tokens at the start of `prompt` are exactly what was computed before.

    Templates rewrite earlier turns, and a new image can change an earlier one's features without changing an id.
    """
    items = common_length(before.prompt.items, prompt.items)
    tokens = common_length(before.cached_ids, prompt.ids[:-1])
    if items < len(prompt.items):
        tokens = min(tokens, prompt.extents[items].start)
    return items, prompt.boundary_before(tokens)
