import pytest

from ..helpers import picture
from .runs import chat, write_rows


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """The rows of `rows.jsonl` in a new working directory: three with a picture, and four of text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("POLYVLM_DEBUG", raising=False)
    for index in range(3):
        picture(30, 20, index).save(f"{index}.png")
    rows = [chat("<image>Which?", f"No. {index}", images=[f"{index}.png"]) for index in range(3)]
    rows += [chat(f"Count to {count}.", "I" * count) for count in range(1, 5)]
    write_rows("rows.jsonl", rows)
    return rows


@pytest.fixture
def model(minicpm):
    """The MODEL argument of a command."""
    return minicpm.folder
