"""The questions that the page offers to click. Their images are drawn here."""

from io import BytesIO

from PIL import Image, ImageDraw

EXAMPLES = (
    {"text": "Write two lines about the sea."},
    {"text": "What shapes are there?", "image": "shapes.png"},
    {"text": "What is the total?", "image": "receipt.png"},
)


def draw_images() -> dict[str, bytes]:
    """The content of each image that `EXAMPLES` name."""
    shapes, receipt = (Image.new("RGB", (400, 400), "white") for _ in range(2))
    ImageDraw.Draw(shapes).ellipse((40, 40, 200, 200), "red")
    ImageDraw.Draw(shapes).rectangle((210, 210, 360, 360), "blue")
    lines = "Corner Cafe\n\nTea   3.20\nSoup   6.50\nTOTAL   9.70"
    ImageDraw.Draw(receipt).text((50, 50), lines, "black", font_size=44, spacing=16)
    return {"shapes.png": _png(shapes), "receipt.png": _png(receipt)}


def _png(image: Image.Image) -> bytes:
    image.save(file := BytesIO(), "PNG")
    return file.getvalue()
