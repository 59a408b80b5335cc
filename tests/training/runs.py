"""Writing examples, calling `polyvlm train` on them, and comparing what it leaves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from polyvlm.cli.main import main
from polyvlm.training import callbacks

from ..helpers import ROOT, tensors_in


def chat(question, answer="Yes.", **columns):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **columns}


def write_examples(path, examples):
    Path(path).write_text("".join(json.dumps(example) + "\n" for example in examples))


def command(model, out, options="", data="examples.jsonl"):
    """One step unless `options` say otherwise, since the last of two equal options counts."""
    return ["train", str(model), data, "--out", str(out), *f"--max-steps 1 --lr 0.01 {options}".split()]


def train(model, out, options="", data="examples.jsonl"):
    return main(command(model, out, options, data))


def launch_two(function, model):
    """Call `function(model)` in each of two processes on the CPU."""
    script = f"from {function.__module__} import {function.__name__}; {function.__name__}({str(model)!r})"
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    paths = filter(None, (str(ROOT), os.environ.get("PYTHONPATH")))
    return subprocess.run(
        [*launch, "--nproc-per-node=2", "--no-python", sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=900,
    )


def assert_same_weights(actual, expected, tolerance=0):
    weights = tensors_in(Path(expected))
    assert weights
    torch.testing.assert_close(tensors_in(Path(actual)), weights, rtol=0, atol=tolerance)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def interrupt(model, out, options, step):
    """Train until the checkpoint of `step` is written but not marked as complete."""
    mark_complete = callbacks.mark_complete

    def mark_or_stop(checkpoint):
        if checkpoint.name == f"checkpoint-{step}":
            raise OSError("stopped")
        mark_complete(checkpoint)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(callbacks, "mark_complete", mark_or_stop)
        assert train(model, out, options) == 1


def assert_same_run(actual, expected):
    assert_same_weights(actual, expected)
    for name in ("training.json", "loss.png"):
        assert Path(actual, name).read_bytes() == Path(expected, name).read_bytes()
