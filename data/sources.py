"""Opening what a user names as data: a file, a folder, a dataset on the hub, or a table in memory."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..processors.core.unread import modality_of
from ..utils.errors import InputError
from .arrow import ArrowRecords, find_split, is_saved, open_parquet, open_saved
from .delimited import DelimitedRecords
from .records import JsonRecords
from .turns import fields_of, find_layout

_TABLE = re.compile(r".*\.((?P<delimited>csv|tsv)(\.gz)?|(?P<parquet>parquet|pq)|(json|jsonl|ndjson)(\.gz)?)", re.I)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
IsKnown = Callable[[str], bool]


@dataclass
class Source:
    """The records of one file or table."""

    records: Any
    name: str = "the dataset"
    folder: Path = field(default_factory=Path)  # Where its media paths start.
    sha256: str | None = None  # None for data in memory.
    is_table: bool = False  # Whether all records have the same columns.

    def place(self, index: int) -> str:
        """Where a person finds record `index`."""
        if isinstance(self.records, JsonRecords | DelimitedRecords):
            return self.records.place(index)
        return f"{self.name}, example {index}" if self.sha256 else f"example {index}"


def open_sources(data: Any, split: str | None, is_known: IsKnown) -> list[Source]:
    """`is_known` says which names a header may have."""
    if not isinstance(data, str | os.PathLike):
        sources = [_in_memory(data[split] if split and isinstance(data, Mapping) and split in data else data)]
        has_splits = isinstance(data, Mapping)
    else:
        name, subset, named = parse_name(data)
        if named and split and named != split:
            raise InputError(f"{data} names a split, and `--split` names {split!r}. Keep one.")
        path, split = Path(name).expanduser(), named or split
        if has_splits := path.is_dir() or is_hub_id(name):
            sources = _open_split(str(path) if path.is_dir() else name, subset, split, is_known)
        else:
            sources = [_open_file(path, is_known)]
    if split and not has_splits:
        raise InputError(f"{sources[0].name} is one table, and has no split {split!r}. Leave the split out.")
    return sources


def parse_name(data: str | os.PathLike[str]) -> tuple[str, str | None, str | None]:
    """The path or hub id, the subset and the split of `NAME`, `NAME:SPLIT` or `NAME:SUBSET:SPLIT`."""
    text = os.fspath(data)
    parts = re.fullmatch(r"(.+?)(?::([\w.-]+))??(?::([\w.-]+))?", text)
    return (
        (text, None, None) if not parts or os.path.exists(os.path.expanduser(text)) else (parts[1], parts[2], parts[3])
    )


def is_hub_id(name: str) -> bool:
    """A name such as `data/train.csv` is a file that is missing, and is not sent to the hub."""
    return bool(_HUB_ID.fullmatch(name)) and not _TABLE.fullmatch(name) and not Path(name).parent.is_dir()


def absolute_name(data: str | os.PathLike[str]) -> str:
    """`data` in a form that means the same from any working directory."""
    name, *parts = parse_name(data)
    name = str(name)
    return ":".join([name if is_hub_id(name) else str(Path(name).expanduser().resolve()), *filter(None, parts)])


def _open_file(path: Path, is_known: IsKnown, folder: Path | None = None, features: Any = None) -> Source:
    kind = _TABLE.fullmatch(path.name)
    if not path.is_file() or not kind or not (kind["delimited"] or kind["parquet"]):
        records = JsonRecords(path)
        folder = folder or (path.parent if path.is_file() else Path())
        return Source(_unwrapped(records) or records, str(path), folder, records.sha256)
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    table = DelimitedRecords(path, is_known) if kind["delimited"] else open_parquet(path, features)
    return Source(table, str(path), folder or path.parent, sha256, is_table=True)


def _open_split(name: str, subset: str | None, split: str | None, is_known: IsKnown) -> list[Source]:
    """A folder or a repository: its metadata files, or else its tables, or else its media with folders as labels."""
    if is_saved(Path(name)):
        records = open_saved(name, split)
        return [Source(records, name, Path(name), records.fingerprint, is_table=True)]
    folder, features = Path(name), None
    files = [] if split or not folder.is_dir() else list(filter(_is_metadata, sorted(folder.iterdir())))
    if not files:
        folder, files, features = find_split(name, subset, split)
    if metadata := list(filter(_is_metadata, files)):
        if len({file.parent for file in metadata}) < len(metadata):
            raise InputError(
                f"{name} has several metadata files: {[file.name for file in metadata]}. Pass one of them."
            )
        sources = [_open_file(file, is_known) for file in metadata]
        for source in sources:
            source.is_table = True
        return sources
    tables = [file for file in files if _TABLE.fullmatch(file.name)]
    if len(tables) > 1 and Path(name).is_dir() and not any(re.search(r"\d-of-\d|^(part-)?\d", t.name) for t in tables):
        raise InputError(f"{name} has several tables: {[table.name for table in tables]}. Name those that you mean.")
    if tables:
        return [_open_file(table, is_known, folder, features) for table in tables]
    media = {file: modality for file in files if (modality := modality_of(file, folder))}
    labelled = len({file.parent for file in media}) > 1
    rows = [{"file": str(file)} | ({"label": file.parent.name} if labelled else {}) for file in media]
    listing = "\n".join(file.relative_to(folder).as_posix() for file in media)
    return [Source(rows, name, folder, hashlib.sha256(os.fsencode(listing)).hexdigest(), is_table=True)]


def _is_metadata(file: Path) -> bool:
    return file.name.lower().startswith("metadata.") and bool(_TABLE.fullmatch(file.name))


def _in_memory(table: Any) -> Source:
    if isinstance(table, Mapping) or not hasattr(table, "__len__") or not hasattr(table, "__getitem__"):
        raise InputError(
            f"a {type(table).__name__} cannot be read as a dataset. Pass a file, a folder, a hub id, a list of "
            "examples, or one `datasets.Dataset` that is not streamed, such as `splits['train']`."
        )
    if hasattr(table, "iloc"):  # A table of pandas.
        return Source(table.to_dict("records"), is_table=True)
    if hasattr(table, "with_format") and table.format["type"] != "custom":
        return Source(ArrowRecords(table), is_table=True)
    return Source(table)


def _unwrapped(records: JsonRecords) -> list[Any] | None:
    """The examples of a file such as `{"data": [...]}`. Each also gets the keys that stand beside the list."""
    try:
        [outer] = records if len(records) == 1 else [None]
        if not isinstance(outer, dict) or _is_example(outer):
            return None
        keys = [key for key, value in outer.items() if isinstance(value, list) and any(map(_is_example, value))]
    except InputError:
        return None  # It is reported with its line, as the error of the only example.
    if len(keys) > 1:
        raise InputError(f"{records.name} has examples under each of {keys}. Save each list as a file of its own.")
    return [outer | entry if isinstance(entry, dict) else entry for entry in outer.pop(keys[0])] if keys else None


def _is_example(record: object) -> bool:
    return isinstance(record, dict) and find_layout(fields_of(record, "an example"), needs_reply=False) is not None
