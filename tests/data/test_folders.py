"""A folder gives every media file in it, and says what it passed over."""

import hashlib
import json
import os
import pickle
from pathlib import Path

import pytest

from polyvlm import InputError, read_dataset
from polyvlm.data.dataset import Examples

from ..helpers import write_video
from .common import replies, write, write_images

TABLE = "question,answer\nHi,{}\n"


def files_of(data, **options):
    examples = Examples(data, prompt="What?", purpose="predict", **options)
    return [os.path.relpath(example["messages"][0]["content"][0]["path"], "photos") for example in examples]


@pytest.mark.parametrize(
    "names",
    [
        ["cat/a.png", "cat/blood-test.png", "dog/c.png", "dog/eye test.png"],
        ["a.png", "b.png", "train station.png"],
        ["car/a.png", "plane/b.png", "train/c.png"],
        ["test tube/a.png", "train/b.png"],
        ["a.png", "train/b.png"],
        ["A.JPG", "b.avif", "c.pdf", "d.tif", "no extension", "scan [1].ppm"],
    ],
    ids=str,
)
def test_every_file_is_an_example(names):
    write_images(*(f"photos/{name}" for name in names))
    assert files_of("photos") == names


def test_kinds_may_be_mixed():
    write_images("photos/a.png", "photos/b.pdf")
    write_video("photos/c.mp4", 3, 3)
    examples = read_dataset("photos", prompt="What?", require_reply=False)
    assert [example["messages"][0]["content"][0]["type"] for example in examples] == ["image", "document", "video"]


def test_what_is_passed_over_is_named():
    write_images("photos/a.png", "photos/tuned/loss.png", "photos/.thumbnails/a.png", "photos/__MACOSX/a.png")
    for name in ("a.json", "blood-test.csv", "notes.txt", "tuned/training.yaml"):
        write("Some text", f"photos/{name}")
    write('{"index": 0, "prediction": "A cat"}\n', "photos/test.jsonl")
    assert files_of("photos") == ["a.png"]
    description = Examples("photos", prompt="What?", purpose="predict").describe()
    assert description.endswith("not examples: a.json, blood-test.csv, notes.txt, test.jsonl, tuned.")


def test_subfolders_are_splits_and_classes():
    names = ["test/x/a.png", "train/cat-x/b.png", "train/cat/a.png", "val/x/a.png"]
    write_images(*(f"photos/{name}" for name in names))
    examples = pickle.loads(pickle.dumps(Examples("photos", prompt="What?", split="train")))
    assert replies("photos:train", prompt="What?") == list(map(examples.class_of, (0, 1))) == ["cat-x", "cat"]
    # A stored run resumes only with this hash and this order.
    assert examples.file["sha256"] == hashlib.sha256("\n".join(names[1:3]).encode()).hexdigest()
    assert files_of("photos:validation") == files_of("photos:val") == names[3:]
    with pytest.raises(InputError, match=r"several splits\. Name one of test, train, val"):
        files_of("photos")


def test_two_splits_are_never_joined_under_a_usual_name():
    write_images("photos/test/a.png", "photos/val/b.png", "photos/dev/c.png")
    with pytest.raises(InputError, match="no split 'validation'"):
        files_of("photos:validation")


def test_a_split_of_a_folder_whose_subfolders_are_not_all_splits_is_refused():
    write_images("photos/train/a.png", "photos/test/b.png", "photos/extra/c.png")
    with pytest.raises(InputError, match=r"are named as splits\. Pass one itself"):
        files_of("photos:train")


def test_a_file_beside_the_class_folders_has_no_class():
    write_images("photos/cat/a.png", "photos/dog/b.png", "photos/new.png")
    with pytest.raises(InputError, match=r"new\.png: its reply is empty"):
        read_dataset("photos", prompt="What?")


def test_links_are_followed_but_not_in_circles():
    write_images("elsewhere/a.png", "photos/cat/b.png")
    Path("photos/dog").symlink_to("../elsewhere")
    Path("photos/cat/all").symlink_to("..")
    assert files_of("photos") == ["cat/b.png", "dog/a.png"]


def test_a_metadata_file_is_the_table_of_its_folder():
    write_images("photos/train/x/a.png", "photos/test/b.png")
    write("file_name,text\nx/a.png,007\n", "photos/train/metadata.csv")
    assert replies("photos/train", prompt="What?") == replies("photos:train", prompt="What?") == ["007"]


@pytest.mark.parametrize("pattern", ["{}.csv", "data/{}-00000-of-00001.csv", "{}/rows.csv", "shop_{}_v2.csv"])
@pytest.mark.parametrize("media", [[], ["repo/scans/a.png", "repo/scans/b.png", "repo/scans/c.png"]])
def test_tables_that_are_named_as_splits(pattern, media):
    write_images(*media)
    for split in ("train", "test"):
        write(TABLE.format(split), "repo/" + pattern.format(split))
    assert (replies("repo:train"), replies("repo", split="test")) == (["train"], ["test"])
    assert "Passed over" not in Examples("repo:test").describe()


def test_a_table_answers_to_its_own_name_and_to_the_usual_one():
    write(TABLE.format("a"), "repo/train.csv")
    write(TABLE.format("b"), "repo/val.csv")
    assert replies("repo:val") == replies("repo:validation") == ["b"]


def test_the_subsets_and_splits_of_a_card():
    configs = [
        {"config_name": name, "data_files": [{"split": "hard", "path": f"{name}/*.csv"}]} for name in ("de", "en")
    ]
    write(f"---\n{json.dumps({'configs': configs})}\n---\n", "repo/README.md")
    for name in ("de", "en"):
        write(TABLE.format(name), f"repo/{name}/rows.csv")
    assert replies("repo:en:hard") == ["en"]
    with pytest.raises(InputError, match=r"subsets \['de', 'en'\]"):
        read_dataset("repo")


def test_a_folder_without_data_is_refused():
    write("Some text", "photos/notes.txt")
    with pytest.raises(InputError, match="neither media nor a table"):
        read_dataset("photos")
