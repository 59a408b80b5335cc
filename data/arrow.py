"""What the `datasets` library reads for us: Parquet, its own folders, streams, class labels and the hub's splits.

It is imported where it is needed, since that takes a second.
"""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import HfFileSystem, snapshot_download

from ..processors.media.download import hide_credentials
from ..utils.errors import InputError
from .values import BadCell, is_filled, parse_list

if TYPE_CHECKING:
    from datasets import Dataset

Features = Mapping[str, Any]


def stop_decoding(feature: object, kinds: tuple[str, ...] = ("Image", "Video", "Audio", "Pdf", "Nifti")) -> None:
    """Make `datasets` give the media in `feature` as paths and bytes."""
    if isinstance(feature, Mapping):
        for member in feature.values():
            stop_decoding(member, kinds)
    elif hasattr(feature, "feature"):
        stop_decoding(feature.feature, kinds)
    elif hasattr(feature, "decode") and type(feature).__name__ in kinds:
        feature.decode = False


def has_class_labels(feature: object) -> bool:
    if isinstance(feature, Mapping):
        return any(map(has_class_labels, feature.values()))
    return has_class_labels(feature.feature) if hasattr(feature, "feature") else hasattr(feature, "int2str")


def with_class_names(value: Any, feature: Any) -> Any:
    """`value` with each class label's name in the place of its number. A withheld label, -1, becomes None."""
    if not has_class_labels(feature) or not is_filled(value):
        return value
    if isinstance(feature, Mapping):
        return (
            {key: with_class_names(value[key], feature.get(key)) for key in value} if isinstance(value, dict) else value
        )
    if hasattr(feature, "feature"):
        listed = parse_list(value)
        return [with_class_names(member, feature.feature) for member in listed] if isinstance(listed, list) else value
    number = str(value).removesuffix(".0")
    if number.isdecimal() and int(number) < len(feature.names):
        return feature.names[int(number)]
    if number == "-1":
        return None
    return value if value in feature.names else BadCell(f"{value}, which is not a class", value)


def open_parquet(path: Path) -> "Dataset | list[object]":
    from datasets import Dataset
    from pyarrow import ArrowException, parquet

    try:
        has_rows = parquet.read_metadata(path).num_rows
    except (ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). The file may be cut off.") from error
    return Dataset.from_parquet(glob.escape(str(path))) if has_rows else []


def saved_splits(folder: Path) -> "dict[str, Dataset]":
    """The splits that `save_to_disk` wrote to `folder`, if it did."""
    if not (folder / "dataset_dict.json").is_file() and not (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    ):
        return {}
    from datasets import load_from_disk

    saved = load_from_disk(str(folder))
    return saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}


def hub_splits(name: str, subset: str | None) -> tuple[dict[str, list[str]], Features]:
    """The addresses of each split's files, and the features that the dataset's card declares."""
    from datasets import load_dataset_builder

    try:
        builder = load_dataset_builder(name, subset)
        return {str(split): files for split, files in builder.config.data_files.items()}, builder.info.features or {}
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(
            f"{name} is neither a file nor a folder, and could not be read from the hub: {hide_credentials(str(error))}"
        ) from error


def download(name: str, addresses: list[str]) -> tuple[Path, list[Path]]:
    """The folder that a dataset is downloaded to, and the files with those `addresses` in it."""
    remote: list[Any] = [HfFileSystem().resolve_path(address) for address in addresses]
    paths = [file.path_in_repo for file in remote]
    # Parquet holds its media. Any other table may name files anywhere in the repository.
    wanted = list(map(glob.escape, paths)) if all(path.endswith(".parquet") for path in paths) else None
    folder = Path(snapshot_download(name, repo_type="dataset", revision=remote[0].revision, allow_patterns=wanted))
    return folder, [folder / path for path in paths]
