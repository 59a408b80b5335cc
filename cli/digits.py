"""The demo's data, scikit-learn's handwritten digits, as pictures and conversations."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..configs.errors import InputError

QUESTION = "Which digit is this?"
_PICTURE_SIZE = 224
_DARKEST = 16  # The data's value for full ink.


class Digit(NamedTuple):
    picture: Image.Image
    label: str

    def question(self) -> list[dict[str, Any]]:
        parts = [{"type": "image", "image": self.picture}, {"type": "text", "text": QUESTION}]
        return [{"role": "user", "content": parts}]

    def example(self) -> dict[str, Any]:
        return {"messages": [*self.question(), {"role": "assistant", "content": self.label}]}


def load_digits() -> list[Digit]:
    """All 1,797 digits, as dark ink on white."""
    try:
        from sklearn import datasets
    except ImportError:
        raise InputError("the demo needs scikit-learn. Install polyvlm with its extra `demo`.") from None
    data = datasets.load_digits()
    grey = np.rint(255 * (1 - data.images / _DARKEST)).astype(np.uint8)
    pictures = (Image.fromarray(pixels).resize((_PICTURE_SIZE,) * 2, Image.Resampling.BICUBIC) for pixels in grey)
    return [Digit(picture, str(label)) for picture, label in zip(pictures, data.target, strict=True)]


def save_sheet(digits: Sequence[Digit], answers: Sequence[str], path: Path) -> None:
    """A picture of the first digits, each over the model's answer: green if right, red if wrong."""
    columns, side, margin, caption = 8, 96, 16, 32
    shown = list(zip(digits, answers, strict=True))[: 3 * columns]
    rows = -(-len(shown) // columns)
    sheet = Image.new(
        "RGB", (columns * (side + margin) + margin, rows * (side + caption + margin) + 3 * margin), "white"
    )
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(18)
    draw.text((margin, margin // 2), f'"{QUESTION}" and the answers, on digits not seen in training', "black", font)
    for index, (digit, answer) in enumerate(shown):
        left = margin + index % columns * (side + margin)
        top = 3 * margin + index // columns * (side + caption + margin)
        sheet.paste(digit.picture.resize((side, side)), (left, top))
        draw.rectangle((left, top, left + side, top + side), outline="lightgrey")
        right = answer == digit.label
        text = answer if right else f"{' '.join(answer.split())[:4]} (is {digit.label})"
        draw.text((left + side // 2, top + side + 6), text, "darkgreen" if right else "red", font, anchor="ma")
    sheet.save(path)
