"""The work of `polyvlm demo`: scoring, training and exporting in turn."""

import shlex
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from ..hub_upload.export import export
from ..loading.load import load
from ..processors.core.task import Task
from ..training import demo as digits
from ..training.run_folder import RunFolder
from ..utils.defaults import DEFAULT_MODEL
from ..utils.distributed import with_bar
from ..utils.errors import InputError


def run_demo(out: Path, steps: int, test_digits: int, overwrite: bool) -> None:
    test, work = digits.load_digits("test")[:test_digits], out / ".unfinished"
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not overwrite and not work.is_dir())):
        raise InputError(f"{out} exists and is not an empty folder. Choose another `--out`, or pass `--overwrite`.")
    started, name = time.monotonic(), out.resolve().name
    with RunFolder(work).claim():
        print(f"Fine-tuning {DEFAULT_MODEL} on scikit-learn's handwritten digits.")
        print("For speed it gets them in far smaller tiles than it was trained on, so it starts low.", flush=True)
        _score(DEFAULT_MODEL, test, "before")
        run = digits.train(work, steps)
        replies, accuracy = _score(run.path, test, "after")
        run.add_results({"eval_accuracy": accuracy})

        print("Exporting the model with its code and its card", flush=True)
        exported = export(run.path, work / "export" / name, dtype="float32", overwrite=True, progress=print)
        digits.save_sheet(test, replies, exported / "samples.png")
        test[0].image.save(exported / "digit.png")
        RunFolder(out).replace_model(exported)
    shutil.rmtree(work)
    seconds = time.monotonic() - started
    print(f"Done in {seconds:.0f} s. The model is in {out}, and {out / 'samples.png'} shows its answers.")
    print("Ask it:", shlex.join(["polyvlm", "chat", str(out), str(out / "digit.png"), "--prompt", digits.QUESTION]))


def _score(source: str | Path, questions: Sequence[digits.Question], moment: str) -> tuple[list[str], float]:
    """The replies of the model `source` and the share of right ones, which is also printed."""
    model, processor = load(source, dtype="float32")
    replies = digits.ask(model, processor.with_task(Task(processor_kwargs=digits.PROCESSOR_KWARGS)), questions)
    shown = list(with_bar(replies, "Asking", len(questions)))
    right, count = sum(map(digits.Question.is_answered_by, questions, shown)), len(questions)
    print(f"Accuracy {moment} training: {right / count:.1%} ({right} of {count} unseen digits)", flush=True)
    return shown, right / count
