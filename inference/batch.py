"""One call of `generate` for several requests, each of which has its own options and ends at its own time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from threading import get_ident
from typing import Any, Protocol

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle
from transformers import Cache, DynamicCache

from ..modeling.backends.base import Backend, left_padded, modalities_of
from ..modeling.backends.caches import is_joinable, join_caches, split_cache
from ..modeling.layers.hooks import mark_as_ours
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.sequences import TokenSequence
from ..utils.errors import InputError
from .feature_cache import FeatureCache
from .logprobs import Logprobs
from .request import Request


class Turn(Protocol):
    """The time for which a batch has a model that it shares with other requests."""

    def begin(self, batch: "Batch") -> None:
        """`batch` is about to run. If it fails, a smaller one may begin in the same turn."""

    def before_module(self) -> None:
        """The prompts are still being read. Other batches may run from here, inside `Batch.unwatched`."""

    def is_over(self) -> bool:
        """Whether to pause after the step that has just run. Other batches may also run from here."""

    def make_room(self) -> bool:
        """A request has run out of memory alone. Free what others hold, and return whether that was any."""


class Cancelled(Exception):
    """Ends a call of `generate` that no one waits for."""


class Batch:
    """It is also the streamer of that call. A request with part of its reply, from an earlier batch, continues."""

    def __init__(
        self,
        requests: Sequence[Request],
        backend: Backend,
        processor: MultimodalProcessor,
        features: FeatureCache | None = None,
        turn: Turn | None = None,
    ) -> None:
        self.requests, self.backend, self.processor = requests, backend, processor
        self.features, self.turn = features, turn
        self.sequences = [request.prompt.extended(request.ids) for request in requests]
        self.width = max(len(sequence.ids) for sequence in self.sequences)
        self._earlier = [len(request.ids) for request in requests]
        self._is_past_prompt = self._is_paused = False
        self._hook: RemovableHandle | None = None
        self._logits = torch.empty(0)  # The model's own, of the current step.

    def of(self, requests: Sequence[Request], turn: Turn | None = None) -> "Batch":
        """Another batch for the same model."""
        return Batch(requests, self.backend, self.processor, self.features, turn)

    def generate(self, kwargs: Mapping[str, Any], uses_samplers: bool, uses_caches: bool, rereads: bool) -> None:
        """Run until all requests are done or the turn is over.

        Without `uses_samplers`, `generate` chooses the tokens with the first request's options. With `uses_caches`, it
        goes on from the caches of the requests' prefixes, and puts the new ones there. With `rereads`, a forward pass
        over each finished reply gives its log-probabilities.
        """
        kwargs, prefixes = self._options(kwargs, uses_samplers), [request.prefix for request in self.requests]
        if uses_caches and any(prefixes):
            kwargs["return_dict_in_generate"] = True
        with self._running():
            sequences, inputs = self._inputs(self.take_caches(uses_caches))
            output = self.backend.generate(left_padded(self.processor, sequences), **kwargs | inputs)
        replies = getattr(output, "sequences", output)[:, self.width :].tolist()
        if uses_caches:
            self._keep_caches(getattr(output, "cache", None), replies)
        for request, earlier, ids in zip(self.requests, self._earlier, replies, strict=True):
            if rereads and (request.finish_reason or not request.done):
                self._reread(request, [*request.ids[:earlier], *ids], kwargs)
        self._finish(replies)

    def read(self, count: int, cache: Cache | None, kwargs: Mapping[str, Any]) -> tuple[torch.Tensor, Cache | None]:
        """One forward pass after `cache`, as `Backend.prefill`. It takes only the model's own inputs from `kwargs`."""
        options = {name: kwargs[name] for name in ("adapter_names", "eos_token_id") if name in kwargs}
        with self._running():
            sequences, inputs = self._inputs(cache)
            return self.backend.prefill(left_padded(self.processor, sequences), count, **options | inputs)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """It raises `Cancelled` if all requests are given up while the model reads their prompts."""
        if self.turn:
            self.turn.begin(self)
        if self.turn or self.requests[0].on_text:
            self._watch()
        try:
            yield
        finally:
            self._unwatch()

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Let another batch run in this thread."""
        was_watching = self._hook is not None
        self._unwatch()
        yield
        if was_watching:
            self._watch()

    def put(self, tokens: torch.Tensor) -> None:
        if self._is_past_prompt:
            for request, new in zip(self.requests, tokens.reshape(len(self.requests), -1).tolist(), strict=True):
                request.extend(new)
        self._is_past_prompt = True

    def end(self) -> None:
        """`generate` calls this on a streamer. The requests end with its output."""

    def _options(self, shared: Mapping[str, Any], uses_samplers: bool) -> dict[str, Any]:
        first, kwargs = self.requests[0], dict(shared)
        kwargs["max_new_tokens"] = max(request.max_new_tokens - len(request.ids) for request in self.requests)
        processors = kwargs["logits_processor"] = [self._end_prompt, *kwargs.get("logits_processor", ())]
        if uses_samplers:
            kwargs |= {"do_sample": False, "repetition_penalty": 1.0}
            processors.append(self._apply_samplers)
        else:
            kwargs |= first.sampler.options
            if first.sampler.constraint:
                constraint, start = copy(first.sampler.constraint), self.width - len(first.ids)
                processors.append(lambda input_ids, scores: constraint(input_ids[:, start:], scores))
        if len(self.requests) > 1 and first.stop_ids:
            kwargs["pad_token_id"] = first.stop_ids[0]
        if self.turn or first.on_text:
            kwargs |= {"streamer": self, "stopping_criteria": [*kwargs.get("stopping_criteria", ()), self._are_done]}
        return kwargs

    def take_caches(self, uses_caches: bool) -> Cache | None:
        """The cache for the whole batch. Several are joined only if each lacks just its sequence's last token."""
        are_level = all(request.uncached == 1 for request in self.requests)
        caches = [cache for request in self.requests if request.prefix and (cache := request.prefix.take_cache())]
        if not uses_caches or len(caches) < len(self.requests):
            return None
        if len(caches) == 1:
            return caches[0]
        return join_caches(caches) if are_level and self._joins(caches) else None

    def _inputs(self, cache: Cache | None) -> tuple[Sequence[TokenSequence], dict[str, Any]]:
        """The sequences to collate, and the further inputs of `generate` that stand for earlier work."""
        known = [request.prefix.features for request in self.requests if request.prefix]
        if not known:
            return self.features.replace_media(self.sequences) if self.features else (self.sequences, {})
        replaced = self.backend.feature_inputs(self.processor, modalities_of(self.sequences), may_check=False)
        encode = self.features.encode if self.features else None
        with torch.no_grad():
            return self.backend.resume(self.processor, self.sequences, replaced, known, cache, encode)

    def _keep_caches(self, cache: Cache | None, replies: list[list[int]]) -> None:
        """A sequence that ended before the others was fed padding, so the cached ids come from `replies`."""
        prefixes = [request.prefix for request in self.requests if request.prefix]
        if not prefixes or not isinstance(cache, DynamicCache) or (len(prefixes) > 1 and not self._joins([cache])):
            return
        for index, (prefix, sequence, reply) in enumerate(zip(prefixes, self.sequences, replies, strict=True)):
            padding = self.width - len(sequence.ids)
            prefix.cache = cache if len(prefixes) == 1 else split_cache(cache, index, padding)
            prefix.ids = [*sequence.ids, *reply][: int(cache.get_seq_length()) - padding]

    def _joins(self, caches: Sequence[Cache]) -> bool:
        is_known = all(map(is_joinable, caches))
        return is_known and self.backend.joins_caches(self.processor, modalities_of(self.sequences))

    def _reread(self, request: Request, ids: list[int], kwargs: Mapping[str, Any]) -> None:
        """Record the log-probabilities of the reply `ids`, which may have padding after its end."""
        end = next((index + 1 for index, token in enumerate(ids) if token in request.stop_ids), len(ids))
        ids, prompt, request.logprobs = ids[: min(end, request.max_new_tokens)], request.prompt, Logprobs()
        placeholders = {token for token, kind in zip(prompt.ids, prompt.token_types, strict=True) if kind}
        # For a placeholder in the reply, a stock model would look for more media. Such a reply gets no confidence.
        if not (self.backend.is_stock and placeholders.intersection(ids[:-1])):
            logits, _ = self.of([replace(request, ids=ids[:-1], on_text=None)]).read(len(ids), None, kwargs)
            request.record_all(logits[0], ids)

    def _finish(self, replies: list[list[int]]) -> None:
        for request, earlier, ids in zip(self.requests, self._earlier, replies, strict=True):
            request.extend(ids[len(request.ids) - earlier :])
            if not self._is_paused:
                request.finish("stop")  # If it is still open, one of the caller's stopping criteria has ended it.

    def _apply_samplers(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._is_paused:  # On some devices `generate` runs one more step and drops it. No seed may be spent on that.
            return scores
        rows = list(scores.split(1))
        for index, (request, earlier) in enumerate(zip(self.requests, self._earlier, strict=True)):
            if request.done:
                continue
            ids, reply_ids = input_ids[index, None], input_ids[index, None, self.width - earlier :]
            try:
                rows[index] = request.sampler(ids, reply_ids, scores[index, None])
            except InputError as error:  # The others have drawn their random numbers, so they must not run this again.
                request.fail(error)
            else:
                request.record(reply_ids.shape[1], self._logits[index], rows[index].argmax())
        return torch.cat(rows)

    def _are_done(self, input_ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        self._is_paused = self._is_paused or bool(self.turn and self.turn.is_over())
        return torch.tensor([self._is_paused or request.done for request in self.requests], device=input_ids.device)

    def _watch(self) -> None:
        """A long prompt takes many seconds before its first token, so a hook looks up before each module runs."""
        thread = get_ident()

        @mark_as_ours
        def look_up(*_: object) -> None:
            if not torch.compiler.is_compiling() and get_ident() == thread:
                if all(request.done for request in self.requests):
                    raise Cancelled
                if self.turn:
                    self.turn.before_module()

        self._hook = register_module_forward_pre_hook(look_up)

    def _unwatch(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None

    def _end_prompt(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A logits processor, because those are the first to run after the prompt. It also keeps the logits."""
        self._unwatch()
        self._logits = scores.clone()  # A later processor may change them in place.
        return scores
