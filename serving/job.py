"""One request between the event loop, which reads its reply, and the thread that generates it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from logging import getLogger

from ..inference.request import Request
from ..utils.errors import InputError
from .formats import ReplyFormat
from .settings import Refusal

_Event = tuple[str, int] | Refusal | None


class Job:
    """It holds a place in the queue before the request has been read. `Engine.start` sets the attributes below."""

    model: str
    request: Request
    format: ReplyFormat

    def __init__(self) -> None:
        self.done = False
        self.tokens_read = 0  # How many tokens the reply had when the last of its `pieces` so far was written.
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[_Event] = asyncio.Queue()

    async def pieces(self) -> AsyncGenerator[str, None]:
        """The reply while it is written. A reader that leaves ends the generation."""
        try:
            while (event := await self._events.get()) is not None:
                if isinstance(event, Refusal):
                    raise event
                piece, self.tokens_read = event
                yield piece
        finally:
            self.cancel()

    def usage(self) -> dict[str, int]:
        prompt, reply = len(self.request.prompt.ids), len(self.request.ids)
        return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}

    def on_text(self, piece: str | None) -> None:
        """The runner's thread calls this with each piece, and with None at the end."""
        self.done |= piece is None
        if self.request.error:
            self._put(as_refusal(self.request.error))
        else:
            self._put(None if piece is None else (piece, len(self.request.ids)))

    def refuse(self, refusal: Refusal) -> None:
        if not self.done:
            self.cancel()
            self._put(refusal)

    def cancel(self) -> None:
        self.done = True
        if hasattr(self, "request"):
            self.request.cancel()

    def _put(self, event: _Event) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        code = "context_length_exceeded" if error.limit == "prompt_tokens" else error.limit  # The first is OpenAI's.
        return Refusal(400, str(error), code)
    getLogger("polyvlm").error("A request failed.", exc_info=error)
    return Refusal(500, f"the server failed with a {type(error).__name__}. Its log has the details.")
