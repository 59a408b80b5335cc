"""The work of `polyvlm demo`: it runs the tutorial's commands in a hidden folder, and then moves their results out."""

import os
import shlex
import shutil
import time
from contextlib import chdir
from pathlib import Path

from typer import Exit

from ..evaluation.run import REPORT, SCORES
from ..hub_upload.manifest import Manifest
from ..hub_upload.model_files import CONFIG
from ..hub_upload.staging import require_free, staged
from ..training.run_folder import RunFolder
from ..utils.checkpoint_files import read_json
from ..utils.defaults import DEFAULT_MODEL
from ..utils.errors import InputError
from .demo_receipts import FIELDS, NEW, TRAIN, VALIDATION, draw_receipts, scan_names
from .main import app

_WORKBOOK = "filled.xlsx"
_RESULTS = (_WORKBOOK, f"scores/{REPORT}", f"scores/{SCORES}")
_DIGITS = ("samples.png", "digit.png")  # The demo of an earlier release wrote these, and no manifest that lists them.


def write_receipts(out: Path, count: int) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder, which --draw-only needs. Choose another `--out`.")
    draw_receipts(out, count)
    print(f"{out} has {count} receipts. {TRAIN} and {VALIDATION} have their answers, and {NEW} has none.")


def run_demo(out: Path, receipts: int, steps: int | None, overwrite: bool) -> None:
    unfinished, names = out / ".unfinished", [TRAIN, VALIDATION, NEW, *scan_names(receipts), *_RESULTS]
    _require_free(out, names, overwrite or unfinished.is_dir())
    started, work = time.monotonic(), unfinished / f"{receipts}-receipts-{steps or 'default'}-steps"
    exported = Path("export", out.resolve().name)  # The card takes the model's name from its folder.
    with RunFolder(unfinished).claim():
        draw_receipts(work, receipts)
        print(f"The demo has drawn {receipts} receipts, and now runs the commands that you would run on your own.")
        with chdir(work):
            _run_commands(steps, exported)
        _require_free(out, names, overwrite=True)
        _move_results(work, exported, names, out)
    shutil.rmtree(unfinished)
    print(f"\nDone in {time.monotonic() - started:.0f} s. Open {out / _WORKBOOK} and {out / 'scores' / REPORT}.")
    question = ["polyvlm", "predict", str(out), str(out / NEW), "--out", "again.csv"]
    print(f"{out} is also the exported model. Try it: {shlex.join(question)}")


def _run_commands(steps: int | None, exported: Path) -> None:
    length = ["--max-steps", str(steps)] if steps else []
    _run("train", DEFAULT_MODEL, TRAIN, "--fields", ",".join(FIELDS), "--out", "tuned", *length)
    _run("eval", "tuned", VALIDATION, "--out", "scores")
    lowest = read_json("scores", SCORES, {}).get("review", {}).get("rows", {}).get("lowest")
    threshold = lowest["threshold"] if lowest else 1  # If no threshold is accurate enough, every row needs review.
    _run("predict", "tuned", NEW, "--out", _WORKBOOK, "--review-below", str(threshold))
    shutil.rmtree(exported, ignore_errors=True)  # An interrupted demo may have left a part of it.
    _run("export", "tuned", str(exported))


def _run(*arguments: str) -> None:
    print(f"\n$ polyvlm {shlex.join(arguments)}", flush=True)
    if status := app(list(arguments), prog_name="polyvlm", standalone_mode=False):
        raise Exit(status)


def _require_free(out: Path, names: list[str], overwrite: bool) -> None:
    """Refuse, before any training, a folder in which writing `names` would replace anything but an earlier demo."""
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not overwrite)):
        raise InputError(f"{out} exists and is not an empty folder. Choose another `--out`, or pass `--overwrite`.")
    written = (Manifest.find(out) or Manifest()).files
    if all((out / name).exists() for name in (CONFIG, *_DIGITS)):
        written = [*written, *_DIGITS]
    elif _WORKBOOK not in written:
        written = []
    for name in (CONFIG, *_DIGITS, *names):
        if os.path.lexists(out / name) and name not in written:
            raise InputError(
                f"{out} holds {name}, which no demo wrote and which is not replaced. Choose another `--out`."
            )
    require_free(out.resolve(), overwrite=True)


def _move_results(work: Path, exported: Path, names: list[str], out: Path) -> None:
    """The export's manifest also lists the demo's other files, so that the next demo may replace them."""
    with staged(out.resolve(), overwrite=True) as draft:
        for name in names:
            (draft / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(work / name, draft / name)
        for file in (work / exported).iterdir():
            file.rename(draft / file.name)
        Manifest.of_new_export(draft, ["image"]).write(draft)
        for name in _DIGITS:
            (out / name).unlink(missing_ok=True)
