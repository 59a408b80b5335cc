"""What the `datasets` library reads for us: Parquet, its own folders, and which files make up a split.

It is imported where it is needed, since that takes a second.
"""

import glob
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfFileSystem, snapshot_download

from ..utils.errors import InputError


class ArrowRecords(Sequence[Any]):
    """The rows of a `datasets.Dataset`, with its media as paths and bytes, and its class labels as their names."""

    def __init__(self, dataset: Any) -> None:
        self._view, self.fingerprint = dataset.with_format(None), dataset._fingerprint  # A view has its own features.
        self._classes = {key: one.names for key, one in dataset.features.items() if hasattr(one, "int2str")}
        features = [self._view.info.features]
        while features:
            feature = features.pop()
            if isinstance(feature, dict | list):
                features += feature.values() if isinstance(feature, dict) else feature
            elif hasattr(feature, "feature"):
                features.append(feature.feature)
            elif type(feature).__name__ in ("Image", "Video", "Audio"):
                feature.decode = False

    def __len__(self) -> int:
        return len(self._view)

    def __getitem__(self, index: Any) -> Any:
        row = self._view[index]
        # A split whose labels are withheld has -1.
        return row | {key: None if row[key] in (None, -1) else names[row[key]] for key, names in self._classes.items()}


def open_parquet(path: Path, features: Any = None) -> Sequence[Any]:
    from datasets import Dataset
    from pyarrow import ArrowException, parquet

    try:
        if not parquet.read_metadata(path).num_rows:
            return []
    except (ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). The file may be cut off.") from error
    return ArrowRecords(Dataset.from_parquet(glob.escape(str(path)), features=features))


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote `folder`."""
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def open_saved(folder: str, split: str | None) -> ArrowRecords:
    from datasets import load_from_disk

    saved = load_from_disk(folder)
    splits = saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
    return ArrowRecords(splits[_choose(folder, splits, split)])


def find_split(name: str, subset: str | None, split: str | None) -> tuple[Path, list[Path], Any]:
    """The folder that `name` is or is downloaded to, the files of the split, and the features that its card states."""
    from datasets import load_dataset_builder

    is_local = Path(name).is_dir()
    try:
        builder = load_dataset_builder(str(Path(name).resolve()) if is_local else name, subset)
        splits = {str(key): files for key, files in builder.config.data_files.items()}
    except (OSError, ValueError, AttributeError) as error:
        what = "a folder" if is_local else "no file or folder, and was tried as a dataset on the hub"
        raise InputError(f"{name} is {what}, but no data could be read from it: {error}") from error
    files = splits[_choose(name, splits, split)]
    if is_local:
        return Path(name).resolve(), list(map(Path, files)), builder.info.features
    remote: list[Any] = [HfFileSystem().resolve_path(file) for file in files]
    paths = [file.path_in_repo for file in remote]
    # Parquet holds its media. Any other table may name files anywhere in the repository.
    wanted = list(map(glob.escape, paths)) if all(path.endswith(".parquet") for path in paths) else None
    folder = Path(snapshot_download(name, repo_type="dataset", revision=remote[0].revision, allow_patterns=wanted))
    return folder, [folder / path for path in paths], builder.info.features


def _choose(name: str, splits: Collection[str], split: str | None) -> str:
    if split in splits or (split is None and len(splits) == 1):
        return split or next(iter(splits))
    problem = "has several splits" if split is None else f"has no split {split!r}"
    raise InputError(f"{name} {problem}. Name one of {', '.join(splits)}, as in {name}:{next(iter(splits))}.")
