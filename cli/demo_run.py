"""The work of `polyvlm demo`: scoring, training and exporting in turn."""

import shlex
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from ..hub_upload.export import export
from ..hub_upload.manifest import Manifest
from ..hub_upload.model_files import CONFIG
from ..hub_upload.staging import require_free, staged
from ..loading.load import load
from ..processors.core.task import Task
from ..training import demo as digits
from ..training.run_folder import RunFolder
from ..utils.defaults import DEFAULT_MODEL
from ..utils.distributed import with_bar
from ..utils.errors import InputError

_SHEET, _DIGIT = "samples.png", "digit.png"


def run_demo(out: Path, steps: int, test_digits: int, overwrite: bool) -> None:
    test, work = digits.load_digits("test")[:test_digits], out / ".unfinished"
    _require_free(out, overwrite or work.is_dir())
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
        digits.save_sheet(test, replies, exported / _SHEET)
        test[0].image.save(exported / _DIGIT)
        _move_export(exported, out)
    shutil.rmtree(work)
    seconds = time.monotonic() - started
    print(f"Done in {seconds:.0f} s. The model is in {out}, and {out / _SHEET} shows its answers.")
    print("Ask it:", shlex.join(["polyvlm", "chat", str(out), str(out / _DIGIT), "--prompt", digits.QUESTION]))


def _require_free(out: Path, overwrite: bool) -> None:
    """Refuse, before any training, a folder in which the demo would replace anything but an earlier demo."""
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not overwrite)):
        raise InputError(f"{out} exists and is not an empty folder. Choose another `--out`, or pass `--overwrite`.")
    names = (CONFIG, _SHEET, _DIGIT)
    if (present := [name for name in names if (out / name).exists()]) and len(present) < len(names):
        raise InputError(
            f"{out} holds {present[0]}, which no demo wrote and which is not replaced. Choose another `--out`."
        )
    require_free(out.resolve(), overwrite=True)


def _move_export(exported: Path, out: Path) -> None:
    _require_free(out, overwrite=True)
    with staged(out.resolve(), overwrite=True) as draft:
        for file in exported.iterdir():
            file.rename(draft / file.name)
        Manifest.of_new_export(draft, ["image"]).write(draft)
        for name in (_SHEET, _DIGIT):  # The demo of an earlier release has no manifest that lists them.
            (out / name).unlink(missing_ok=True)


def _score(source: str | Path, questions: Sequence[digits.Question], moment: str) -> tuple[list[str], float]:
    """The replies of the model `source` and the share of right ones, which is also printed."""
    model, processor = load(source, dtype="float32")
    replies = digits.ask(model, processor.with_task(Task(processor_kwargs=digits.PROCESSOR_KWARGS)), questions)
    shown = list(with_bar(replies, "Asking", len(questions)))
    right, count = sum(map(digits.Question.is_answered_by, questions, shown)), len(questions)
    print(f"Accuracy {moment} training: {right / count:.1%} ({right} of {count} unseen digits)", flush=True)
    return shown, right / count
