"""The files of a local folder, and how they divide into splits."""

import glob
import os
import re
from collections.abc import Iterator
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
    files, outputs = [], []
    for path in _walk(folder, {folder.resolve()}):
        is_output = path.is_dir() or (path.name == "loss.png" and path.with_name("training.yaml").exists())
        if path.suffix == ".jsonl" and not is_output:
            with path.open("rb") as file:
                is_output = bool(_PREDICTIONS.match(file.read(32)))
        (outputs if is_output or path.name in _NOT_DATA else files).append(path)
    return sorted(files, key=Path.as_posix), outputs


def find_splits(folder: Path, media: list[Path], tables: list[Path], split: str | None) -> Splits:
    """Subfolders are splits if all are named as splits, and so are tables. Otherwise all files are one split."""
    data = media or tables
    top = Path(os.path.commonpath([file.parent for file in data])) if data else folder
    top = top.parent if top != folder and _SPLIT_FOLDER.fullmatch(top.name) else top
    names = sorted({file.relative_to(top).parts[0] for file in data if file.parent != top})
    has_loose_files = any(file.parent == top for file in data)
    if names and all(map(_SPLIT_FOLDER.fullmatch, names)) and (len(names) > 1 or split or not has_loose_files):
        files = sorted([*media, *tables], key=Path.as_posix)
        return {name: [file for file in files if file.is_relative_to(top / name)] for name in names}
    splits: Splits = {}
    beside_media = {file.parent for file in media} | {file.with_suffix("") for file in media}
    for table in (table for table in tables if table.with_suffix("") not in beside_media):
        # Among media, a split's word somewhere in a table's name is too little, as in "blood-test.csv".
        stem = table.name.partition(".")[0]
        words = [stem] * bool(split or not media or _SPLIT_FOLDER.fullmatch(stem))
        words += [table.parent.name] * (table.parent != folder and table.parent not in beside_media)
        shard = _SHARD.fullmatch(table.name)
        splits.setdefault(shard[1] if shard else next(filter(None, map(usual_split, words)), ""), []).append(table)
    has_others = bool(splits.pop("", None))
    if splits and (not has_others or not media or (split and {split, usual_split(split)} & splits.keys())):
        return splits
    return {"train": sorted([*media, *tables], key=Path.as_posix)}


def usual_split(name: str) -> str | None:
    """Which of train, validation and test `name` stands for."""
    found = _SPLIT_IN_NAME.search(name)
    return found.lastgroup if found else None


def read_card(folder: Path, subset: str | None) -> tuple[Splits, Features]:
    """The splits and the features that the folder's README.md declares, as on the hub."""
    try:
        card = (metadata_load(folder / "README.md") if (folder / "README.md").is_file() else None) or {}
        subsets = {config["config_name"]: config for config in card.get("configs", ())}
        defaults = [name for name, config in subsets.items() if config.get("default") or name == "default"]
        subset = subset or next(iter(defaults or subsets if defaults or len(subsets) == 1 else ()), "default")
        if subset not in (subsets or ["default"]):
            raise InputError(f"name one of the subsets {list(subsets)}, as in {folder}:SUBSET:SPLIT")
        if not subsets and "dataset_info" not in card:
            return {}, {}
        from datasets.data_files import sanitize_patterns
        from datasets.info import DatasetInfosDict

        config, infos = subsets.get(subset, {}), DatasetInfosDict.from_dataset_card_data(card)
        root, declared = (
            folder / config.get("data_dir", ""),
            config.get("data_files", "**" if "data_dir" in config else None),
        )
        splits = {
            split: [
                root / name
                for pattern in patterns
                for name in sorted(glob.glob(pattern, root_dir=root, recursive=True))
            ]
            for split, patterns in (sanitize_patterns(declared) if declared else {}).items()
        }
    except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise InputError(f"{folder / 'README.md'} cannot be used as the dataset's card: {error}.") from error
    return splits, getattr(infos.get(subset), "features", None) or {}


def _walk(folder: Path, parents: set[Path]) -> Iterator[Path]:
    """Each file, and each subfolder that one of our commands wrote. Links are followed, unless they lead back."""
    for path in folder.iterdir():
        if path.name.startswith((".", "~$")) or path.name in ("__MACOSX", "__pycache__"):
            continue
        if not path.is_dir() or _OUTPUT_FILES.intersection(os.listdir(path)):
            yield path
        elif path.resolve() not in parents:
            yield from _walk(path, parents | {path.resolve()})
