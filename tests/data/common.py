from pathlib import Path

from polyvlm import read_dataset

from ..helpers import pil_image


def texts(example):
    return ["".join(part.get("text", "") for part in message["content"]) for message in example["messages"]]


def replies(data, **options):
    return [texts(example)[-1] for example in read_dataset(data, **options)]


def write(text, name="t.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def write_images(*names):
    """An image for each name, in the format of its extension, or else as a PNG."""
    for seed, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pil_image(8, 8, seed).save(name, None if Path(name).suffix else "PNG")
