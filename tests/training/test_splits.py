"""`--eval-split` keeps shared media on one side, and the classes' shares."""

import base64
import shutil
from collections import Counter
from pathlib import Path

import pytest

from polyvlm import InputError
from polyvlm.data.dataset import Examples
from polyvlm.training.splits import hold_out, random_split

from ..helpers import pil_image

SEEDS = range(8)


@pytest.fixture(autouse=True)
def _images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(20):
        pil_image(8, 8, number).save(f"{number}.png")


def split(rows, share, seed):
    examples = Examples([{"question": "What?"} | row for row in rows])
    return hold_out(examples, range(len(rows)), share, seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_media_is_shared_by_its_content_and_through_other_examples(seed):
    shutil.copy("0.png", "copy.png")
    content = Path("0.png").read_bytes()
    linked = [["0.png"], ["copy.png"], [{"bytes": content}], [base64.b64encode(content).decode(), "1.png"], ["1.png"]]
    lists = [*linked, *([f"{number}.png"] for number in range(2, 7))]
    held_out = split([{"images": images, "answer": "A"} for images in lists], 0.5, seed)
    assert len(set(held_out) & set(range(5))) in (0, 5)
    assert 3 <= len(held_out) <= 7


@pytest.mark.parametrize("seed", SEEDS)
def test_the_classes_keep_their_shares(seed):
    labels = ["cat"] * 12 + ["dog"] * 4 + ["owl"] * 3 + ["eel"]
    held_out = split([{"image": f"{number}.png", "label": label} for number, label in enumerate(labels)], 0.25, seed)
    assert Counter(labels[index] for index in held_out) == {"cat": 3, "dog": 1, "owl": 1}


@pytest.mark.parametrize("seed", SEEDS)
def test_groups_of_several_classes_still_reach_the_share(seed):
    rows = [{"image": f"{number // 3}.png", "label": f"class {number}"} for number in range(60)]
    assert len(split(rows, 0.2, seed)) == 12


def test_without_classes_or_shared_media_the_split_is_random():
    rows = [{"image": f"{number}.png", "answer": f"Caption {number}."} for number in range(20)]
    assert split(rows, 0.3, 1) == sorted(random_split(range(20), 0.3, 1)) != split(rows, 0.3, 2)


def test_examples_that_all_share_an_image_are_refused():
    with pytest.raises(InputError, match=r"shared media connects all.*--eval-data"):
        split([{"images": ["0.png", f"{number}.png"], "answer": "A"} for number in range(5)], 0.2, 0)
