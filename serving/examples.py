"""The questions that the page offers to click. Their media is drawn here."""

from collections.abc import Collection
from pathlib import Path

from PIL import Image, ImageDraw


def write_examples(folder: Path, modalities: Collection[str]) -> list[dict[str, object]]:
    examples: list[dict[str, object]] = [{"text": "Write two lines about the sea.", "files": []}]
    if "image" not in modalities:
        return examples
    shapes, receipt = (Image.new("RGB", (400, 400), "white") for _ in range(2))
    ImageDraw.Draw(shapes).ellipse((40, 40, 200, 200), "red")
    ImageDraw.Draw(shapes).rectangle((210, 210, 360, 360), "blue")
    lines = "Corner Cafe\n\nTea   3.20\nSoup   6.50\nTOTAL   9.70"
    ImageDraw.Draw(receipt).text((50, 50), lines, "black", font_size=44, spacing=16)
    for name, image, question in (
        ("shapes", shapes, "What shapes are there?"),
        ("receipt", receipt, "What is the total?"),
    ):
        image.save(path := folder / f"{name}.png")
        examples.append({"text": question, "files": [str(path)]})
    return examples
