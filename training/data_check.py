"""Checking the data of `polyvlm train` with all processes, before the weights load."""

import sys

from accelerate.utils import gather_object
from rich.console import Console

from ..data.checks import Encode, Finding, Selection, check_examples, media_checksum
from ..data.dataset import Examples, list_errors, no_break_note
from ..processors.media.download import hide_credentials
from ..utils.distributed import processes, say, with_bar
from ..utils.errors import InputError
from .memory import BatchSize
from .run_folder import CheckedData, Checksums
from .settings import Settings
from .trainable import require_gradient

Datasets = dict[str, Examples]  # Under "data" and, if there is any, "eval_data".


def check_data(
    datasets: Datasets, encode: Encode, settings: Settings, workers: int, skip_bad_rows: bool
) -> tuple[CheckedData, BatchSize, list[int]]:
    """Try every example. Returns what that found, the largest batch of good ones, and the length of their replies."""
    findings = {name: _check(examples, encode, settings, workers) for name, examples in datasets.items()}
    errors = {
        name: {bad.position: hide_credentials(bad.error) for bad in found if bad.error}
        for name, found in findings.items()
    }
    for name, examples in datasets.items():
        if len(errors[name]) == len(examples):
            raise InputError(f"every example of {examples.name} is bad. Correct the errors above.")
    if (count := sum(map(len, errors.values()))) and not skip_bad_rows:
        raise InputError(f"{count:,} bad example(s), listed above. Correct them, or pass `--skip-bad-rows`.")
    require_gradient(settings.parts, {modality for finding in findings["data"] for modality in finding.modalities})
    largest = sorted(finding.size for finding in findings["data"])[-settings.batch_size :]
    checksums = {name: [finding.checksum for finding in found] for name, found in findings.items()}
    labels = [finding.size[1] for finding in findings["data"] if not finding.error]
    return CheckedData(errors, checksums), BatchSize(*map(sum, zip(*largest, strict=True))), labels


def check_media(datasets: Datasets, checksums: Checksums) -> None:
    """Refuse to resume with media files whose content is not what the run began with."""
    for name, stored in checksums.items():
        examples = datasets[name]
        changed = [
            index for index, checksum in enumerate(stored) if checksum and checksum != media_checksum(examples[index])
        ]
        if changed:
            raise InputError(
                f"the media of {len(changed):,} example(s) has changed since this run began; the first is "
                f"{examples.place(changed[0])}. To resume, undo that. Or pass `--overwrite` to start again."
            )


def _check(examples: Examples, encode: Encode, settings: Settings, workers: int) -> list[Finding]:
    """Each process takes a share of the examples, and the main one says what they found."""
    state, console = processes(), Console(stderr=True)
    indices = range(state.process_index, len(examples), state.num_processes)
    share = Selection(examples, indices)
    checked = check_examples(share, encode, settings.max_length, workers)
    findings = sorted(gather_object(list(with_bar(checked, "Checking examples", len(share)))))

    errors = [hide_credentials(finding.error) for finding in findings if finding.error]
    longest = max(finding.tokens for finding in findings)
    cut = sum(finding.tokens > (settings.max_length or longest) for finding in findings)
    say(
        f"Checked {len(examples):,} examples of {examples.name}: {len(errors):,} bad."
        + (f" The longest has {longest:,} tokens." if longest else "")
        + (f" --max-length cuts {cut:,}." if cut else "")
    )
    if odd := [finding.position for finding in findings if finding.no_break_space]:
        say(no_break_note(examples, odd), sys.stderr)
    if errors:
        say(list_errors(errors) if console.is_terminal else "\n".join(errors), sys.stderr)
    return findings
