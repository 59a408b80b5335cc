"""The files of a local folder, and how they divide into splits."""

import os
import re
from collections.abc import Iterator
from glob import glob
from pathlib import Path

import yaml
from huggingface_hub import metadata_load

from ..utils.errors import InputError
from .arrow import Features

TABLE = re.compile(
    r".*\.((?P<delimited>csv|tsv)(\.gz)?|(?P<parquet>parquet|pq)|(?P<workbook>xls[xmb]?|ods)|(json|jsonl|ndjson)(\.gz)?)",
    re.IGNORECASE,
)
Splits = dict[str, list[Path]]

_SPLIT = r"(?P<train>train(?:ing)?)|(?P<validation>val(?:id|idation)?|dev)|(?P<test>test(?:ing)?|eval(?:uation)?)"
_SPLIT_FOLDER = re.compile(rf"(?:{_SPLIT})[-_ ]?(?:\d*|set|data|images|split)", re.IGNORECASE)
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z])(?:{_SPLIT})(?![a-z])", re.IGNORECASE)
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")
_NOT_DATA = ("config.json", "dataset_info.json", "dataset_infos.json")
# A folder with one of these holds a run, a model or scores. Its `loss.png` and its JSON files are not examples.
_OUTPUT_FILES = {"training.yaml", "scores.json", "adapter_config.json", "tokenizer_config.json"}
_PREDICTIONS = re.compile(rb'\{"index": 0, "(prediction|error)"')


def list_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files that may be data, sorted, and what our commands wrote. Hidden files are in neither."""
    files: list[Path] = []
    outputs: list[Path] = []
    for path in _walk(folder, {folder.resolve()}):
        is_output = path.is_dir() or (path.name == "loss.png" and path.with_name("training.yaml").exists())
        (outputs if is_output or path.name in _NOT_DATA or holds_predictions(path) else files).append(path)
    return sorted(files, key=Path.as_posix), outputs


def lines_beside(table: Path) -> Path:
    """The hidden JSONL file from which `polyvlm predict` makes `table`."""
    return table.with_name(f".{table.name}.jsonl")


def holds_predictions(path: Path) -> bool:
    """Whether `polyvlm predict` wrote the file."""
    if path.suffix.lower() == ".jsonl" and path.is_file():
        with path.open("rb") as file:
            return not file.peek(1) or bool(_PREDICTIONS.match(file.read(32)))
    return bool(TABLE.fullmatch(path.name)) and os.path.exists(lines_beside(path))


def find_splits(folder: Path, media: list[Path], tables: list[Path], split: str | None) -> Splits:
    """Subfolders are splits if all are named as splits, and so are tables. Otherwise all files are one split."""
    data, files = media or tables, sorted([*media, *tables], key=Path.as_posix)
    top = Path(os.path.commonpath([file.parent for file in data])) if data else folder
    if top != folder and _SPLIT_FOLDER.fullmatch(top.name):
        top = top.parent
    subfolders = sorted({file.relative_to(top).parts[0] for file in data if file.parent != top})
    named = list(filter(_SPLIT_FOLDER.fullmatch, subfolders))
    has_loose_files = any(file.parent == top for file in data)
    if named and named == subfolders and (len(named) > 1 or split or not has_loose_files):
        return {name: [file for file in files if file.is_relative_to(top / name)] for name in named}

    splits = _splits_of_tables(folder, media, tables, is_strict=bool(media) and not split)
    has_other_tables = bool(splits.pop("", None))
    if splits and (not has_other_tables or not media or split in {*splits, *filter(None, map(usual_split, splits))}):
        return splits
    if named and split:
        raise InputError(
            f"not all of {subfolders} in {top} are named as splits. Pass one itself, as in {top / named[0]}."
        )
    return {"train": files}


def _splits_of_tables(folder: Path, media: list[Path], tables: list[Path], is_strict: bool) -> Splits:
    """The tables by the split in their name or their folder's, or under "". If `is_strict`, that is the whole name."""
    media_folders, media_stems = {file.parent for file in media}, {file.with_suffix("") for file in media}
    splits: Splits = {}
    for table in tables:
        stem, split = table.name.partition(".")[0], None
        if shard := _SHARD.fullmatch(table.name):
            split = shard[1]
        elif table.with_suffix("") not in media_stems and (not is_strict or _SPLIT_FOLDER.fullmatch(stem)):
            split = stem if _SPLIT_FOLDER.fullmatch(stem) else usual_split(stem)
        if table.parent != folder and table.parent not in media_folders:
            split = split or usual_split(table.parent.name)
        splits.setdefault(split or "", []).append(table)
    return splits


def usual_split(name: str) -> str | None:
    """Which of train, validation and test `name` stands for."""
    found = _SPLIT_IN_NAME.search(name)
    return found.lastgroup if found else None


def read_card(folder: Path, subset: str | None) -> tuple[Splits, Features]:
    """The splits and the features that the folder's README.md declares, as on the hub."""
    try:
        card = metadata_load(folder / "README.md") if (folder / "README.md").is_file() else None
        if not subset and not (card and card.keys() & {"configs", "dataset_info"}):
            return {}, {}
        from datasets.data_files import sanitize_patterns
        from datasets.info import DatasetInfosDict

        configs = {config["config_name"]: config for config in (card or {}).get("configs", ())} or {"default": {}}
        defaults = (name for name, config in configs.items() if config.get("default") or len(configs) == 1)
        subset = subset or next(defaults, "default")
        if subset not in configs:
            raise InputError(f"name one of its subsets {list(configs)}, as in {folder}:SUBSET:SPLIT")
        info = DatasetInfosDict.from_dataset_card_data(card or {}).get(subset)
        root = folder / configs[subset].get("data_dir", "")
        declared = configs[subset].get("data_files", {} if root == folder else "**")
        splits = {
            split: [
                root / name for pattern in patterns for name in sorted(glob(pattern, root_dir=root, recursive=True))
            ]
            for split, patterns in sanitize_patterns(declared).items()
        }
    except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise InputError(f"{folder / 'README.md'} does not say which files to read: {error}.") from error
    return splits, getattr(info, "features", None) or {}


def _walk(folder: Path, parents: set[Path]) -> Iterator[Path]:
    """Each file, and each subfolder that one of our commands wrote. Links are followed, unless they lead back."""
    for path in folder.iterdir():
        if path.name.startswith((".", "~$")) or path.name in ("__MACOSX", "__pycache__"):
            continue
        if not path.is_dir() or _OUTPUT_FILES.intersection(os.listdir(path)):
            yield path
        elif path.resolve() not in parents:
            yield from _walk(path, parents | {path.resolve()})
