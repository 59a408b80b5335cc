"""The reward functions that `--reward` names: metrics, and functions in a user's file."""

import inspect
import runpy
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from ..data.layouts import Example, references_of
from ..evaluation.metrics import METRICS, merit, score_reply
from ..utils.errors import InputError

Reward = Callable[..., list[float | None]]
EXAMPLE = "_example"  # The column that has each row as polyvlm has read it.
_FROM_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


def parse_rewards(texts: Sequence[str]) -> list[str]:
    """The names in a form that means the same from any working directory."""
    names = []
    for text in (name.strip() for value in texts for name in ([value] if ":" in value else value.split(","))):
        file, _, function = text.rpartition(":")
        if (metric := text.lower().replace("-", "_")) in METRICS:
            names.append(metric)
        elif not (file and function.isidentifier()):
            raise InputError(f"--reward is {text!r}. Give FILE.py:FUNCTION, or one of {', '.join(METRICS)}.")
        elif not (path := Path(file).expanduser()).is_file():
            raise InputError(f"--reward is {text!r}, but there is no file {file}. Correct the path.")
        else:
            names.append(f"{path.resolve()}:{function}")
    return list(dict.fromkeys(names))


def load_reward(name: str) -> Reward:
    if name in METRICS:
        return _metric_reward(name)
    file, _, function = name.rpartition(":")
    try:
        found = runpy.run_path(file).get(function)
    except Exception as error:
        raise InputError(
            f"--reward {name}: the file fails with {type(error).__name__}: {error}. Correct it."
        ) from error
    if not callable(found):
        raise InputError(f"--reward {name}: the file has no function `{function}`. Correct the name.")
    return found


def check_arguments(name: str, reward: Reward, columns: Collection[str]) -> None:
    try:
        inspect.signature(reward).bind(**dict.fromkeys((*_FROM_TRL, *columns)))
    except TypeError as error:
        shown = [column for column in columns if column != EXAMPLE]
        raise InputError(
            f"--reward {name}: it cannot be called ({error}). It gets `prompts`, `completions` and the columns {shown} "
            "by keyword, and needs `**kwargs` for the rest."
        ) from None


def _metric_reward(metric: str) -> Reward:
    def reward(completions: list[list[dict[str, str]]], **columns: Any) -> list[float | None]:
        examples: list[Example] = columns[EXAMPLE]
        pairs = zip((messages[-1]["content"] for messages in completions), examples, strict=True)
        scores = (score_reply(text, references_of(example), [metric])[metric] for text, example in pairs)
        return [merit(metric, score.value) for score in scores]

    reward.__name__ = metric  # TRL logs it under this name.
    return reward
