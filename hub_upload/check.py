"""Checking an export in a new process, and judging its error against what training changed."""

import json
import math
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import psutil
import torch

from ..modeling.backends.choice import backend_of
from ..processors.core.task import Task
from ..utils.errors import InputError
from . import reload
from .engines import text_options
from .reload import Distances, Job
from .side_files import processor_folders
from .snippet import Layout
from .source import SourceModel
from .tensors import has_weights, total_size
from .weights import SIXTEEN_BITS, WeightPlan

# The largest error that passes, as a share of the logits' norm, by the type in which the check runs. A few merged
# weights may round the other way than PEFT's, and in bfloat16 every later step then rounds differently too.
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}
# The largest error that passes as a share of the update, unless it is no more than float32's own rounding error.
UPDATE_TOLERANCE, FLOAT32_NOISE = 0.02, 2e-5
_HEADROOM = 1.2
SKIP = "To export without the check, pass `--no-check`."


def dtype_that_fits(weights: WeightPlan) -> str:
    """The type in which a check runs, which is float32 if the model fits in memory that way."""
    parameters = sum(weight.numel() for weight in weights.model.parameters())
    needs = {name: _HEADROOM * parameters * getattr(torch, name).itemsize for name in TOLERANCES}
    if weights.quantization == "bitsandbytes":  # Those weights stay packed.
        needs = {"float32": 2 * _HEADROOM * total_size(weights.tensors)}
    free = psutil.virtual_memory().available
    dtype = next((name for name, size in needs.items() if size <= free), None)
    if dtype is None:
        raise InputError(
            f"checking the export needs {math.ceil(min(needs.values()) / 1e9)} GB of memory, and {free / 1e9:.0f} GB "
            f"are free. {SKIP}"
        )
    return dtype


def plan_check(source: SourceModel, weights: WeightPlan, layout: Layout, task: Task, modalities: list[str]) -> Job:
    """The job for `reload`, without the export's folder."""
    dtype, dtypes = dtype_that_fits(weights), weights.stored_dtypes()
    rounded = {name: str(stored).removeprefix("torch.") for name, stored in dtypes.items() if stored in SIXTEEN_BITS}
    processor, tokenizer = processor_folders(source)
    # Unless it is rounded, a full model is copied bit for bit, and its update need not be measured.
    base = source.base if weights.rounded_to and not source.is_adapter else None
    return {
        "bundled": layout == "bundled",
        "stock": layout == "stock",
        "dtype": dtype,
        "weights": str(source.weights),
        "adapter": str(source.files.folder) if source.is_adapter else None,
        "base": str(base.folder) if base and has_weights(base.folder) else None,
        "processor": str(processor),
        "tokenizer": str(tokenizer) if tokenizer else None,
        "task": asdict(task),
        "text_options": text_options(task),
        "dequantized": weights.dequantized,
        "vocab_size": weights.config.get_text_config().vocab_size,
        "modalities": [modality for modality in backend_of(weights.model).modalities if modality in modalities],
        "rounded": rounded if weights.rounded_to else {},
    }


def run_check(job: Job, export: Path) -> tuple[str, float | None]:
    """Raise unless `export` computes what its source does, apart from the rounding that `--dtype` asked for.

    Returns:
        A line with the result, and the export's error as a share of the update, if that could be measured.
    """
    distances = _reload({**job, "export": str(export)})
    error, update = distances["error"], distances["update"] if job["dtype"] == "float32" else None
    limit = TOLERANCES[job["dtype"]]
    if update is not None and not job["rounded"]:
        limit = min(limit, max(UPDATE_TOLERANCE * update, FLOAT32_NOISE))
    share = error / update if update else None
    figures = f"relative difference {error:.1e}" + ("" if share is None else f", {share:.2%} of what training changed")
    if not distances["error_after_rounding"] <= limit:
        raise RuntimeError(f"the export's logits differ from the source's ({figures}), so nothing was written.")
    line = f"Its logits match the source's{' apart from rounding' if job['rounded'] else ''} ({figures})"
    if job["dtype"] != "float32":
        line += ". The free memory allowed only a check in bfloat16, which cannot show that a small update is kept"
    return line, share


def _reload(job: Job) -> Distances:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as modules:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path for path in sys.path if path),
            "PYTHONIOENCODING": "utf-8",
            "HF_MODULES_CACHE": modules,
            # With a GPU, FP8 weights would not be dequantized for the CPU. Windows treats an empty value as unset.
            "CUDA_VISIBLE_DEVICES": "-1",
        }
        command = [sys.executable, "-P", reload.__file__]
        process = subprocess.run(
            command, input=json.dumps(job), env=environment, capture_output=True, encoding="utf-8", errors="replace"
        )
    if process.returncode == 0:
        result = json.loads(process.stdout.splitlines()[-1])
    elif process.returncode == 1:  # A traceback.
        result = {"failure": process.stderr.strip().rpartition("\n")[2]}
    else:
        result = {"failure": f"its process was ended with status {process.returncode}, probably for lack of memory"}
    if "failure" in result:
        raise RuntimeError(f"the export failed its check, and nothing was written: {result['failure']}. {SKIP}")
    return result
