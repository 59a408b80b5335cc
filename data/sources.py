"""Opening what a user names as data: a file, a folder, a dataset on the hub, or a table in memory."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from ..utils.errors import InputError
from .arrow import (
    Features,
    download,
    has_class_labels,
    hub_splits,
    open_parquet,
    saved_splits,
    stop_decoding,
    with_class_names,
)
from .delimited import read_delimited
from .folders import TABLE, find_splits, holds_predictions, list_files, read_card, usual_split
from .grid import Grid
from .media_files import modality_of
from .records import JsonRecords, reading
from .roles import CONVERSATION_KEYS, QUESTION_KEYS, ReadOptions
from .values import keyword
from .workbook import read_workbook

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ARROW_ROWS = 50  # Enough to show the columns of a `Dataset`, whose rows may each hold a video.


@dataclass
class Source:
    """The records of one file or table."""

    records: Any
    name: str = "the dataset"
    folder: Path = field(default_factory=Path)  # Where its media paths start.
    sha256: str | None = None  # None for data in memory.
    is_table: bool = False  # Whether all records have the same columns.
    features: Features = field(default_factory=dict)
    path: Path | None = None
    passed_over: list[str] = field(default_factory=list)  # The files of its folder that are not read.
    is_media_folder: bool = False  # Then its records have a `file`, and a `label` if that lies in a subfolder.

    def __post_init__(self) -> None:
        self._is_arrow = hasattr(self.records, "with_format") and self.records.format["type"] != "custom"
        if self._is_arrow:
            self.records, self.is_table = self.records.with_format(None), True  # A view has features of its own.
            stop_decoding(self.records.info.features)
            declared = {name: feature for name, feature in self.features.items() if has_class_labels(feature)}
            self.features = {**self.records.features, **declared}

    def record(self, index: int) -> Any:
        return with_class_names(self.records[index], self.features)

    def select(self, columns: list[str]) -> "Source":
        """The same records with at least `columns`. Arrow reads them faster without the media of the others."""
        return replace(self, records=self.records.select_columns(columns)) if self._is_arrow else self

    def scan(self, columns: list[str] | None = None) -> Iterator[object]:
        """The readable records: all of them, with at least `columns`, or else enough to show every column."""
        source = self.select(columns) if columns else self
        for index in islice(range(len(self.records)), _ARROW_ROWS if self._is_arrow and not columns else None):
            with suppress(InputError):  # It is reported as a bad example.
                yield source.record(index)

    def class_names(self, column: str) -> list[str] | None:
        """The labels that `column` may hold, if it is a `ClassLabel` or stands for class folders."""
        if self.is_media_folder:
            return sorted({record[column] for record in self.records if column in record})
        return getattr(self.features.get(column), "names", None)

    def place(self, index: int) -> str:
        """Where a person finds record `index`."""
        if isinstance(self.records, JsonRecords | Grid):
            return self.records.place(index)
        if self.is_media_folder:
            return self.records[index]["file"]
        return f"{self.name}, example {index}" if self.sha256 else f"example {index}"


def open_sources(data: Any, split: str | None, options: ReadOptions) -> list[Source]:
    """The tables of one dataset. There are several if it is stored in shards."""
    if not isinstance(data, str | os.PathLike):
        if split and isinstance(data, Mapping) and split in data:
            data, split = data[split], None
        source = _in_memory(data)
    else:
        name, subset, named = parse_name(data)
        if named and split and named != split:
            raise InputError(f"{data} names a split, and `--split` names {split!r}. Keep one.")
        path, split = Path(name).expanduser(), named or split
        if path.is_dir():
            return _open_folder(path, subset, split, options)
        if is_hub_id(name):
            splits, features = hub_splits(name, subset)
            folder, files = download(name, splits[_choose_split(name, splits, split)])
            return _open_files(name, folder, _with_modalities(files), features, options)
        if split and (kind := TABLE.fullmatch(name)) and kind["workbook"]:
            options, split = replace(options, sheet=split), None
        source = _open_table(path, options)
    if split:
        raise InputError(f"{source.name} is one table, and has no split {split!r}. Leave the split out.")
    return [source]


def parse_name(data: str | os.PathLike[str]) -> tuple[str, str | None, str | None]:
    """The path or hub id, the subset and the split of `NAME`, `NAME:SPLIT` or `NAME:SUBSET:SPLIT`."""
    if re.match(r"\w{2,}://?", text := os.fspath(data)):
        raise InputError("the data is given as a URL. Download it and pass the file, or pass a dataset's hub id.")
    parts = re.fullmatch(r"(.+?)(?::([\w.-]+))??(?::([\w.-]+))?", text)
    if not parts or os.path.exists(os.path.expanduser(text)):
        return text, None, None
    return parts[1], parts[2], parts[3]


def is_hub_id(name: str) -> bool:
    """A name such as `data/train.csv` is a file that is missing, and is not sent to the hub."""
    return bool(_HUB_ID.fullmatch(name)) and not TABLE.fullmatch(name) and not Path(name).parent.is_dir()


def absolute_name(data: str | os.PathLike[str]) -> str:
    """`data` in a form that means the same from any working directory."""
    name, subset, split = parse_name(data)
    return ":".join(filter(None, (name if is_hub_id(name) else str(Path(name).expanduser().resolve()), subset, split)))


def _choose_split(name: str, splits: Collection[str], split: str | None) -> str:
    """The name among `splits` that `split` stands for, such as "val2017" for "validation"."""
    found = [other for other in splits if split in (None, other)]
    found = found or [other for other in splits if split == usual_split(other)]
    if len(found) == 1:
        return found[0]
    problem = "has several splits" if split is None else f"has no split {split!r}"
    raise InputError(f"{name} {problem}. Name one of {', '.join(splits)}, as in {name}:{next(iter(splits))}.")


def _open_table(path: Path, options: ReadOptions) -> Source:
    kind = TABLE.fullmatch(path.name)
    if not path.is_file() or not kind or not (kind["delimited"] or kind["parquet"] or kind["workbook"]):
        records = JsonRecords(path, options.encoding)
        folder = path.parent if path.is_file() else Path()
        return Source(_unwrapped(records) or records, str(path), folder, records.sha256, path=path)
    with reading(path), path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    if kind["workbook"]:
        sheet = read_workbook(path, options.is_known, options.sheet)
        digest.update(sheet.name.removeprefix(str(path)).encode())  # Another sheet is other data.
        return Source(sheet, sheet.name, path.parent, digest.hexdigest(), is_table=True, path=path)
    table = read_delimited(path, options.is_known, options.encoding) if kind["delimited"] else open_parquet(path)
    return Source(table, str(path), path.parent, digest.hexdigest(), is_table=True, path=path)


def _open_folder(path: Path, subset: str | None, split: str | None, options: ReadOptions) -> list[Source]:
    name, folder = str(path), path.resolve()
    if saved := saved_splits(folder):
        table = saved[_choose_split(name, saved, split)]
        return [Source(table, name, folder, table._fingerprint)]
    with reading(path):
        splits, features = read_card(folder, subset)
        if not (split or splits) and (metadata := sorted(filter(_is_metadata, folder.iterdir()))):
            return _open_files(name, folder, dict.fromkeys(metadata), features, options)
        files, outputs = list_files(folder)
    modalities = _with_modalities(files)
    media, tables = list(filter(modalities.get, files)), [file for file in files if TABLE.fullmatch(file.name)]
    splits = splits or find_splits(folder, media, tables, split)
    chosen = {file: modalities[file] for file in splits[_choose_split(name, splits, split)] if file in modalities}
    sources = _open_files(name, folder, chosen, features, options)
    # The files of other splits are not passed over, and neither is the media that a table may name.
    read = {source.path for source in sources} | set(filter(chosen.get, chosen) if not sources[0].path else media)
    elsewhere = {file for listed in splits.values() for file in listed if file not in chosen}
    unread = sorted({*files, *outputs} - read - elsewhere - {folder / "README.md"})
    sources[0].passed_over = [file.relative_to(folder).as_posix() for file in unread]
    return sources


def _open_files(
    name: str, folder: Path, modalities: Mapping[Path, str | None], features: Features, options: ReadOptions
) -> list[Source]:
    """The metadata files of a split, or else its media with subfolders as labels, or else its tables."""
    if metadata := list(filter(_is_metadata, modalities)):
        if len({file.parent for file in metadata}) < len(metadata):
            raise InputError(f"{name} has several metadata files: {[file.name for file in metadata]}. Pass one.")
        return [replace(_open_table(file, options), is_table=True, features=features) for file in metadata]
    if media := list(filter(modalities.get, modalities)):
        top = Path(os.path.commonpath([file.parent for file in media]))
        rows = [{"file": str(file)} | ({"label": file.parent.name} if file.parent != top else {}) for file in media]
        listing = "\n".join(file.relative_to(folder).as_posix() for file in media)
        sha256 = hashlib.sha256(os.fsencode(listing)).hexdigest()
        return [Source(rows, name, folder, sha256, is_table=True, is_media_folder=True)]
    tables = [file for file in modalities if TABLE.fullmatch(file.name)]
    if not tables:
        raise InputError(f"{name} has no examples: it holds neither media nor a table. Check the folder.")
    is_sharded = any(re.search(r"\d-of-\d|^(part-)?\d", table.name) for table in tables)
    if len(tables) > 1 and not is_sharded and Path(name).is_dir():
        raise InputError(f"{name} has several tables: {[table.name for table in tables]}. Name those that you mean.")
    return [replace(_open_table(table, options), folder=folder, features=features) for table in tables]


def _with_modalities(files: list[Path]) -> dict[Path, str | None]:
    return {file: None if TABLE.fullmatch(file.name) else modality_of(file, file.parent) for file in files}


def _is_metadata(file: Path) -> bool:
    is_named_so = file.name.lower().startswith("metadata.") and bool(TABLE.fullmatch(file.name))
    return is_named_so and not holds_predictions(file)


def _in_memory(table: Any) -> Source:
    if isinstance(table, Mapping) or not hasattr(table, "__len__") or not hasattr(table, "__getitem__"):
        raise InputError(
            f"a {type(table).__name__} cannot be read as a dataset. Pass a file, a folder, a hub id, a list of "
            "examples, or one `datasets.Dataset` that is not streamed, such as `splits['train']`."
        )
    return Source(table.to_dict("records"), is_table=True) if hasattr(table, "iloc") else Source(table)


def _unwrapped(records: JsonRecords) -> list[object] | None:
    """The examples of a file such as `{"data": [...]}`. Each also gets the keys that stand beside the list."""
    try:
        [outer] = records if len(records) == 1 else [None]
    except InputError:
        return None  # It is reported with its line, as the error of the only example.
    if not isinstance(outer, dict) or _is_example(outer):
        return None
    keys = [key for key, value in outer.items() if isinstance(value, list) and any(map(_is_example, value))]
    if len(keys) > 1:
        raise InputError(f"{records.name} has examples under each of {keys}. Save each list as a file of its own.")
    return [outer | entry if isinstance(entry, dict) else entry for entry in outer.pop(keys[0])] if keys else None


def _is_example(record: object) -> bool:
    return isinstance(record, dict) and any(keyword(key) in (*CONVERSATION_KEYS, *QUESTION_KEYS) for key in record)
