"""Preparing examples a window at a time, either when they are needed or while the model answers the window before."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import TypeVar

Raw = TypeVar("Raw")
Ready = TypeVar("Ready")
# It may stop before the last of the examples, and then gets the rest in its next call.
Prepare = Callable[[Iterator[Raw]], list[Ready]]


def prepared(examples: Iterable[Raw], size: int, prepare: Prepare[Raw, Ready]) -> Iterator[list[Ready]]:
    """What `prepare` makes of up to `size` examples at a time."""
    examples = iter(examples)
    while window := prepare(islice(examples, size)):
        yield window


def prepared_ahead(examples: Iterable[Raw], size: int, prepare: Prepare[Raw, Ready]) -> Iterator[list[Ready]]:
    """The same windows, but another thread prepares each one while the caller works on the one before.

    Only the caller's thread reads `examples`, since it reads their table for other purposes too.
    """
    examples, waiting = iter(examples), deque[Raw]()

    def take() -> Iterator[Raw]:
        with suppress(IndexError):
            while True:
                yield waiting.popleft()

    def start() -> Future[list[Ready]]:
        waiting.extend(islice(examples, size - len(waiting)))
        # The thread ends with its window. While its OpenMP threads exist, the model's wait for each other more slowly.
        pool = ThreadPoolExecutor(1)
        future = pool.submit(prepare, take())
        pool.shutdown(wait=False)
        return future

    try:
        window = prepare(islice(examples, size))
        while window:
            upcoming = start()
            yield window
            window = upcoming.result()
    finally:
        waiting.clear()  # After an error or Ctrl-C, the thread stops at its next example.
