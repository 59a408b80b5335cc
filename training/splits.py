"""Dividing the data of `polyvlm train` into examples to train on and examples to evaluate on."""

import random

from ..data.checks import Selection
from ..data.dataset import Examples
from ..utils.errors import InputError
from .run_folder import Errors
from .settings import Settings


def divide(datasets: dict[str, Examples], skipped: Errors, settings: Settings) -> tuple[Selection, Selection | None]:
    """The examples to train on, and those to evaluate on."""
    good = {
        name: [index for index in range(len(examples)) if index not in skipped.get(name, ())]
        for name, examples in datasets.items()
    }

    def select(name: str, indices: list[int]) -> Selection:
        return Selection(datasets[name], indices)

    indices = good["data"]
    if not settings.eval_split:
        return select("data", indices), select("eval_data", good["eval_data"]) if "eval_data" in good else None
    count = max(1, round(settings.eval_split * len(indices)))
    if count >= len(indices):
        raise InputError(f"--eval-split holds out all {len(indices):,} good example(s). Lower it, or add examples.")
    held_out = set(random.Random(settings.seed).sample(indices, count))
    return select("data", [index for index in indices if index not in held_out]), select("data", sorted(held_out))
