"""Writing rows, calling `polyvlm train` on them, and comparing what it leaves."""

import json
from pathlib import Path

import torch

from polyvlm.cli.main import main

from ..helpers import tensors_in


def chat(question, answer="Yes.", **columns):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **columns}


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def command(model, out, options="", data="rows.jsonl"):
    """One step unless `options` say otherwise, since the last of two equal options counts."""
    return ["train", str(model), data, "--out", str(out), *f"--max-steps 1 --lr 0.01 {options}".split()]


def train(model, out, options="", data="rows.jsonl"):
    return main(command(model, out, options, data))


def assert_same_weights(actual, expected, tolerance=0):
    weights = tensors_in(Path(expected))
    assert weights
    torch.testing.assert_close(tensors_in(Path(actual)), weights, rtol=0, atol=tolerance)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
