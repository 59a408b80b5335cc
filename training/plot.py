"""The curves of a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

# For each method, the keys of `Trainer`'s log that it shows, with their names. GRPO's loss stays near 0 by design.
CURVES: dict[str | None, dict[str, str]] = {
    None: {"loss": "loss"},
    "dpo": {"loss": "loss", "rewards/accuracies": "accuracy", "rewards/margins": "margin"},
    "grpo": {"reward": "reward", "completions/mean_length": "length"},
}


def save_plot(history: Sequence[Mapping[str, float]], steps: int, method: str | None, path: Path) -> None:
    """Draw `Trainer`'s log over a run of `steps` steps, as a PNG."""
    curves = CURVES[method]
    figure = Figure((8, 2 + 2.5 * len(curves)), layout="constrained")
    for place, (key, name) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(len(curves), 1, place, xlabel="step", xlim=(0, steps))
        for logged, label in ((key, f"training {name}"), (f"eval_{key}", f"evaluation {name}")):
            if points := [(entry["step"], entry[logged]) for entry in history if entry.get(logged) is not None]:
                axes.plot(*zip(*points, strict=True), marker="o" * (len(points) <= 50), label=label)
        axes.set_ylim(bottom=min(0, axes.get_ylim()[0]) if key != "loss" else 0)
        axes.legend()
    figure.savefig(path, format="png")
