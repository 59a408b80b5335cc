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

from ..configs.errors import InputError
from .bundle import missing_code, write_bundle
from .card import write_card
from .check import plan_check, run_check
from .push import require_repo_id, upload
from .side_files import load_processor, write_side_files
from .source import find_source
from .staging import require_free, staged
from .tensors import total_size, write_tensors
from .weights import Weights

_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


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
    """Write `source` to the folder `out` with a model card, and return that folder. It appears whole or not at all.

    `source` is a checkpoint, a hub id, a LoRA adapter (which is merged) or a training folder. With `code="bundled"`
    the folder carries the family's code and loads without polyvlm; with `"base"` it has the base model's layout.

    `base_model` names what the source was trained from, where it names none or the wrong one. `dtype` casts the
    weights. `check` reloads the result in a new process and compares its logits with the source's, which needs memory
    for the model. `overwrite` replaces an existing `out`. `push` is a repository to upload to. `progress` gets a line
    for each step.
    """
    if code not in ("bundled", "base"):
        raise InputError(f"`code` is {code!r}. Choose 'bundled' or 'base'.")
    if (precision := str(dtype).removeprefix("torch.")) not in _DTYPES:
        raise InputError(f"`dtype` is {dtype!r}. Choose one of {', '.join(_DTYPES)}.")
    if not all(isinstance(place, str | PathLike) for place in (source, out)):
        raise InputError(
            "`source` and `out` must be paths or names. Write a loaded model with `save_pretrained` first."
        )
    if push is not None:
        require_repo_id(push)
    bundled, target = code == "bundled", Path(out).expanduser().resolve()
    require_free(target, overwrite)
    found = find_source(os.fspath(source), None if base_model is None else os.fspath(base_model), not bundled)
    require_free(target, overwrite, found.folders)
    weights = Weights(found, _DTYPES[precision], complete=not bundled)
    job = plan_check(found, weights, bundled) if check else None

    with staged(target, overwrite) as draft:
        _require_room(draft, total_size(weights.tensors))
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
