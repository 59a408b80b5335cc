"""The loss plot."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

_SIZE = 1600, 900  # Drawn at twice the final size, since Pillow's lines have hard edges.
_LEFT, _TOP, _RIGHT, _BOTTOM = 130, 90, 1540, 790
_CURVES = {"loss": ("training loss", "#1f77b4"), "eval_loss": ("evaluation loss", "#e6550d")}


def save_loss_plot(history: Sequence[Mapping[str, Any]], steps: int, path: Path) -> None:
    """Draw the losses in `Trainer`'s log over a run of `steps` steps, as a PNG."""
    curves = {key: [(entry["step"], entry[key]) for entry in history if key in entry] for key in _CURVES}
    highest = 1.05 * max(loss for points in curves.values() for _, loss in points) or 1

    def position(step: float, loss: float) -> tuple[float, float]:
        return _LEFT + step / steps * (_RIGHT - _LEFT), _BOTTOM - loss / highest * (_BOTTOM - _TOP)

    picture = Image.new("RGB", _SIZE, "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(28)
    for loss in _ticks(highest):
        x, y = position(0, loss)
        draw.line([(x, y), (_RIGHT, y)], "gainsboro", 2)
        draw.text((x - 14, y), f"{loss:g}", "black", font, anchor="rm")
    for step in _ticks(steps, least=1):
        x, y = position(step, 0)
        draw.line([(x, y), (x, _TOP)], "gainsboro", 2)
        draw.text((x, y + 14), f"{step:,.0f}", "black", font, anchor="ma")
    draw.rectangle((_LEFT, _TOP, _RIGHT, _BOTTOM), outline="black", width=2)
    draw.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 58), "step", "black", font, anchor="ma")
    for index, (key, (label, colour)) in enumerate(_CURVES.items()):
        if points := [position(*point) for point in curves[key]]:
            draw.line(points, colour, 4, joint="curve")
            for x, y in points if len(points) <= 50 else ():
                draw.ellipse((x - 7, y - 7, x + 7, y + 7), colour)
            draw.text((_LEFT + 260 * index, _TOP - 20), label, colour, font, anchor="ls")
    picture.reduce(2).save(path, "PNG")


def _ticks(highest: float, least: float = 0) -> Iterable[float]:
    """At most nine round values from 0 to `highest`, no closer than `least`."""
    unit = 10 ** math.floor(math.log10(highest / 8))
    gap = max(least, next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= highest / 8))
    return (index * gap for index in range(int(highest / gap) + 1))
