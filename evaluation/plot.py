"""The report's plot of what passes without review at each threshold."""

from io import StringIO
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .metrics import CONFIDENCE
from .review import TARGET_ACCURACY, ReviewCurve

_POINTS = 101
_INK, _ACCURACY, _SHARE = "#808080", "#2f81d6", "#d9730d"  # They read on a light page and on a dark one.
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "polyvlm",
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}


def review_plot(curve: ReviewCurve) -> str:
    """An `<svg>` element of about a phone's width. It holds none of the user's text."""
    steps = np.linspace(0, 1, _POINTS)
    thresholds = np.union1d(steps, np.quantile(curve.confidences, steps, method="lower"))
    points = [curve.at(threshold) for threshold in thresholds]
    accuracy = np.array([point.accuracy for point in points], dtype=float)
    low, high = np.array([point.interval or (None, None) for point in points], dtype=float).T
    with rc_context(_STYLE):
        figure = Figure((4, 3.4), layout="constrained")
        axes = figure.add_subplot(xlabel="Threshold", xlim=(0, 1), ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.step(thresholds, [point.share for point in points], color=_SHARE, label="Share that passes")
        axes.step(thresholds, accuracy, color=_ACCURACY, label="Accuracy of those")
        label = f"{CONFIDENCE:.0%} interval"
        axes.fill_between(thresholds, low, high, step="pre", color=_ACCURACY, alpha=0.2, linewidth=0, label=label)
        axes.axhline(TARGET_ACCURACY, color=_INK, linestyle=":", label=f"{TARGET_ACCURACY:.0%} accuracy")
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        file = StringIO()
        figure.savefig(
            file, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return file.getvalue()[file.getvalue().index("<svg") :]
