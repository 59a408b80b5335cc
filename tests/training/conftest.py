import pytest

from ..helpers import pil_image
from .runs import chat, write_examples


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """The examples of `examples.jsonl` in a new working directory: three with an image, and four of text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("POLYVLM_DEBUG", raising=False)
    for index in range(3):
        pil_image(30, 20, index).save(f"{index}.png")
    examples = [chat("<image>Which?", f"No. {index}", images=[f"{index}.png"]) for index in range(3)]
    examples += [chat(f"Count to {count}.", "I" * count) for count in range(1, 5)]
    write_examples("examples.jsonl", examples)
    return examples


@pytest.fixture
def model(minicpm):
    """The MODEL argument of a command."""
    return minicpm.folder
