"""One request between the event loop, which reads its reply, and the thread that generates it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from logging import getLogger

from ..inference.generation import FinishReason
from ..processors.core.sequences import TokenSequence
from ..processors.core.text import TextEncoder
from ..utils.errors import InputError
from .sampling import Sampler
from .settings import Refusal


class Job:
    # These are set when the request has been read.
    model: str
    prompt: TokenSequence
    sampler: Sampler
    max_tokens: int
    stop: Sequence[str]

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.done = False
        self.finish_reason: FinishReason | None = None
        self._sent = 0  # Characters of the reply.
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[str | Refusal | None] = asyncio.Queue()

    async def pieces(self) -> AsyncIterator[str]:
        """The reply while it is written. A reader that leaves ends the generation."""
        try:
            while (event := await self._events.get()) is not None:
                if isinstance(event, Refusal):
                    raise event
                yield event
        finally:
            self.done = True

    def usage(self) -> dict[str, int]:
        prompt, reply = len(self.prompt.ids), len(self.ids)
        return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}

    def add(self, token: int, decoder: TextEncoder, stop_ids: Sequence[int]) -> None:
        """Send what is certain of the text so far: neither half a character, nor what may become a `stop`."""
        self.ids.append(token)
        text = decoder.decode_reply(self.ids)
        stops = [place for stop in self.stop if (place := text.find(stop)) >= 0]
        if stops or token in stop_ids or len(self.ids) >= self.max_tokens:
            self.finish_reason = "stop" if stops or token in stop_ids else "length"
            self._send(text[: min(stops, default=None)])
            self._end(None)
        elif decoder.is_settled(self.ids, text):
            starts = (size for stop in self.stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
            self._send(text[: len(text) - max(starts, default=0)])

    def fail(self, error: Exception) -> None:
        if not self.done:
            self._end(as_refusal(error))

    def _send(self, text: str) -> None:
        if len(text) > self._sent:
            self._put(text[self._sent :])
            self._sent = len(text)

    def _end(self, refusal: Refusal | None) -> None:
        self.done = True
        self._put(refusal)

    def _put(self, event: str | Refusal | None) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        return Refusal(400, str(error))
    getLogger("polyvlm").error("A request failed.", exc_info=error)
    return Refusal(500, f"the server failed with a {type(error).__name__}. Its log has the details.")
