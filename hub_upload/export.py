"""`polyvlm.export`: a folder that is ready for the hub, from a checkpoint, an adapter or a training run."""

import errno
import os
import shutil
import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Literal

import torch

from ..loading.load import parse_dtype
from ..utils.errors import InputError, writing
from .bundle import missing_code, write_bundle
from .card import write_card
from .check import plan_check, run_check
from .push import require_repo_id, upload
from .side_files import load_processor, write_side_files
from .source import find_source
from .staging import REPEAT, require_free, staged
from .tensors import total_size, write_tensors
from .weights import WeightPlan


def export(
    source: str | PathLike[str],
    out: str | PathLike[str],
    code: Literal["bundled", "base"] = "bundled",
    *,
    base_model: str | PathLike[str] | None = None,
    dtype: str | torch.dtype = "auto",
    check: bool = True,
    overwrite: bool = False,
    push: str | None = None,
    private: bool = True,
    progress: Callable[[str], object] = lambda step: None,
) -> Path:
    """Write a model with its card to a folder that is ready for the hub. It appears whole or not at all.

    Args:
        source: A checkpoint, a hub id, a LoRA adapter (which is merged) or a training folder.
        out: The folder to make.
        code: With "bundled" the folder loads without polyvlm, and with "base" it has the base model's layout.
        base_model: What `source` was trained from, where it names nothing or the wrong model.
        dtype: The type to cast the weights to. "auto" keeps each tensor's.
        check: Reload the result in a new process and compare its logits with the source's.
        overwrite: Replace `out` if it exists.
        push: A repository on the hub to upload to.
        private: Keep that repository private.
        progress: A function that gets a line for each step.

    Returns:
        The folder.

    Example:
        >>> polyvlm.export("tuned", "my-model", push="me/my-model")
    """
    if code not in ("bundled", "base"):
        raise InputError(f"`code` is {code!r}. Choose 'bundled' or 'base'.")
    precision = parse_dtype(dtype)
    if not all(isinstance(place, str | PathLike) for place in (source, out)):
        raise InputError("`source` and `out` must be paths or names. Save a loaded model with `save_pretrained` first.")
    if push is not None:
        require_repo_id(push)
    bundled, target = code == "bundled", Path(out).expanduser().resolve()
    require_free(target, overwrite)
    found = find_source(os.fspath(source), None if base_model is None else os.fspath(base_model), not bundled)
    require_free(target, overwrite, found.folders)
    weights = WeightPlan(found, precision, complete=not bundled)
    job = plan_check(found, weights, bundled) if check else None

    with staged(target, overwrite) as draft:
        _require_room(draft, total_size(weights.tensors))
        with writing(target, REPEAT):
            write_side_files(found, weights.changed_config(), draft, with_code=not bundled)
        processor = load_processor(draft, source)
        if bundled:
            write_bundle(weights.model, processor, draft)
        elif missing := missing_code(draft):
            warnings.warn(
                f"The config names {missing[0]}, which the source lacks. Programs that run the authors' code need it: "
                "name a complete base model with `--base-model`.",
                stacklevel=2,
            )
        write_card(found, weights, push or target.name, bundled, draft)
        with writing(target, REPEAT):
            write_tensors(weights.tensors, draft, progress)
        if job:
            progress("Checking it in a new process")
            progress(f"Its logits match the source's (relative difference {run_check(job, draft):.1e})")
    if push is not None:
        progress(f"Uploading to {push}")
        progress(f"Uploaded to {upload(target, push, private)}")
    return target


def _require_room(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"the export needs {size / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free")
