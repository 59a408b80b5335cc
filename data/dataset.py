"""`read_dataset`: a user's training set as examples for `ChatCollator`."""

import hashlib
import logging
import os
import unicodedata
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NotRequired, TypedDict, TypeGuard, overload

from ..processors.core.task import Task
from ..processors.media.document import Pages
from ..utils.errors import InputError, located, printable
from .answers import READINGS, Options, find_answer_format
from .arrow import has_class_labels, stop_decoding
from .columns import Columns
from .layouts import Example, RowReader, all_messages
from .pairs import read_pair
from .roles import PAIR_ROLES, ColumnNames, Purpose, ReadOptions, parse_columns
from .sources import Source, absolute_name, open_sources
from .values import keyword, leaves

MOST_ERRORS_SHOWN = 20
_MOST_FILES_SHOWN = 10
OneSource = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
DataSource = OneSource | Sequence[OneSource]
logger = logging.getLogger(__name__)


class DataFile(TypedDict):
    """Where the data is, and a hash of its content, as a run records them."""

    path: str
    sha256: str
    more_paths: NotRequired[list[str]]


def read_dataset(
    path: DataSource,
    media_root: str | os.PathLike[str] | None = None,
    *,
    columns: ColumnNames | None = None,
    prompt: str | None = None,
    fields: Sequence[str] | None = None,
    split: str | None = None,
    require_reply: bool = True,
    encoding: str | None = None,
    sheet: str | None = None,
    answer_format: str | None = None,
    pages: Pages = None,
) -> Sequence[Example]:
    """Read and check a table, or conversations in the layout of transformers, TRL, OpenAI, ms-swift and others.

    Args:
        path: A CSV, TSV, Excel, Parquet, JSON or JSONL file, a folder, a dataset's hub id, a `datasets.Dataset`, a
            `DataFrame` or a list of records. A list of several such sources is joined.
        media_root: Where relative media paths start. The default is the file's folder, or the working directory.
        columns: The columns whose names are not the usual ones, as in `{"prompt": "q", "response": "a"}`.
        prompt: One question for all rows.
        fields: The columns whose cells are the reply, as one line of JSON. They also give a default prompt.
        split: The split of a folder or of a dataset on the hub.
        require_reply: False reads examples for `predict`. They keep their replies only if all of them have one.
        encoding: The encoding of a file that is not in UTF-8 or UTF-16, such as "cp1252".
        sheet: The sheet of a workbook.
        answer_format: What the answers to multiple-choice questions are: "letter", "text", "index0" or "index1".
        pages: The pages of each PDF or TIFF, such as "1-3,5".

    Returns:
        The examples, with `messages` for `ChatCollator` and `predict`. If any is bad, one `InputError` lists those.

    Example:
        >>> examples = polyvlm.read_dataset("receipts.csv", columns={"response": "total"}, prompt="What is the total?")
    """
    options: dict[str, Any] = {"encoding": encoding, "sheet": sheet, "answer_format": answer_format, "pages": pages}
    options["task"] = Task().override(fields=fields)
    examples = Examples(path, media_root, columns, prompt, split, "train" if require_reply else "predict", **options)
    if not require_reply:
        with suppress(InputError):
            return _checked(examples.for_purpose("eval"), is_learned=False)
    return _checked(examples, is_learned=require_reply)


class Examples(Sequence[Example]):
    """A dataset whose records become examples on demand. A bad one raises an `InputError` with its place."""

    def __init__(
        self,
        data: DataSource,
        media_root: str | os.PathLike[str] | None = None,
        columns: ColumnNames | None = None,
        prompt: str | None = None,
        split: str | None = None,
        purpose: Purpose = "train",
        *,
        task: Task | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        answer_format: str | None = None,
        pages: Pages = None,
    ) -> None:
        options = ReadOptions(
            purpose, parse_columns(columns), prompt, task or Task(), media_root, encoding, sheet, answer_format, pages
        )
        named: Sequence[object] = data if _is_several(data) else [data]
        self._datasets = [open_sources(entry, split, options) for entry in named]
        self._sources = [source for sources in self._datasets for source in sources]
        self._readers = [reader for sources in self._datasets for reader in _readers(sources, options)]
        self._starts = [0, *accumulate(len(source.records) for source in self._sources)]
        names = (os.fspath(entry) if isinstance(entry, str | os.PathLike) else "the dataset" for entry in named)
        self.name, self.file = ", ".join(names), _identity(named, self._sources)
        self.files = [source.path for source in self._sources if source.path]  # The tables that were read.
        self.has_questions = any("prompt" in reader.columns.roles for reader in self._readers)

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self[position] for position in selected]
        with located(self.place(selected)):
            return self._read(selected)

    def __repr__(self) -> str:
        return f"<{len(self):,} examples of {self.name}>"

    @property
    def column_arguments(self) -> list[str] | None:
        """The `--columns` that are in force, from the caller or the task, except for `chosen` and `rejected`."""
        named = [pair for reader in self._readers for pair in reader.columns.named.items() if pair[0] not in PAIR_ROLES]
        return list(dict.fromkeys(f"{role}={name}" for role, names in named for name in names)) or None

    @cached_property
    def classes(self) -> list[str] | None:
        """The labels, if every reply is the name of a class folder or the value of a `ClassLabel` column."""
        labels = []
        for source, reader in zip(self._sources, self._readers, strict=True):
            roles = reader.columns.roles
            if len(roles.get("response", ())) != 1 or roles.keys() & {"choices", "messages"}:
                return None
            if not (names := source.class_names(reader.columns.names[roles["response"][0]])):
                return None
            labels += [unicodedata.normalize("NFC", name.strip()) for name in names]
        return list(dict.fromkeys(filter(None, labels)))

    def for_purpose(self, purpose: Purpose) -> "Examples":
        """The same records, read for another purpose."""
        other, options = copy(self), replace(self._readers[0].options, purpose=purpose)
        other._readers = [reader for sources in self._datasets for reader in _readers(sources, options)]
        return other

    def each(self, indices: Iterable[int]) -> Iterator[tuple[str, Example | InputError]]:
        """Yield the place of each example, with the example or its error."""
        return (_attempt(self.place(index), partial(self._read, index)) for index in indices)

    def record(self, index: int) -> Any:
        """The cells of example `index`, under the names that its table has for them."""
        number, position = self._locate(index)
        return self._sources[number].record(position)

    def place(self, index: int) -> str:
        """Where a person finds example `index`."""
        number, position = self._locate(index)
        source = self._sources[number]
        return source.place(position if source.sha256 else index)

    def class_of(self, index: int) -> str | None:
        """The class of example `index`, if its reply is a class label."""
        reader = self._readers[self._locate(index)[0]]
        if "choices" in reader.columns.roles or not any(map(reader.is_class, reader.columns.roles.get("response", ()))):
            return None
        return next(iter(reader.answers(reader.cells(self.record(index)))), None)

    def describe(self) -> str:
        """What the columns were taken to mean, and which columns and files are left out."""
        descriptions: dict[str, str] = {}  # Shards share one.
        for source, reader in zip(self._sources, self._readers, strict=True):
            names, roles = reader.columns.names, {**reader.columns.roles, "ignore": [], "_references": []}
            lines = [", ".join(f"{role}={names[name]}" for role in roles for name in roles[role]) + "."]
            if reader.answer_format:
                lines.append(f"The answers are {READINGS[reader.answer_format]}.")
            if (empty := reader.without_fields) and not reader.is_unfinished:
                lines.append(
                    f"{len(empty):,} row(s) have every field empty, which is taken to mean that all are absent; the "
                    f"first is {source.place(empty[0])}. Remove any that are only not filled in yet."
                )
            if unused := [str(names[name]) for name in names if name not in {*leaves(roles), "_references"}]:
                lines.append(f"Columns that the model does not get: {', '.join(unused)}.")
            if files := source.passed_over:
                shown = ", ".join(files[:_MOST_FILES_SHOWN]) + ", ..." * (len(files) > _MOST_FILES_SHOWN)
                lines.append(f"Passed over {len(files):,} file(s) or folder(s) that are not examples: {shown}.")
            descriptions.setdefault("\n".join(lines), source.name)
        return printable("\n".join(f"Columns of {name}: {text}" for text, name in descriptions.items()))

    def log_omissions(self) -> None:
        """Log `describe()` if a column or a file is left out without the caller asking, or a row has no field."""
        has_notes = any(reader.columns.free or reader.without_fields for reader in self._readers)
        if has_notes or any(source.passed_over for source in self._sources):
            logger.warning(self.describe())

    def _locate(self, index: int) -> tuple[int, int]:
        """The number of the source that has example `index`, and the example's position there."""
        number = bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]

    def _read(self, index: int) -> Example:
        reader = self._readers[self._locate(index)[0]]
        cells = reader.cells(self.record(index))
        return read_pair(reader, cells) if reader.options.purpose == "dpo" else reader.read(cells)


def each_example(data: Any, task: Task | None = None) -> Iterator[tuple[str, Example | InputError]]:
    """Yield the place of each example, with the example or its error. An iterator is read only as far as needed."""
    if isinstance(data, Examples):
        return data.each(range(len(data)))
    is_streamed = isinstance(data, Iterable) and not isinstance(data, Sized)
    if _is_several(data) or isinstance(data, Mapping) or (_is_source(data) and not is_streamed):
        examples = Examples(data, purpose="predict", task=task)
        examples.log_omissions()
        return each_example(examples)
    if not isinstance(data, Iterable):
        raise InputError(f"the examples are a {type(data).__name__}. Pass a list of them, or a file.")
    if hasattr(data, "cast") and (features := getattr(data, "features", None)):  # A stream of `datasets`.
        stop_decoding(features := features.copy(), ("Video", "Audio", "Pdf"))  # It fetches and decodes images well.
        data = data.cast(features)
    options, unused = ReadOptions("predict", task=task or Task()), set[str]()

    def read(record: object) -> Example:
        record = {"messages": record} if isinstance(record, list | tuple) else record
        reader = RowReader.of_record(record, options, Path.cwd())
        if not unused.issuperset(reader.columns.free):
            unused.update(reader.columns.free)
            logger.warning(printable(f"Columns that the model does not get: {', '.join(reader.columns.free)}."))
        return reader.read(reader.cells(record))

    return (_attempt(f"example {index}", partial(read, record)) for index, record in enumerate(data))


def _readers(sources: list[Source], options: ReadOptions) -> list[RowReader]:
    """A reader for each table of one dataset. What the answers are is decided for all of them together."""
    readers = [_reader(source, options) for source in sources]
    answer_format = options.answer_format or ("mixed" if options.purpose == "dpo" else None)
    with located(sources[0].name):
        answer_format = answer_format or find_answer_format(chain(*map(_choices, sources, readers)))
    for reader in readers:
        if "choices" in reader.columns.roles and options.purpose != "predict":
            reader.answer_format = answer_format
    return readers


def _reader(source: Source, options: ReadOptions) -> RowReader:
    root = (source.folder if options.media_root is None else Path(options.media_root).expanduser()).resolve()
    if not root.is_dir():
        raise InputError(f"the media root {root} is not a folder. Name the one that media paths start from.")
    if not len(source.records):
        raise InputError(f"{source.name} is empty: it has no examples. Check that it was written completely.")
    classes = [keyword(name) for name, feature in source.features.items() if has_class_labels(feature)]
    if source.is_media_folder and options.purpose == "predict" and not options.columns:
        options = replace(options, columns={"file": ["file"]})  # A field may have that name too.
    with located(source.name):
        reader = RowReader(Columns(source.scan(), options, root, source.is_table), options, root, classes)
    if fields := reader.columns.fields:
        reader.without_fields = list(_without_fields(source, reader))
        share = len(reader.without_fields) / len(source.records)
        reader.is_unfinished = share == 1 or (share > 0.5 and len(fields) > 1)
    return reader


def _without_fields(source: Source, reader: RowReader) -> Iterator[int]:
    table = source.select([reader.columns.names[name] for name in reader.columns.fields.values()])
    for position in range(len(table.records)):
        with suppress(InputError):  # It is reported as a bad example.
            if not reader.has_field(reader.cells(table.record(position))):
                yield position


def _choices(source: Source, reader: RowReader) -> Iterator[tuple[str, Options]]:
    """The answer and the options of each row that has both."""
    roles, names = reader.columns.roles, reader.columns.names
    if "choices" in roles and "response" in roles:
        for record in source.scan([names[name] for name in (*roles["choices"], *roles["response"])]):
            with suppress(InputError):  # It is reported as a bad example.
                yield from filter(None, [reader.choice(reader.cells(record))])


def _checked(examples: Examples, is_learned: bool = True) -> Examples:
    errors, with_odd_spaces = [], []
    for index, (_, example) in enumerate(examples.each(range(len(examples)))):
        if isinstance(example, InputError):
            errors.append(str(example))
        elif has_no_break_space(example):
            with_odd_spaces.append(index)
    if errors:
        count = f"{len(errors):,} of {len(examples):,} examples are bad:\n" if len(errors) > 1 else ""
        raise InputError(count + list_errors(errors))
    if with_odd_spaces and is_learned:
        warnings.warn(no_break_note(examples, with_odd_spaces), stacklevel=3)
    examples.log_omissions()
    return examples


def _attempt(place: str, read: Callable[[], Example]) -> tuple[str, Example | InputError]:
    try:
        with located(place):
            return place, read()
    except InputError as error:
        return place, error


def _is_several(data: object) -> TypeGuard[Sequence[OneSource]]:
    return isinstance(data, list | tuple) and bool(data) and all(map(_is_source, data))


def _is_source(entry: object) -> TypeGuard[OneSource]:
    return isinstance(entry, str | os.PathLike) or hasattr(entry, "with_format") or hasattr(entry, "iloc")


def _identity(named: Sequence[Any], sources: Sequence[Source]) -> DataFile | None:
    hashes = [source.sha256 or "" for source in sources]
    if not all(hashes):
        return None
    first, *more = map(absolute_name, named)
    sha256 = hashes[0] if len(hashes) == 1 else hashlib.sha256(" ".join(hashes).encode()).hexdigest()
    return DataFile(path=first, sha256=sha256, more_paths=more) if more else DataFile(path=first, sha256=sha256)


def list_errors(errors: Sequence[str]) -> str:
    hidden = len(errors) - MOST_ERRORS_SHOWN
    return "\n".join([*errors[:MOST_ERRORS_SHOWN], *([f"... and {hidden:,} more."] if hidden > 0 else [])])


def has_no_break_space(example: Example) -> bool:
    parts = (part for message in all_messages(example) for part in message["content"])
    return any("\xa0" in part.get("text", "") for part in parts if isinstance(part, dict))


def no_break_note(examples: Examples, indices: Sequence[int]) -> str:
    """A no-break space looks like a space but is another token. It may be meant, so we only warn of it."""
    return (
        f"{len(indices):,} example(s) hold no-break spaces (U+00A0), which are learned as they are; the first is "
        f"{examples.place(indices[0])}. Replace them if they came from copying a web page."
    )
