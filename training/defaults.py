"""The defaults of `polyvlm train` that depend on the dataset. docs/measurements.md says how they were chosen."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from ..loading.run_record import RunRecord
from ..utils.defaults import Precision
from .settings import CUSTOMARY_LEARNING_RATE, Settings

EPOCHS, ACCUMULATE = 3, 4
# A dataset is small if those give it fewer steps than this. It then gets smaller steps, and more epochs.
LEAST_STEPS, SMALL_STEP = 250, 4
HELD_OUT_SHARE, MOST_HELD_OUT, FEWEST_TO_DIVIDE = 0.1, 100, 20
LEARNED_PROBABILITY = 0.9  # A run has learned its examples once it gives their replies this probability.

_OPEN = ("epochs", "accumulate", "eval_split", "metrics", "dtype")
# What those stood for in a run that has not recorded which of them it left open.
_UNRECORDED = {"epochs": EPOCHS, "accumulate": ACCUMULATE, "eval_split": 0, "dtype": Precision.float32}


def left_open(requested: Settings) -> list[str]:
    """The settings for which the dataset or the machine decides."""
    names = [name for name in _OPEN if getattr(requested, name) in (None, Precision.auto)]
    return [name for name in names if not (name == "epochs" and requested.max_steps)]


def with_defaults_of(earlier: RunRecord, requested: Settings) -> Settings:
    """`requested` with the values that the run `earlier` took for its defaults, so that the same command resumes."""
    names = earlier.defaults
    if names is None:
        names = [name for name, value in _UNRECORDED.items() if earlier.settings[name] == value]
    values: dict[str, Any] = {name: earlier.settings[name] for name in left_open(requested) if name in names}
    # The default was once this rate for every model.
    had_customary_rate = earlier.default_rate and earlier.settings["learning_rate"] == CUSTOMARY_LEARNING_RATE
    if had_customary_rate and has_default_rate(requested):
        values["learning_rate"] = CUSTOMARY_LEARNING_RATE
    return replace(requested, **values)


def has_default_rate(requested: Settings) -> bool:
    return requested.learning_rate is None and not (requested.full or requested.method)


def held_out_share(settings: Settings, examples: int) -> float:
    """The default of `--eval-split`."""
    if settings.method or examples < FEWEST_TO_DIVIDE:
        return 0
    return min(HELD_OUT_SHARE, MOST_HELD_OUT / examples)


def is_small(settings: Settings, examples: int) -> bool:
    """Whether the length is left to the defaults, and they would give that many training examples too few steps."""
    is_open = not (settings.method or settings.epochs or settings.max_steps)
    return is_open and _customary_length(settings).total_steps(examples) < LEAST_STEPS


def with_length(settings: Settings, examples: int) -> Settings:
    """`settings` with the default numbers of epochs and of batches per step."""
    if not is_small(settings, examples):
        return _customary_length(settings)
    accumulate = settings.accumulate or max(1, SMALL_STEP // (settings.batch_size * settings.processes))
    steps_per_epoch = replace(settings, epochs=1, accumulate=accumulate).total_steps(examples)
    return replace(settings, epochs=max(EPOCHS, math.ceil(LEAST_STEPS / steps_per_epoch)), accumulate=accumulate)


def _customary_length(settings: Settings) -> Settings:
    epochs = None if settings.max_steps else settings.epochs or EPOCHS
    return replace(settings, epochs=epochs, accumulate=settings.accumulate or ACCUMULATE)


def learned_loss(reply_tokens: Sequence[int]) -> float:
    """The loss per token at which replies of these lengths have the `LEARNED_PROBABILITY`."""
    return -math.log(LEARNED_PROBABILITY) / fmean(reply_tokens)


def has_learned(history: Sequence[dict[str, float]], loss: float | None) -> bool:
    """Whether every step of the last epoch in `Trainer`'s log stayed below `loss`. A mean would hide a rare class."""
    steps = [entry for entry in history if "loss" in entry]
    if loss is None or not steps or (epoch := steps[-1]["epoch"]) < EPOCHS:
        return False
    return all(entry["loss"] < loss for entry in steps if entry["epoch"] > epoch - 1)
