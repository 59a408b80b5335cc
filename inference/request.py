"""One reply that is being generated: its tokens, its text so far and how it ended."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from ..processors.core.sequences import TokenSequence
from ..processors.core.text import TextEncoder
from .confidence import ALTERNATIVES, IMPOSSIBLE, Confidence, TokenLogprob, confidence_of, confidence_of_text
from .logprobs import Logprobs
from .prefix import Prefix
from .sampling import Sampler

FinishReason = Literal["stop", "length"]


@dataclass(eq=False)
class Request:
    """`Runner.request` makes these. One that is `done` has a `finish_reason` or an `error`, unless it was cancelled."""

    prompt: TokenSequence
    sampler: Sampler
    max_new_tokens: int
    stop_ids: Sequence[int]
    decoder: TextEncoder
    stop_texts: Sequence[str] = ()  # The reply ends before the first of these.
    on_text: Callable[[str | None], None] | None = None  # It gets each new piece of the reply, and then None.
    top_logprobs: int = 0  # How many of the most probable tokens to keep for each position, at least.
    choices: Sequence[str] = ()

    ids: list[int] = field(default_factory=list)
    text: str = ""
    done: bool = False
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    prefix: Prefix | None = None  # With one, the request uses earlier work, and leaves its own there.
    logprobs: Logprobs = field(default_factory=Logprobs)
    probabilities: dict[str, float] = field(default_factory=dict)  # Of the `choices`, once they are scored.

    @property
    def length(self) -> int:
        """The tokens of the prompt and of the reply so far."""
        return len(self.prompt.ids) + len(self.ids)

    @property
    def uncached(self) -> int:
        """How many of those tokens the model must read before it writes the next one."""
        return self.length - (len(self.prefix.ids) if self.prefix else 0)

    def record(self, position: int, logits: torch.Tensor, token: torch.Tensor) -> None:
        """Note the model's own `logits`, of shape (vocabulary,), from which the reply got `token` at `position`."""
        alternatives = max(self.top_logprobs, ALTERNATIVES if self.sampler.constraint else 0)
        self.logprobs.record(position, logits, token, alternatives)

    def record_all(self, logits: Iterable[torch.Tensor], ids: Sequence[int]) -> None:
        """As `record`, for each position of a whole reply."""
        for position, (token, row) in enumerate(zip(ids, logits, strict=False)):
            self.record(position, row, torch.tensor(token, device=row.device))

    def token_logprobs(self, start: int = 0) -> list[TokenLogprob]:
        """The reply's tokens so far, from position `start`. A stop token is among them, and has no bytes."""
        return self.logprobs.tokens(self.ids[start:], start, self.decoder, self.stop_ids)

    def confidence(self, schema: Mapping[str, object] | None) -> Confidence:
        """How sure the model is of the finished reply, which follows `schema` if there is one."""
        if self.probabilities:
            logprobs = self.logprobs.values(self.ids)
            # A probability of 1 says nothing if there is no other choice, or if the logits have overflowed.
            if len(self.probabilities) == 1 or IMPOSSIBLE in logprobs:
                return confidence_of_text(logprobs) | Confidence(probabilities=self.probabilities)
            return Confidence(confidence=self.probabilities.get(self.text, 0.0), probabilities=self.probabilities)
        if len(self.logprobs) < len(self.ids):
            return Confidence()
        if schema is None:
            return confidence_of_text(self.logprobs.values(self.ids))
        return confidence_of(self.token_logprobs(), schema)

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if self.done:
                return
            self.ids.append(token)
            if token in self.stop_ids or len(self.ids) >= self.max_new_tokens:
                self.finish("stop" if token in self.stop_ids else "length")
            elif self.on_text:
                self._send_settled_text()

    def finish(self, reason: FinishReason) -> None:
        if self.done:
            return
        text = self.decoder.decode_reply(self.ids)
        stops = [text.index(stop) for stop in self.stop_texts if stop in text]
        self.finish_reason = "stop" if stops else reason
        self._send(text[: min(stops, default=None)])
        self._end()

    def fail(self, error: Exception) -> None:
        if not self.done:
            self.error = error
            self._end()

    def cancel(self) -> None:
        """Give the reply up, from any thread. If no one else waits for its batch, the model soon stops."""
        self.done = True

    def _send_settled_text(self) -> None:
        """Hold back half a character, and an ending that may become one of the `stop_texts`."""
        text = self.decoder.decode_reply(self.ids)
        if any(stop in text for stop in self.stop_texts):
            self.finish("stop")
        elif self.decoder.is_settled(self.ids, text):
            starts = (size for stop in self.stop_texts for size in range(1, len(stop)) if text.endswith(stop[:size]))
            self._send(text[: len(text) - max(starts, default=0)])

    def _send(self, text: str) -> None:
        if len(text) > len(self.text):
            piece, self.text = text[len(self.text) :], text
            if self.on_text:
                self.on_text(piece)

    def _end(self) -> None:
        self.done = True
        if self.on_text:
            self.on_text(None)
