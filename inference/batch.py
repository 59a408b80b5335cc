"""One call of `generate` for several requests, each of which has its own options and ends at its own time."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from threading import Lock, get_ident
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from ..modeling.backends.base import Backend, left_padded
from ..processors.core.processor import MultimodalProcessor
from .request import Request


class _Cancelled(Exception):
    """Ends a call of `generate` that no one waits for."""


class Batch:
    """It is also the streamer of that call. A request with part of its reply, from a batch that failed, continues."""

    def __init__(self, requests: Sequence[Request], processor: MultimodalProcessor) -> None:
        self.requests = requests
        self.inputs = left_padded(processor, [request.prompt.extended(request.ids) for request in requests])
        self.width = self.inputs["input_ids"].shape[1]
        self._earlier = [len(request.ids) for request in requests]
        self._is_past_prompt = False
        self._thread: int | None = None  # The one that runs the model, while it does.
        self._hooks, self._lock = ExitStack(), Lock()

    def generate(self, backend: Backend, kwargs: Mapping[str, Any], uses_samplers: bool) -> None:
        """Finish all requests. Without `uses_samplers`, `generate` chooses the tokens with the first one's options."""
        first, kwargs = self.requests[0], dict(kwargs)
        kwargs["max_new_tokens"] = max(request.max_new_tokens - len(request.ids) for request in self.requests)
        processors = kwargs["logits_processor"] = list(kwargs.get("logits_processor", ()))
        if uses_samplers:
            kwargs |= {"do_sample": False, "repetition_penalty": 1.0}
            processors.append(self._apply_samplers)
        else:
            kwargs |= first.sampler.options
            if first.sampler.constraint:
                constraint = copy(first.sampler.constraint)
                processors.append(lambda input_ids, scores: constraint(input_ids[:, self.width :], scores))
        if len(self.requests) > 1 and first.stop_ids:
            kwargs["pad_token_id"] = first.stop_ids[0]
        if first.on_text:
            kwargs |= {"streamer": self, "stopping_criteria": [*kwargs.get("stopping_criteria", ()), self._are_done]}

        self._thread = get_ident()
        for request in self.requests:
            request.on_cancel = self._interrupt
        try:
            with suppress(_Cancelled):
                output = backend.generate(self.inputs, **kwargs)
                first.cache = getattr(output, "cache", None) if len(self.requests) == 1 else None
                self._finish(getattr(output, "sequences", output)[:, self.width :].tolist())
        finally:
            with self._lock:
                self._thread = None
                self._hooks.close()
            for request in self.requests:
                request.on_cancel = None

    def put(self, tokens: torch.Tensor) -> None:
        if self._is_past_prompt:
            for request, new in zip(self.requests, tokens.reshape(len(self.requests), -1).tolist(), strict=True):
                request.extend(new)
        self._is_past_prompt = True

    def end(self) -> None:
        """`generate` calls this on a streamer. The requests end with its output."""

    def _finish(self, replies: list[list[int]]) -> None:
        for request, earlier, ids in zip(self.requests, self._earlier, replies, strict=True):
            request.extend(ids[len(request.ids) - earlier :])
            request.finish("stop")  # If it is still open, one of the caller's stopping criteria has ended it.

    def _apply_samplers(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rows = []
        for index, (request, earlier) in enumerate(zip(self.requests, self._earlier, strict=True)):
            ids, row = input_ids[index, None], scores[index, None]
            reply_ids = ids[:, self.width - earlier :]
            rows.append(row if request.done else request.sampler(ids, reply_ids, row))
            if not request.done:
                request.record(reply_ids.shape[1], row[0], rows[-1].argmax())
        return torch.cat(rows)

    def _are_done(self, input_ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([request.done for request in self.requests], device=input_ids.device)

    def _interrupt(self) -> None:
        """A long prompt takes many seconds before its first token, so a hook stops the model within it."""

        def stop(*_: object) -> None:
            if get_ident() == self._thread:
                raise _Cancelled

        with self._lock:
            if self._thread and all(request.done for request in self.requests):
                self._hooks.enter_context(register_module_forward_pre_hook(stop))
