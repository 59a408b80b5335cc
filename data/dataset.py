"""`read_dataset`: a user's training set as examples for `ChatCollator`."""

import hashlib
import os
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, overload

from ..configs.base import MEDIA_KEYS
from ..utils.errors import InputError, located
from .columns import PAIR_ROLES, ColumnNames, Columns, find_columns, is_known, parse_columns
from .layouts import Example, all_messages, read_example
from .pairs import chosen_record, columns_of_sides, read_pair
from .rows import read_row
from .sources import Source, absolute_name, open_sources
from .turns import CONVERSATION_KEYS, fields_of, keyword

MOST_ERRORS_SHOWN = 20
_SAMPLED = 50  # Records that show which columns a source has.
_LARGE = (*CONVERSATION_KEYS, *MEDIA_KEYS)  # Their names say all, and their values may hold whole files.
OneSource = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
DataSource = OneSource | Sequence[OneSource]
Purpose = Literal["train", "eval", "predict", "dpo"]


def read_dataset(
    path: DataSource,
    media_root: str | os.PathLike[str] | None = None,
    *,
    columns: ColumnNames | None = None,
    prompt: str | None = None,
    split: str | None = None,
    require_reply: bool = True,
) -> Sequence[Example]:
    """Read and check a table, or conversations in the layout of transformers, TRL, OpenAI, ms-swift and others.

    Args:
        path: A CSV, TSV, Parquet, JSON or JSONL file, a folder, a dataset's hub id, a `datasets.Dataset`, a
            `DataFrame` or a list of records. A list of several such sources is joined.
        media_root: Where relative media paths start. The default is the file's folder, or the working directory.
        columns: The columns whose names are not the usual ones, as in `{"prompt": "q", "response": "a"}`.
        prompt: One question for all rows.
        split: The split of a folder or of a dataset on the hub.
        require_reply: False reads examples for `predict`, which need no reply.

    Returns:
        The examples, with `messages` for `ChatCollator` and `predict`. If any is bad, one `InputError` lists those.

    Example:
        >>> examples = polyvlm.read_dataset("receipts.csv", columns={"response": "total"}, prompt="What is the total?")
    """
    examples = Examples(path, media_root, columns, prompt, split, "train" if require_reply else "predict")
    errors, with_odd_spaces = [], []
    for index in range(len(examples)):
        try:
            if has_no_break_space(examples[index]):
                with_odd_spaces.append(index)
        except InputError as error:
            errors.append(str(error))
    if len(errors) == 1:
        raise InputError(errors[0])
    if errors:
        raise InputError(f"{len(errors):,} of {len(examples):,} examples are bad:\n{list_errors(errors)}")
    if with_odd_spaces and require_reply:
        warnings.warn(no_break_note(examples, with_odd_spaces), stacklevel=2)
    return examples


class Examples(Sequence[Example]):
    """A dataset whose records become examples on demand. A bad one raises an `InputError` with its place."""

    def __init__(
        self,
        data: Any,
        media_root: str | os.PathLike[str] | None = None,
        columns: ColumnNames | None = None,
        prompt: str | None = None,
        split: str | None = None,
        purpose: Purpose = "train",
        *,
        task: object = None,
        encoding: str | None = None,
        sheet: str | None = None,
        answer_format: str | None = None,
        pages: str | None = None,
    ) -> None:
        if prompt is not None and not prompt.strip():
            raise InputError("`--prompt` is empty. Give a question, or leave it out.")
        named, given = data if _is_several(data) else [data], parse_columns(columns)
        if purpose != "dpo" and (role := next((role for role in PAIR_ROLES if role in given), None)):
            raise InputError(f"`columns` names the {role} reply, which only `--method dpo` reads. Leave it out.")
        self._sources = [source for one in named for source in open_sources(one, split, partial(is_known, given))]
        self._prompt, self._purpose, self._given = prompt, purpose, given
        self.name = ", ".join(os.fspath(one) if isinstance(one, str | os.PathLike) else "the dataset" for one in named)
        self.file = _identity(named, self._sources)
        self.files = [Path(source.name) for source in self._sources if os.path.isfile(source.name)]
        for source in self._sources:
            source.folder = (source.folder if media_root is None else Path(media_root).expanduser()).resolve()
            if not source.folder.is_dir():
                raise InputError(
                    f"the media root {source.folder} is not a folder. Name the one that media paths start from."
                )
            if not len(source.records):
                raise InputError(f"{source.name} is empty: it has no examples. Check that it was written completely.")
        self._columns = [self._find_columns(source, given) for source in self._sources]
        self._starts = [0, *accumulate(len(source.records) for source in self._sources)]

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self[one] for one in selected]
        with located(self.place(selected)):
            return self._read(selected)

    def each(self, indices: Iterable[int]) -> Iterator[tuple[str, Example | InputError]]:
        """For each index the place, and the example or what is wrong with it."""
        return (_attempt(self.place(index), partial(self._read, index)) for index in indices)

    def describe(self) -> str:
        """The role of each column."""
        roles = (f"{role}={name}" for columns in self._columns for role, names in columns.items() for name in names)
        return f"{self.name}: {len(self):,} examples. Columns: {', '.join(roles) or 'the usual ones'}."

    @property
    def has_questions(self) -> bool:
        """Whether a column of questions is read, so that a `prompt` goes before each of them."""
        return any("prompt" in columns for columns in self._columns)

    def class_of(self, index: int) -> str | None:
        """The class of example `index`, if its reply is a class label."""
        [column] = self._columns[self._locate(index)[0]].get("response", [None])
        return str(self.record(index).get(column)) if column in ("label", "class", "category") else None

    def record(self, index: int) -> Any:
        """Example `index` as its source has it."""
        number, position = self._locate(index)
        return self._sources[number].records[position]

    def _locate(self, index: int) -> tuple[int, int]:
        """The number of the source that has example `index`, and the example's position there."""
        number = bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]

    def _read(self, index: int) -> Example:
        number, _ = self._locate(index)
        root, scored = self._sources[number].folder, self._purpose in ("eval", "predict")

        def read(record: Any) -> Example:
            fields = read_row(record, self._columns[number], self._prompt, scored, root)
            return read_example(fields, root, self._purpose != "predict")

        record = self.record(index)
        return read_pair(record, self._given, read) if self._purpose == "dpo" else read(record)

    def __repr__(self) -> str:
        return f"<{len(self):,} examples of {self.name}>"

    def place(self, index: int) -> str:
        """Where a person finds example `index`."""
        number, position = self._locate(index)
        source = self._sources[number]
        return source.place(position if source.sha256 else index)

    def _find_columns(self, source: Source, given: Columns) -> Columns:
        sample, is_pairs = [], self._purpose == "dpo"
        for index in range(min(len(source.records), _SAMPLED)):
            with suppress(InputError):  # It is reported as a bad example.
                if isinstance(record := source.records[index], Mapping):
                    record = chosen_record(record, given) if is_pairs else record
                    sample.append({key: None if keyword(key) in _LARGE else value for key, value in record.items()})
        given = columns_of_sides(given) if is_pairs else given
        has_prompt, needs_reply = self._prompt is not None, self._purpose != "predict"
        with located(source.name):
            return (
                find_columns(sample, given, has_prompt, needs_reply, source.is_table, source.folder)
                if sample
                else given
            )


def each_example(data: Any, task: object = None) -> Iterator[tuple[str, Example | InputError]]:
    """Each example's place, and the example or what is wrong with it. An iterator is read as far as needed."""
    if isinstance(data, Examples):
        return data.each(range(len(data)))
    is_streamed = isinstance(data, Iterable) and not isinstance(data, Sized)
    if _is_several(data) or isinstance(data, Mapping) or (_is_source(data) and not is_streamed):
        return each_example(Examples(data, purpose="predict"))
    if not isinstance(data, Iterable):
        raise InputError(f"the examples are a {type(data).__name__}. Pass a list of them, or a file.")
    return (_attempt(f"example {index}", partial(_read_alone, record)) for index, record in enumerate(data))


def _read_alone(record: Any) -> Example:
    root = Path.cwd()
    fields = fields_of({"messages": record} if isinstance(record, list | tuple) else record, "an example")
    columns = find_columns([fields], {}, has_prompt=False, needs_reply=False, is_table=False, root=root)
    return read_example(read_row(fields, columns, None, True, root), root, needs_reply=False)


def _attempt(place: str, read: Callable[[], Example]) -> tuple[str, Example | InputError]:
    try:
        with located(place):
            return place, read()
    except InputError as error:
        return place, error


def _is_several(data: object) -> bool:
    return isinstance(data, list | tuple) and bool(data) and all(map(_is_source, data))


def _is_source(entry: object) -> bool:
    return isinstance(entry, str | os.PathLike) or hasattr(entry, "with_format") or hasattr(entry, "iloc")


def _identity(named: Sequence[Any], sources: Sequence[Source]) -> dict[str, Any] | None:
    """Where the data is and a hash of its content, as a run records them."""
    hashes = [source.sha256 or "" for source in sources]
    if not all(hashes):
        return None
    first, *more = map(absolute_name, named)
    sha256 = hashes[0] if len(hashes) == 1 else hashlib.sha256(" ".join(hashes).encode()).hexdigest()
    return {"path": first, "sha256": sha256} | ({"more_paths": more} if more else {})


def list_errors(errors: Sequence[str]) -> str:
    hidden = len(errors) - MOST_ERRORS_SHOWN
    return "\n".join([*errors[:MOST_ERRORS_SHOWN], *([f"... and {hidden:,} more."] if hidden > 0 else [])])


def has_no_break_space(example: Example) -> bool:
    parts = (part for message in all_messages(example) for part in message["content"])
    return any("\xa0" in part.get("text", "") for part in parts if isinstance(part, dict))


def no_break_note(examples: Examples, indices: Sequence[int]) -> str:
    """They look like spaces and are other tokens, but may be meant, so they are neither replaced nor refused."""
    return (
        f"{len(indices):,} example(s) hold no-break spaces (U+00A0), which are learned as they are; the first is "
        f"{examples.place(indices[0])}. Replace them if they came from copying a web page."
    )
