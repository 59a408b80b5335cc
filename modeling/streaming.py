"""A reply as an iterator over its text, while `generate` writes it in another thread."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from typing import Any

import torch


def reply_text(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class _Abandoned(Exception):
    """Ends the generation whose reader has gone."""


class _Streamer:
    """The streamer interface of `generate`, feeding a queue of ids."""

    def __init__(self) -> None:
        self.ids: SimpleQueue[list[int] | None] = SimpleQueue()
        self.abandoned = Event()
        self.past_prompt = False

    def put(self, ids: torch.Tensor) -> None:
        if self.abandoned.is_set():
            raise _Abandoned
        if self.past_prompt:
            self.ids.put(ids.reshape(-1).tolist())
        self.past_prompt = True

    def end(self) -> None:
        self.ids.put(None)


def stream_reply(generate: Callable[..., Any], tokenizer: Any) -> Generator[str, None, Any]:
    """Yield pieces that add up to the reply of `generate(streamer=...)`, then return that call's result.

    Its errors are raised here, and closing the iterator stops it.
    """
    streamer = _Streamer()
    skipped = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    ids: list[int] = []
    sent = 0
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(generate, streamer=streamer)
        job.add_done_callback(lambda _: streamer.end())
        try:
            while new := streamer.ids.get():
                ids += new
                text = reply_text(tokenizer, ids)
                # A character may take several tokens, and SentencePiece decodes a run of bytes as a whole.
                in_bytes = ids[-1] in skipped or (tokenizer.convert_ids_to_tokens(ids[-1]) or "<0x").startswith("<0x")
                if len(text) > sent and not in_bytes and not text.endswith("\ufffd"):
                    yield text[sent:]
                    sent = len(text)
            result = job.result()
        finally:
            streamer.abandoned.set()
    if rest := reply_text(tokenizer, ids)[sent:]:
        yield rest
    return result
