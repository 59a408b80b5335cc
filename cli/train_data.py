"""The data of `polyvlm train`: checking it with all processes, and dividing it."""

import hashlib
import random
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from ..configs.errors import InputError
from ..training.checks import Finding, Selection, check_rows
from ..training.collator import ChatCollator
from ..training.dataset import Rows, list_faults, no_break_note
from ..training.run_folder import Faults
from ..training.settings import Settings
from ..training.trainable import require_gradient
from .train_processes import gather, processes, say


def describe_file(path: Path) -> dict[str, Any]:
    with path.expanduser().open("rb") as file:
        return {"path": str(path.expanduser().resolve()), "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def check_data(
    datasets: dict[str, Rows], collator: ChatCollator, settings: Settings, workers: int, skip_bad_rows: bool
) -> Faults:
    """Try every row, and return the faults of those to leave out."""
    findings = {name: _check(rows, collator, settings, workers) for name, rows in datasets.items()}
    faults = {name: {one.row: one.fault for one in found if one.fault} for name, found in findings.items()}
    for name, rows in datasets.items():
        if len(faults[name]) == len(rows):
            raise InputError(f"every row of {rows.name} is bad. Correct the faults above.")
    if (count := sum(map(len, faults.values()))) and not skip_bad_rows:
        raise InputError(f"{count:,} bad row(s), listed above. Correct them, or pass `--skip-bad-rows`.")
    require_gradient(settings.parts, {modality for one in findings["data"] for modality in one.modalities})
    return faults


def _check(rows: Rows, collator: ChatCollator, settings: Settings, workers: int) -> list[Finding]:
    """Each process takes a share of the rows, and the main one says what they found."""
    state, console = processes(), Console(stderr=True)
    share = Selection(rows, range(state.process_index, len(rows), state.num_processes), settings.processor_kwargs)
    hidden = not (state.is_main_process and console.is_terminal)
    checked = check_rows(share, collator, workers)
    own = track(checked, f"Checking {rows.name}", len(share), console=console, transient=True, disable=hidden)
    findings = sorted(gather(list(own)))

    faults = [finding.fault for finding in findings if finding.fault]
    longest = max(finding.tokens for finding in findings)
    cut = sum(finding.tokens > (settings.max_length or longest) for finding in findings)
    say(
        f"Checked {len(rows):,} rows of {rows.name}: {len(faults):,} bad."
        + (f" The longest has {longest:,} tokens." if longest else "")
        + (f" --max-length cuts {cut:,}." if cut else "")
    )
    if odd := [finding.row for finding in findings if finding.no_break_space]:
        say(no_break_note(rows, odd), sys.stderr)
    if faults:
        say(list_faults(faults) if console.is_terminal else "\n".join(faults), sys.stderr)
    return findings


def divide(datasets: dict[str, Rows], skipped: Faults, settings: Settings) -> tuple[Selection, Selection | None]:
    """The rows to train on, and those to evaluate on."""
    good = {
        name: [row for row in range(len(rows)) if row not in skipped.get(name, ())] for name, rows in datasets.items()
    }

    def select(name: str, indices: list[int]) -> Selection:
        return Selection(datasets[name], indices, settings.processor_kwargs)

    indices = good["data"]
    if not settings.eval_split:
        return select("data", indices), select("eval_data", good["eval_data"]) if "eval_data" in good else None
    count = max(1, round(settings.eval_split * len(indices)))
    if count >= len(indices):
        raise InputError(f"--eval-split holds out all {len(indices):,} good row(s). Lower it, or add rows.")
    held_out = set(random.Random(settings.seed).sample(indices, count))
    return select("data", [row for row in indices if row not in held_out]), select("data", sorted(held_out))
