"""A reply as an iterator over its text, while `generate` writes it in another thread."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from typing import Protocol

import torch


class ReplyDecoder(Protocol):
    """What a processor's `text_encoder()` gives."""

    def decode_reply(self, ids: Sequence[int]) -> str: ...
    def is_settled(self, ids: Sequence[int], text: str) -> bool: ...


class _Abandoned(Exception):
    """Ends a generation whose iterator was closed."""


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


def stream_reply(generate: Callable[..., object], decoder: ReplyDecoder, device: str) -> Iterator[str]:
    """Yield pieces that add up to the reply of `generate(streamer=...)`.

    Unlike with transformers' `TextIteratorStreamer`, an error is raised here, and closing the iterator stops the work.
    """
    streamer = _Streamer()
    # torch keeps these modes for each thread apart.
    generate = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))(generate)
    generate = torch.inference_mode(torch.is_inference_mode_enabled())(generate)
    ids: list[int] = []
    sent = 0
    with ThreadPoolExecutor(1) as pool:
        try:
            job = pool.submit(generate, streamer=streamer)
            job.add_done_callback(lambda _: streamer.end())
            while new := streamer.ids.get():
                ids += new
                text = decoder.decode_reply(ids)
                if len(text) > sent and decoder.is_settled(ids, text):
                    yield text[sent:]
                    sent = len(text)
            job.result()
        finally:
            streamer.abandoned.set()
    if unsent := decoder.decode_reply(ids)[sent:]:
        yield unsent
