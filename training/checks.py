"""Trying every row as training will use it, before any weight is loaded."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from ..configs.errors import InputError, located
from .collator import ChatCollator
from .dataset import Rows, has_no_break_space


@dataclass(frozen=True)
class Selection:
    """Some of a dataset's rows, with `options` for the processor where a row does not set them itself."""

    rows: Rows
    indices: Sequence[int]
    options: dict[str, Any]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> dict[str, Any]:
        row = self.rows[self.indices[position]]
        return row | {"chat_template_kwargs": self.options | row.get("chat_template_kwargs", {})}


class Finding(NamedTuple):
    row: int
    fault: str | None = None
    tokens: int = 0  # Before `max_length` cuts.
    modalities: frozenset[str] = frozenset()
    no_break_space: bool = False


def check_rows(selection: Selection, collator: ChatCollator, workers: int) -> Iterator[Finding]:
    """A finding for each row, in order. Its media is decoded and dropped again."""
    uncut = copy.copy(collator)
    uncut.max_length = None
    trials: Any = _Trials(selection, collator, uncut)
    for findings in DataLoader(trials, batch_size=16, num_workers=workers, collate_fn=list):
        yield from findings


@dataclass(frozen=True)
class _Trials:
    selection: Selection
    collator: ChatCollator
    uncut: ChatCollator

    def __len__(self) -> int:
        return len(self.selection)

    def __getitem__(self, position: int) -> Finding:
        index = self.selection.indices[position]
        try:
            row = self.selection[position]
            with located(self.selection.rows.place(index)):
                whole = self.uncut._encode(row)
                too_long = len(whole.ids) > (self.collator.max_length or len(whole.ids))
                used = self.collator._encode(row) if too_long else whole
        except InputError as error:
            return Finding(index, str(error))
        modalities = frozenset(modality for item in used.items for modality in item.modalities)
        return Finding(index, None, len(whole.ids), modalities, has_no_break_space(row))
