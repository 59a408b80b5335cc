"""Running the self-check in a new process."""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch

from ..utils.errors import InputError
from . import reload
from .side_files import trained_with
from .source import SourceModel
from .tensors import total_size
from .weights import WeightPlan

# The largest difference that passes, as a share of the logits' size. A few merged weights may round the other way,
# and in bfloat16 every later step then rounds differently too.
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}
_HEADROOM = 1.2
_SKIP = "To export without the check, pass `--no-check`."


def plan_check(source: SourceModel, weights: WeightPlan, bundled: bool) -> dict[str, Any]:
    """The job for `reload`, without the export's folder. It runs in float32 if the model fits in memory so."""
    values = sum(weight.numel() for weight in weights.model.parameters())
    needs = {name: _HEADROOM * values * getattr(torch, name).itemsize for name in TOLERANCES}
    if weights.quantization == "bitsandbytes":  # Those weights stay packed.
        needs = {"float32": 2 * _HEADROOM * total_size(weights.tensors)}
    free = psutil.virtual_memory().available
    dtype = next((name for name, size in needs.items() if size <= free), None)
    if dtype is None:
        raise InputError(
            f"checking the export needs {math.ceil(min(needs.values()) / 1e9)} GB of memory, and {free / 1e9:.0f} GB "
            f"are free. {_SKIP}"
        )
    stored: dict[str, Any] = {slot.name: weights.tensors[name].dtype for name, slot in weights.slots.items()}
    stored = {head: stored.get(table) for head, table in weights.model.all_tied_weights_keys.items()} | stored
    processor, tokenizer = trained_with(source)
    return {
        "bundled": bundled,
        "dtype": dtype,
        "weights": str(source.weights),
        "adapter": str(source.files.folder) if source.is_adapter else None,
        "processor": str(processor),
        "tokenizer": tokenizer and str(tokenizer),
        "dequantized": weights.dequantized,
        "vocab_size": weights.config.get_text_config().vocab_size,
        "modalities": weights.model.config.loaded_modalities,
        "rounded": {
            name: str(stored_dtype).removeprefix("torch.")
            for name, stored_dtype in stored.items()
            if stored_dtype in (torch.bfloat16, torch.float16) and not weights.quantization
        },
    }


def run_check(job: dict[str, Any], export: Path) -> float:
    """The difference between the logits of `export` and of its source. Too large a one is an error."""
    result = _reload(job | {"export": str(export)})
    if "error" in result:
        raise RuntimeError(f"the export failed its check, and nothing was written: {result['error']}. {_SKIP}")
    if not result["difference"] <= TOLERANCES[job["dtype"]]:
        raise RuntimeError(
            f"the export's logits differ from the source's by {result['difference']:.2%}, so nothing was written."
        )
    return result["difference"]


def _reload(job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as modules:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path for path in sys.path if path),
            "HF_MODULES_CACHE": modules,
            "CUDA_VISIBLE_DEVICES": "",  # Or FP8 would stay as it is, for kernels that the CPU lacks.
        }
        command = [sys.executable, "-P", reload.__file__]
        process = subprocess.run(
            command, input=json.dumps(job), env=environment, capture_output=True, text=True, errors="replace"
        )
    if process.returncode < 0:
        return {"error": f"its process was ended by signal {-process.returncode}, probably for lack of memory"}
    if process.returncode:
        return {"error": process.stderr.strip().rpartition("\n")[2]}
    return json.loads(process.stdout.splitlines()[-1])
