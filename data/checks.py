"""Trying every example as training will use it, before any weight is loaded."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from ..processors.core.messages import parse_messages, sources_of
from ..processors.core.sequences import TokenSequence
from ..utils.errors import InputError, located
from .dataset import Examples, has_no_break_space
from .layouts import Example, all_messages
from .media_files import is_file
from .values import leaves

Encode = Callable[[Example], Sequence[TokenSequence]]  # The sequences that training makes of an example.


@dataclass(frozen=True)
class Selection:
    """The examples of a dataset that have the given indices."""

    examples: Examples
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Example:
        return self.examples[self.indices[position]]


class Finding(NamedTuple):
    """What the check found out about one example."""

    position: int  # The example's index in the dataset.
    error: str | None = None
    tokens: int = 0  # Its length before `max_length` truncates it.
    modalities: frozenset[str] = frozenset()
    no_break_space: bool = False
    checksum: int = 0  # Of the content of its media files.
    size: tuple[int, int, int] = (0, 0, 0)  # After truncation: its tokens, its labels and the values of its media.


def check_examples(selection: Selection, encode: Encode, max_length: int | None, workers: int) -> Iterator[Finding]:
    """Encode each example and yield what was found, in order. No decoded media is kept."""
    check = partial(_check, selection.examples, encode, max_length)
    indices: Any = selection.indices  # A DataLoader takes any sequence.
    yield from DataLoader(indices, batch_size=None, num_workers=workers, collate_fn=check)


def _check(examples: Examples, encode: Encode, max_length: int | None, index: int) -> Finding:
    try:
        example = examples[index]
        with located(examples.place(index)):
            whole = encode(example)
            used = [sequence.truncated(max_length) for sequence in whole]
    except InputError as error:
        return Finding(index, str(error))
    items = [item for sequence in used for item in sequence.items]
    modalities = frozenset(modality for item in items for modality in item.modalities)
    values = sum(tensor.numel() for item in items for tensor in item.tensors.values())
    size = (sum(len(sequence.ids) for sequence in used), sum(sum(sequence.in_reply) for sequence in used), values)
    longest = max(len(sequence.ids) for sequence in whole)
    return Finding(index, None, longest, modalities, has_no_break_space(example), media_checksum(example), size)


def media_checksum(example: Example) -> int:
    """A checksum of the content of the files that `example` names. It is 0 if there are none."""
    checksum = 0
    for name in media_paths(example):
        with open(name, "rb") as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return checksum


def media_paths(example: Example) -> list[str]:
    sources = leaves([source for _, source in sources_of(parse_messages(all_messages(example)))])
    return [name for name in sources if isinstance(name, str) and is_file(name)]
