"""Telling a complete checkpoint from one that was interrupted, and copying the model out of it."""

import json
import re
import shutil
from pathlib import Path

from ..loading.run_record import CHECKPOINT_NAME
from ..utils.atomic_files import RESUMES, replacing, write_json
from ..utils.checkpoint_files import flush
from ..utils.errors import writing

CONFIGS = ("config.json", "adapter_config.json")  # A folder loads as a model once it has one of these.
# Written last, with the size of every other file.
_MARKER = "complete.json"
# What only `Trainer` needs, and PEFT's blank model card.
_NOT_THE_MODEL = re.compile(
    rf"(optimizer|scheduler|scaler|rng_state|trainer_state|training_args|pytorch_model_fsdp).*|README.md|{_MARKER}"
)


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """The checkpoints in `folder` by step, oldest first, complete or not."""
    found = (CHECKPOINT_NAME.fullmatch(path.name) for path in folder.iterdir() if path.is_dir())
    return dict(sorted((int(name[1]), folder / name[0]) for name in found if name))


def mark_complete(checkpoint: Path) -> None:
    """Wait until the files of `checkpoint` are on the disk, and then list them in its marker."""
    files = [path for path in checkpoint.rglob("*") if path.is_file() and path.name != _MARKER]
    with writing(checkpoint, RESUMES):
        flush(*files)
    sizes = {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}
    write_json(checkpoint / _MARKER, {"checkpoint": checkpoint.name, "sizes": sizes})


def is_complete(checkpoint: Path) -> bool:
    try:
        marker = json.loads((checkpoint / _MARKER).read_bytes())
        intact = all((checkpoint / name).stat().st_size == size for name, size in marker["sizes"].items())
        return intact and marker["checkpoint"] == checkpoint.name
    except (OSError, ValueError, KeyError):
        return False


def foreign_paths(checkpoint: Path) -> list[Path]:
    """What no run wrote: `checkpoint` if it is a link or a renamed copy, or else the files that were added to it."""
    if checkpoint.is_symlink():
        return [checkpoint]
    try:
        marker = json.loads((checkpoint / _MARKER).read_bytes())
    except (OSError, ValueError):
        return []  # It was interrupted.
    if marker["checkpoint"] != checkpoint.name:
        return [checkpoint]
    written = {checkpoint / name for name in (*marker["sizes"], _MARKER)}
    return [path for path in checkpoint.rglob("[!.]*") if path.is_file() and path not in written]


def copy_model(checkpoint: Path, folder: Path) -> None:
    """Copy the weights and the processor. The config goes last, since nothing loads without it."""
    files = [path.relative_to(checkpoint) for path in checkpoint.rglob("*") if path.is_file()]
    for file in sorted(files, key=lambda file: file.name in CONFIGS):
        if not _NOT_THE_MODEL.fullmatch(file.as_posix()):
            (folder / file).parent.mkdir(exist_ok=True)
            with replacing(folder / file) as draft:
                shutil.copyfile(checkpoint / file, draft)
