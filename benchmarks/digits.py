"""scikit-learn's handwritten digits as a dataset, and a model's answers to questions about images."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from sklearn import datasets
from transformers import PreTrainedModel

from polyvlm import InputError, predict
from polyvlm.processors.core.processor import MultimodalProcessor

QUESTION = "Which digit is this?"
SPLITS = {"train": range(1200), "validation": range(1200, 1500), "test": range(1500, 1797)}
# The tile is small so that two cores suffice. The released model cannot read it, which leaves something to learn.
PROCESSOR_KWARGS = {"do_image_splitting": False, "size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 192}}
_DIGIT_SIZE, _MARGIN = 32, 48  # Enlarged further, a digit is a blur that the tower reads worse.
_DARKEST = 16  # The data's value for full ink.


class Question(NamedTuple):
    """A question about one image, with the right answer."""

    image: Image.Image
    text: str
    answer: str

    def is_answered_by(self, reply: str) -> bool:
        """The base model ends even one word with a full stop, which is no error."""
        return reply.removesuffix(".") == self.answer


def load_digits(split: str) -> list[Question]:
    """The digits of one of `SPLITS`, as dark ink on white."""
    data = datasets.load_digits()
    questions = []
    for index in SPLITS[split]:
        grey = Image.fromarray(np.rint(255 * (1 - data.images[index] / _DARKEST)).astype(np.uint8))
        image = ImageOps.expand(grey.resize((_DIGIT_SIZE,) * 2, Image.Resampling.BICUBIC), _MARGIN, "white")
        questions.append(Question(image, QUESTION, str(data.target[index])))
    return questions


def write_dataset(questions: Sequence[Question], folder: Path) -> Path:
    """Save the images and a JSONL file that `polyvlm train` takes, and return that file."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "data.jsonl").open("w", encoding="utf-8") as file:
        for index, question in enumerate(questions):
            question.image.save(folder / f"{index}.png")
            example = {"images": [f"{index}.png"], "prompt": question.text, "completion": question.answer}
            print(json.dumps(example), file=file)
    return folder / "data.jsonl"


def ask(
    model: PreTrainedModel,
    processor: MultimodalProcessor,
    questions: Sequence[Question],
    max_new_tokens: int = 12,
) -> Iterator[str]:
    """The greedy reply to each question."""
    examples = ({"image": image, "prompt": text} for image, text, _ in questions)
    for prediction in predict(model, processor, examples, max_new_tokens=max_new_tokens):
        if prediction.text is None:
            raise InputError(prediction.error)
        yield prediction.text.strip()
