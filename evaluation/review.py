"""How well confidence tells right from wrong, and what passes without review at each threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Decimal
from itertools import count
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from .metrics import CONFIDENCE

TARGET_ACCURACY = 0.95
_THRESHOLDS = (0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


class Judged(NamedTuple):
    """A row, or one field of it. Without a confidence it always needs review."""

    row: int
    confidence: float | None
    is_right: bool


@dataclass(frozen=True)
class Passed:
    """What has a confidence of at least `threshold`. The accuracy and its interval are None if nothing has."""

    threshold: float
    passed: int
    share: float
    accuracy: float | None = None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Review:
    """`lowest` is the lowest threshold that reaches `TARGET_ACCURACY`, and `checked` is the user's threshold."""

    total: int
    auroc: float | None
    lowest: Passed | None
    checked: Passed | None
    thresholds: list[Passed]


class ReviewCurve:
    def __init__(self, items: Sequence[Judged]) -> None:
        known = [item for item in items if item.confidence is not None]
        self.total = len(items)
        self.rows = np.array([item.row for item in known], dtype=int)
        self.confidences = np.array([item.confidence for item in known], dtype=float)
        self.is_right = np.array([item.is_right for item in known], dtype=bool)

    def summarize(self, review_below: float | None = None) -> Review:
        lowest = self.lowest_threshold()
        thresholds = {*_THRESHOLDS, *(value for value in (lowest, review_below) if value is not None)}
        passed: dict[float | None, Passed] = {threshold: self.at(threshold) for threshold in sorted(thresholds)}
        return Review(self.total, self.auroc(), passed.get(lowest), passed.get(review_below), list(passed.values()))

    def at(self, threshold: float) -> Passed:
        passes = self.confidences >= threshold
        if not (passed := int(passes.sum())):
            return Passed(threshold, 0, 0.0)
        is_right = self.is_right[passes]
        accuracy = float(is_right.mean())
        interval = _wilson_interval(accuracy, _effective_size(is_right, self.rows[passes]))
        return Passed(threshold, passed, passed / self.total, accuracy, interval)

    def auroc(self) -> float | None:
        """The chance that a right item has a higher confidence than a wrong one. A tie counts as half."""
        right, wrong = self.confidences[self.is_right], np.sort(self.confidences[~self.is_right])
        if not (right.size and wrong.size):
            return None
        below = np.searchsorted(wrong, right, "left") + np.searchsorted(wrong, right, "right")
        return float(below.mean() / 2 / wrong.size)

    def lowest_threshold(self) -> float | None:
        """It is rounded down to as few decimals as let the same items pass, so that a user can type it."""
        values, groups = np.unique(self.confidences, return_inverse=True)
        passed, right = (np.bincount(groups, weights)[::-1].cumsum()[::-1] for weights in (None, self.is_right))
        if not (reaching := np.flatnonzero(right / passed >= TARGET_ACCURACY)).size:
            return None
        first = reaching[0]
        value, next_lower = Decimal(repr(float(values[first]))), values[first - 1] if first else -1
        rounded = (float(value.quantize(Decimal(10) ** -places, ROUND_FLOOR)) for places in count(2))
        return next(threshold for threshold in rounded if threshold > next_lower)


def _effective_size(is_right: np.ndarray, rows: np.ndarray) -> float:
    """The number of independent items that would tell as much. Fields of one row tend to be wrong together."""
    errors = is_right - is_right.mean()
    independent, by_row = (errors**2).sum(), (np.bincount(rows, errors) ** 2).sum()
    return float(is_right.size * (independent / by_row if by_row > independent else 1))


def _wilson_interval(accuracy: float, size: float) -> tuple[float, float]:
    weight = _Z**2 / size
    centre, radius = accuracy + weight / 2, (weight * accuracy * (1 - accuracy) + weight**2 / 4) ** 0.5
    return max(0.0, (centre - radius) / (1 + weight)), min(1.0, (centre + radius) / (1 + weight))
