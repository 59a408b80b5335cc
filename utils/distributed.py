"""Doing work and printing in the main process only, when `torchrun` or `accelerate launch` has started several."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, TypeVar

import torch
from accelerate import PartialState, utils
from rich.console import Console
from rich.progress import track

from .errors import printable

Entry = TypeVar("Entry")
Result = TypeVar("Result")


@contextmanager
def joined_processes() -> Iterator[None]:
    joined_before = torch.distributed.is_available() and torch.distributed.is_initialized()
    several = processes().num_processes > 1
    try:
        yield
    finally:
        if several and not joined_before:
            torch.distributed.destroy_process_group()


def processes() -> PartialState:
    return PartialState(cpu=not has_accelerator())  # Without `cpu`, processes that have no GPU would each train alone.


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def on_main(action: Callable[..., Result], *arguments: object) -> Result:
    """Call `action` in the main process. All wait for it, and all get its result or its exception."""
    outcome: list[object] = [None, None]
    if processes().is_main_process:
        try:
            outcome[0] = action(*arguments)
        except Exception as error:
            outcome[1] = error
    result, failure = utils.broadcast_object_list(outcome)
    if failure is not None:
        raise failure
    return result


def say(text: str, file: IO[str] | None = None) -> None:
    if processes().is_main_process:
        print(printable(text), file=file or sys.stdout, flush=True)


def with_progress(entries: Iterable[Entry], description: str, total: int) -> Iterator[Entry]:
    """`entries`, with a progress bar at a terminal, and elsewhere with a line after each tenth."""
    console = Console(stderr=True)
    for count, entry in enumerate(with_bar(entries, description, total), 1):
        if not console.is_terminal and count * 10 // total > (count - 1) * 10 // total:
            say(f"{description}: {count:,}/{total:,}", console.file)
        yield entry


def with_bar(entries: Iterable[Entry], description: str, total: int) -> Iterable[Entry]:
    """`entries`, with a progress bar if this is the main process and it is at a terminal."""
    console = Console(stderr=True)
    hidden = not (processes().is_main_process and console.is_terminal)
    return track(entries, description, total, console=console, transient=True, disable=hidden)
