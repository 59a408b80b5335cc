"""`read_dataset`: a user's training set as rows for `ChatCollator`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from ..configs.errors import InputError, located
from .layouts import read_row
from .records import JsonRecords

MOST_FAULTS_SHOWN = 20


def read_dataset(path: Any, media_root: str | os.PathLike[str] | None = None) -> Sequence[dict[str, Any]]:
    """Rows with `messages` from a JSON or JSONL file, a `datasets.Dataset` or a list of records.

    The layouts of transformers, ms-swift, ShareGPT, LLaVA, MiniCPM-V, OpenAI and TRL are recognised. Relative media
    paths start at `media_root`, which defaults to the file's folder, or else to the working directory. Every row is
    checked, and one `InputError` lists the bad ones. Media must exist, but is not opened.
    """
    rows = Rows(path, media_root)
    faults, with_odd_spaces = [], []
    for index in range(len(rows)):
        try:
            if has_no_break_space(rows[index]):
                with_odd_spaces.append(index)
        except InputError as error:
            faults.append(str(error))
    if len(faults) == 1:
        raise InputError(faults[0])
    if faults:
        raise InputError(f"{len(faults):,} of {len(rows):,} rows are bad:\n{list_faults(faults)}")
    if with_odd_spaces:
        warnings.warn(no_break_note(rows, with_odd_spaces), stacklevel=2)
    return rows


class Rows(Sequence[dict[str, Any]]):
    """A dataset whose records become rows as they are asked for. A bad one raises an `InputError` with its place."""

    def __init__(self, source: Any, media_root: str | os.PathLike[str] | None = None) -> None:
        folder = Path()
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            self._records, self.name, folder = JsonRecords(path), str(path), path.parent
        else:
            self._records, self.name = _undecoded(source), "the dataset"
        self._root = (folder if media_root is None else Path(media_root).expanduser()).resolve()
        if not self._root.is_dir():
            raise InputError(f"the media root {self._root} is not a folder. Name the one that media paths start from.")
        if not len(self._records):
            raise InputError(f"{self.name} is empty: it has no rows. Check that it was written completely.")

    def __len__(self) -> int:
        return len(self._records)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> dict[str, Any] | list[dict[str, Any]]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[one] for one in chosen]
        with located(self.place(chosen)):
            return read_row(self._records[chosen], self._root)

    def __repr__(self) -> str:
        return f"<{len(self):,} rows of {self.name}>"

    def place(self, index: int) -> str:
        """Where a person finds row `index`."""
        return self._records.place(index) if isinstance(self._records, JsonRecords) else f"row {index}"


def _undecoded(source: Any) -> Any:
    """`source`, or a view of a `datasets.Dataset` that gives its media as paths and bytes."""
    if isinstance(source, Mapping) or not hasattr(source, "__len__") or not hasattr(source, "__getitem__"):
        raise InputError(
            f"a {type(source).__name__} cannot be read as a dataset. Pass a JSON or JSONL file, a list of rows, or one "
            "`datasets.Dataset` that is not streamed, such as `splits['train']`."
        )
    if not hasattr(source, "with_format") or source.format["type"] == "custom":
        return source
    view = source.with_format(None)  # It has its own copy of the features.
    features = [view.info.features]
    while features:
        feature = features.pop()
        if isinstance(feature, dict | list):
            features += feature.values() if isinstance(feature, dict) else feature
        elif hasattr(feature, "feature"):
            features.append(feature.feature)
        elif type(feature).__name__ in ("Image", "Video", "Audio"):
            feature.decode = False
    return view


def list_faults(faults: Sequence[str]) -> str:
    rest = len(faults) - MOST_FAULTS_SHOWN
    return "\n".join([*faults[:MOST_FAULTS_SHOWN], *([f"... and {rest:,} more."] if rest > 0 else [])])


def has_no_break_space(row: Mapping[str, Any]) -> bool:
    return any("\xa0" in part.get("text", "") for message in row["messages"] for part in message["content"])


def no_break_note(rows: Rows, indices: Sequence[int]) -> str:
    """They look like spaces and are other tokens, but may be meant, so they are neither replaced nor refused."""
    return (
        f"{len(indices):,} row(s) hold no-break spaces (U+00A0), which are learned as they are; the first is "
        f"{rows.place(indices[0])}. Replace them if they came from copying a web page."
    )
