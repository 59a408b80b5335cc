"""Train SmolVLM with several settings, and score each on a validation split.

python -m benchmarks.training_defaults TASK "--lr 2e-4" "--lr 1e-3 --rank 4" ...
"""

import argparse
import contextlib
import io
import json
import shlex
import tempfile
import time
from pathlib import Path

import torch

import polyvlm
from polyvlm.cli.main import main as command
from polyvlm.utils.defaults import DEFAULT_MODEL

from .digits import Question, ask, write_dataset
from .tasks import TASKS


@torch.no_grad()
def score(run: Path, questions: list[Question], examples: list[dict], dtype: str) -> tuple[float, float]:
    """The share of right replies, and the loss per token."""
    model, processor = polyvlm.load(run, dtype=dtype)
    right = sum(map(Question.is_answered_by, questions, ask(model, processor, questions)))
    batch = polyvlm.ChatCollator(processor)(examples).to(model.device)
    return right / len(questions), float(model(**batch, skip_logits=True).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("settings", nargs="+", help="each is the flags of one `polyvlm train`")
    parser.add_argument("--examples", type=int, default=128, help="how many to train on")
    parser.add_argument("--validation", type=int, default=120, help="how many to score")
    parser.add_argument("--tile-size", type=int, help="in pixels; default: the task's")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--out", type=Path, help="where to keep the runs, which are numbered from 0")
    options = parser.parse_args()
    task = TASKS[options.task]()
    task = task._replace(tile_size=options.tile_size or task.tile_size)
    questions = task.validation[: options.validation]

    with tempfile.TemporaryDirectory() as folder:
        data = write_dataset(task.train[: options.examples], Path(folder, "train"))
        examples = list(polyvlm.read_dataset(write_dataset(questions, Path(folder, "validation"))))
        common = ["train", DEFAULT_MODEL, str(data), "--overwrite", "--dtype", options.dtype]
        common += ["--processor-kwargs", json.dumps(task.processor_kwargs), "--batch-size", "8", "--accumulate", "1"]
        common += ["--epochs", "3", "--eval-split", "0"]
        for number, flags in enumerate(options.settings):
            start, run = time.monotonic(), Path(options.out or folder, str(number))
            with contextlib.redirect_stdout(io.StringIO()):
                if command([*common, "--out", str(run), "--save-steps", "100000", *shlex.split(flags)]):
                    raise SystemExit(f"training with {flags} failed")
            accuracy, loss = score(run, questions, examples, options.dtype)
            seconds = time.monotonic() - start
            print(f"| {options.task} | {flags} | {accuracy:.1%} | {loss:.3f} | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
