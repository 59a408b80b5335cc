"""Tune SmolVLM on a small table with several settings, as a user would, and score each run on a validation table.

python -m benchmarks.small_tables TASK OUT "" "--epochs 3" ...

TASK is colours, digits or molecules, or a folder of receipts with train.csv and validation.csv.
"""

import argparse
import csv
import random
import shlex
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

import polyvlm
from polyvlm.cli.main import main as command
from polyvlm.data.layouts import references_of
from polyvlm.inference.prediction_file import read_lines
from polyvlm.loading.run_record import RunRecord
from polyvlm.utils.defaults import DEFAULT_MODEL

from .digits import Question
from .tasks import TASKS

_COLOURS = {"blick": (200, 40, 40), "dax": (40, 160, 60), "wug": (50, 70, 200), "fep": (230, 210, 50)}
_FIELDS = ["company", "date", "address", "total"]


def colours(count: int, seed: int) -> list[Question]:
    """Noisy squares of four plainly different colours, whose names are made up."""
    noise, names = np.random.default_rng(seed), random.Random(seed).choices(list(_COLOURS), k=count)
    pixels = (np.clip(noise.normal(_COLOURS[name], 20, (64, 64, 3)), 0, 255).astype(np.uint8) for name in names)
    return [
        Question(Image.fromarray(array), "Which kind is this?", name) for array, name in zip(pixels, names, strict=True)
    ]


def write_table(path: Path, rows: Iterable[dict[str, str]]) -> Path:
    first, *others = rows
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(first))
        writer.writeheader()
        writer.writerows([first, *others])
    return path


def rows_of(task: str, split: str, count: int, out: Path) -> list[dict[str, str]]:
    if Path(task).is_dir():
        with Path(task, f"{split}.csv").open(encoding="utf-8") as file:
            return [row | {"file": str(Path(task, row["file"]).resolve())} for row in csv.DictReader(file)][:count]
    questions = colours(count, len(split)) if task == "colours" else getattr(TASKS[task](), split)[:count]
    rows = []
    for index, question in enumerate(questions):
        question.image.save(out / (name := f"{split}-{index}.png"))
        rows.append({"image": name, "question": question.text, "answer": question.answer})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("out", type=Path, help="where to keep the tables and the runs")
    parser.add_argument("settings", nargs="+", help="each is the flags of one `polyvlm train`")
    parser.add_argument("--examples", type=int, default=96, help="how many rows `train` gets")
    parser.add_argument("--validation", type=int, default=60, help="how many to score")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    train, validation = (
        write_table(options.out / f"{split}.csv", rows_of(options.task, split, count, options.out))
        for split, count in (("train", options.examples), ("validation", options.validation))
    )
    fields = _FIELDS if Path(options.task).is_dir() else None
    references = [references_of(example) for example in polyvlm.read_dataset(validation, fields=fields)]
    metric = "json_fields" if fields else "exact"

    for flags in options.settings:
        run, start = options.out / "".join(filter(str.isalnum, f"run{flags}")), time.process_time()
        arguments = [*shlex.split(flags), *(["--fields", ",".join(fields)] if fields else [])]
        predictions = run.with_suffix(".jsonl")
        if command(["train", DEFAULT_MODEL, str(train), "--out", str(run), *arguments]) or command(
            ["predict", str(run), str(validation), "--out", str(predictions), "--max-new-tokens", "200"]
        ):
            raise SystemExit(f"the run with {flags!r} failed")
        score = polyvlm.evaluate([line["prediction"] for line in read_lines(predictions)], references, metric)[metric]
        steps, seconds = RunRecord.read(run).results["steps"], time.process_time() - start
        print(f"| {Path(options.task).name} | {flags} | {steps} steps | {score:.1%} | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
