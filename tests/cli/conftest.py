from pathlib import Path

import pytest

from ..helpers import pil_image


@pytest.fixture
def table(tmp_path, monkeypatch):
    """`t.csv` in a new working directory: five questions about an image each."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("POLYVLM_DEBUG", raising=False)
    for index in range(5):
        pil_image(30, 20 + 9 * index, index).save(f"{index}.png")
    rows = (f"{index}.png,Is it {index}?,{'yes' if index % 2 else 'no'}\n" for index in range(5))
    Path("t.csv").write_text("image,question,answer\n" + "".join(rows))
    return Path("t.csv")
