"""The task of `polyvlm demo`: scikit-learn's handwritten digits as a dataset, and a model's answers about them."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from transformers import PreTrainedModel

from ..inference.predict import predict
from ..processors.core.processor import MultimodalProcessor
from ..utils.defaults import DEFAULT_MODEL, DEMO_SPLITS
from ..utils.errors import InputError
from .run_folder import RunFolder
from .settings import Settings

QUESTION = "Which digit is this?"
# The parts were chosen on the validation split. The tile is small so that two cores suffice.
PARTS = ["language", "connector", "vision"]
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
    """The digits of one of `DEMO_SPLITS`, as dark ink on white."""
    try:
        from sklearn import datasets
    except ImportError:
        raise InputError("the demo needs scikit-learn. Install polyvlm with its extra `demo`.") from None
    data = datasets.load_digits()
    questions = []
    for index in DEMO_SPLITS[split]:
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


def train(folder: Path, steps: int) -> RunFolder:
    """Do what `polyvlm train` does with the training split, in `folder`. An interrupted run resumes."""
    # These import `Trainer`, which takes seconds that other users of this module need not wait.
    from .plan import RunData
    from .run import Run

    settings = Settings(
        DEFAULT_MODEL, parts=PARTS, max_steps=steps, batch_size=8, accumulate=1, processor_kwargs=PROCESSOR_KWARGS
    )
    run = Run(settings, folder / f"run-{steps}", keep=1)
    run.execute(RunData(write_dataset(load_digits("train"), folder / "digits")))
    return run.folder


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


def save_sheet(questions: Sequence[Question], replies: Sequence[str], path: Path) -> None:
    """An image of the first digits, each over the model's reply: green if right, red if wrong."""
    from matplotlib.figure import Figure

    figure = Figure((9, 4.2), layout="constrained")
    figure.suptitle("The model's answers on digits that it has not seen in training")
    for place, question, reply in zip(range(1, 25), questions, replies, strict=False):
        right = question.is_answered_by(reply)
        text = reply if right else f"{' '.join(reply.split())[:4]} (is {question.answer})"
        axes = figure.add_subplot(3, 8, place, xticks=[], yticks=[])
        axes.imshow(question.image, cmap="gray")
        axes.set_xlabel(text, color="darkgreen" if right else "red", parse_math=False)
    figure.savefig(path)
