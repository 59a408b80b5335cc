import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pandas
import pytest

from polyvlm import ChatCollator, InputError, read_dataset
from polyvlm.data.layouts import references_of

from ..helpers import pil_image, reply, user, write_video
from ..hub_upload.hub import serving

CLEAN = 'image,question,answer\na.png,"Code, please?",007\nb.png,"Two\nlines; ""so""?",NA\n'
ROWS = [("a.png", "Code, please?", "007"), ("b.png", 'Two\nlines; "so"?', "NA")]
TABLE = pandas.DataFrame(ROWS, columns=["image", "question", "answer"])


@pytest.fixture(autouse=True)
def _images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for seed, name in enumerate("ab"):
        pil_image(30, 20, seed).save(f"{name}.png")


def expected(rows=ROWS):
    return [
        {"messages": [user({"type": "image", "path": str(Path(name).resolve())}, question), reply(answer)]}
        for name, question, answer in rows
    ]


def read(text, name="t.csv", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return list(read_dataset(name, **options))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", CLEAN),
        ("T.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("t.csv", TABLE.to_csv(sep=";")),
        ("t.tsv", TABLE.to_csv(sep="\t", index=False)),
        ("t.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("t.csv", "Receipts, 2026\n,,\n" + CLEAN.replace("007\n", "007\n\n,,\n") + " , ,\n"),
        ("t.csv", CLEAN.replace("image,question,answer", "Image Path,QUESTION,Ground-truth")),
    ],
    ids=["clean", "windows", "semicolons", "tabs", "gzip", "title", "names"],
)
def test_a_table_as_people_save_it(name, text):
    assert read(text, name) == expected()


def test_columns_and_one_prompt():
    text = CLEAN.replace("image,question,answer", "Scan,Q,A")
    assert read(text, columns="prompt=q, response=a,image=scan") == expected()
    one_question = read(text, columns={"response": "a", "image": "scan"}, prompt="So?")
    assert one_question == expected([(name, "So?", answer) for name, _, answer in ROWS])


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("q,a\nWhy?,So.\n", {}, "--columns prompt=NAME"),
        ("question,label,caption\nWhy?,a,b\n", {}, "each of its columns .*label.*caption"),
        ("question,Question,answer\na,b,c\n", {}, "two columns are called `question`"),
        ("question,answer\nWhy,then?,So.\n", {}, "row 2: it has 3 cells"),
        ('question,answer\n"Why?,So.\nHow?,So.\n', {}, "row 2: a double quote"),
        ("question,answer,scan\nWhy?,So.,a.png\n", {}, "`scan` would be ignored"),
        ("question,answer\n", {}, "no examples"),
        ("question,answer\nK\xf6ln?,Ja\n".encode("cp1252"), {}, "CSV UTF-8"),
        (CLEAN, {"columns": "response=total"}, "no column `total`"),
        (CLEAN, {"columns": "q=prompt"}, "a role and then its column"),
        (CLEAN, {"prompt": "So?"}, "`--prompt` gives another"),
        (CLEAN, {"split": "test"}, "no split"),
    ],
)
def test_what_is_ambiguous_is_named(text, options, cause):
    with pytest.raises(InputError, match=cause):
        read(text, **options)


def test_media_of_any_modality_and_none():
    write_video("c.mp4", 3, 3)
    examples = read("file,question,answer\na.png,So?,1\nc.mp4,So?,2\n,So?,3\n")
    assert [example["messages"][0]["content"][0]["type"] for example in examples] == ["image", "video", "text"]


def test_a_later_record_keeps_media_under_a_usual_key():
    records = [{"photo": "a.png", "question": "Code, please?", "answer": "007"}] * 60
    assert read_dataset([*records, TABLE.iloc[1].to_dict()])[-2:] == expected()


def test_several_right_answers(minicpm):
    [example] = read("question,answers\nWho?,\"['Al', 'Bo', 'Bo']\"\n")
    assert (example["messages"][1], references_of(example)) == (reply("Bo"), ["Bo", "Al"])
    collate = ChatCollator(minicpm.processor)
    assert collate([example])["labels"].equal(collate([{"messages": example["messages"]}])["labels"])


def test_options_go_into_the_question():
    [lettered] = read("question,A,B,answer\nWhich?,cat,dog,b\n")
    [listed] = read_dataset([{"question": "Which?", "choices": ["cat", "dog"], "answer": "Dog"}])
    assert lettered == listed
    assert listed["messages"] == [user("Which?\nA. cat\nB. dog\nAnswer with the letter."), reply("B")]
    with pytest.raises(InputError, match="from 0 or from 1"):
        read_dataset([{"question": "How many?", "choices": ["1", "2"], "answer": 1}])


def stored():
    """`TABLE` with its images inside, and its answers as class labels."""
    rows = {"image": [{"bytes": Path(name).read_bytes()} for name in TABLE.image], "label": [1, 0]}
    table = datasets.Dataset.from_dict(rows | {"question": list(TABLE.question)})
    return table.cast_column("image", datasets.Image()).cast_column("label", datasets.ClassLabel(names=["NA", "007"]))


def test_embedded_media_and_joined_sources(minicpm):
    stored().to_parquet("t[1].parquet")
    datasets.DatasetDict(train=stored().select([1]), test=stored()).save_to_disk("saved")
    collate = ChatCollator(minicpm.processor)
    actual, wanted = collate(read_dataset(["t[1].parquet", "saved:test", stored(), TABLE])[:]), collate(expected() * 4)
    assert all(actual[name].equal(wanted[name]) for name in wanted)
    with pytest.raises(InputError, match=r"several splits.*saved:train"):
        read_dataset("saved")


def test_folders():
    for split, name, label in (("train", "a.png", "007"), ("train", "b.png", "NA"), ("test", "a.png", "x")):
        Path("classes", split, label).mkdir(parents=True)
        Path("classes", split, label, name).write_bytes(Path(name).read_bytes())
    labelled = [("classes/train/007/a.png", "So?", "007"), ("classes/train/NA/b.png", "So?", "NA")]
    assert list(read_dataset("classes", split="train", prompt="So?")) == expected(labelled)
    Path("classes/train/metadata.csv").write_text("file_name,text\n007/a.png,007\nNA/b.png,NA\n")
    assert list(read_dataset("classes/train", prompt="So?")) == expected(labelled)
    assert list(read_dataset("classes:train", prompt="So?")) == expected(labelled)


@pytest.mark.slow
def test_a_dataset_on_the_hub(tmp_path):
    stored().to_parquet("t.parquet")
    stored().select([1]).to_parquet("one.parquet")
    script = (
        "import json, polyvlm; names = ['me/stored:test', 'me/listed'];"
        "print(json.dumps([one['messages'][1] for one in polyvlm.read_dataset(names)]))"
    )
    with serving() as hub:
        hub.add(
            "me/stored",
            {"train.parquet": Path("one.parquet").read_bytes(), "test.parquet": Path("t.parquet").read_bytes()},
        )
        images = {name: Path(name).read_bytes() for name in TABLE.image}
        hub.add("me/listed", images | {"metadata.csv": CLEAN.replace("image", "file_name").encode()})
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        result = subprocess.run(
            [sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [reply("007"), reply("NA")] * 2
