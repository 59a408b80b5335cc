"""A reply as an iterator over its text, while `generate` writes it in another thread."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue
from threading import Event, get_ident
from typing import Any, Protocol

import torch
from torch.nn.modules.module import register_module_forward_pre_hook


class ReplyDecoder(Protocol):
    """What a processor's `text_encoder()` gives."""

    def decode_reply(self, ids: Sequence[int]) -> str: ...
    def is_settled(self, ids: Sequence[int], text: str) -> bool: ...


def autocast_dtypes() -> dict[str, torch.dtype]:
    """For each kind of device on which this thread is under `torch.autocast`, the dtype."""
    devices = ["cpu", *(device.type for device in [torch.accelerator.current_accelerator()] if device)]
    return {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}


class _Abandoned(Exception):
    """Ends the generation whose reader has gone."""


class _Streamer:
    """The streamer interface of `generate`, feeding a queue of ids. It is made in the reader's thread."""

    def __init__(self) -> None:
        self.ids: SimpleQueue[list[int] | None] = SimpleQueue()
        self.abandoned = Event()
        self.past_prompt = False
        self.writer: int | None = None
        self.autocast, self.inference_mode = autocast_dtypes(), torch.is_inference_mode_enabled()

    def run(self, generate: Callable[..., Any]) -> Any:
        """Call `generate` in the reader's modes, which torch keeps for each thread apart."""
        self.writer = get_ident()
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(self.inference_mode))
            for device, dtype in self.autocast.items():
                modes.enter_context(torch.autocast(device, dtype))
            return generate(streamer=self)

    def stop_if_abandoned(self, *_: object) -> None:
        if self.abandoned.is_set() and get_ident() == self.writer:
            raise _Abandoned

    stop_if_abandoned.is_optimization = True  # type: ignore[attr-defined]

    def put(self, ids: torch.Tensor) -> None:
        self.stop_if_abandoned()
        if self.past_prompt:
            self.ids.put(ids.reshape(-1).tolist())
        self.past_prompt = True

    def end(self) -> None:
        self.ids.put(None)


def stream_reply(generate: Callable[..., Any], decoder: ReplyDecoder) -> Generator[str, None, Any]:
    """Yield pieces that add up to the reply of `generate(streamer=...)`, then return that call's result.

    Its errors are raised here, and closing the iterator stops it at the next module, even within the prompt.
    """
    streamer = _Streamer()
    ids: list[int] = []
    sent = 0
    with ExitStack() as hooks, ThreadPoolExecutor(1) as pool:
        try:
            job = pool.submit(streamer.run, generate)
            job.add_done_callback(lambda _: streamer.end())
            while new := streamer.ids.get():
                ids += new
                text = decoder.decode_reply(ids)
                if len(text) > sent and decoder.is_settled(ids, text):
                    yield text[sent:]
                    sent = len(text)
            result = job.result()
        except BaseException:
            streamer.abandoned.set()
            hooks.enter_context(register_module_forward_pre_hook(streamer.stop_if_abandoned))
            raise
    if unsent := decoder.decode_reply(ids)[sent:]:
        yield unsent
    return result
