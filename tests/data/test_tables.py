import csv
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

from ..helpers import pil_image, reply, user, write_video
from ..hub_upload.hub import serving

CLEAN = 'image,question,answer\na.png,"Code, please?",007\nb.png,"Two\nlines; ""so""?",NA\n'
ROWS = [("a.png", "Code, please?", "007"), ("b.png", 'Two\nlines; "so"?', "NA")]
TABLE = pandas.DataFrame(ROWS, columns=["image", "question", "answer"])


@pytest.fixture(autouse=True)
def _images(_in_a_folder):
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
        ("t.tsv", TABLE.to_csv(sep="\t", index=False).encode("utf-16")),
        ("t.tsv", TABLE.to_csv(sep="\t", index=False, quoting=csv.QUOTE_ALL)),
        ("t.csv", "Questions\nCategory;Retail\n" + TABLE.to_csv(sep=";", index=False)),
        ("t.csv", CLEAN.replace(",007", ", 007 ").replace("answer", "answer,Note,note")),
    ],
    ids=["clean", "windows", "semicolons", "tabs", "gzip", "title", "names", "utf-16", "quoted", "details", "spaces"],
)
def test_a_table_as_people_save_it(name, text):
    assert read(text, name) == expected()


def test_an_encoding_is_named_unless_the_file_states_its_own():
    text, messages = "question,answer\nKöln?,5 €\n", [user("Köln?"), reply("5 €")]
    for content in (text.encode("cp1252"), text.encode("utf-8-sig"), text.encode("utf-16")):
        assert read(content, encoding="cp1252") == [{"messages": messages}]


@pytest.mark.parametrize(
    "sentences",
    [
        ['"Come in and sit down.', "The kettle is on.", 'We have all day."', "It rained."],
        ['"Come in," she said.', "It rained."],
        ['"Come in."', "It rained."],
        ['"Well, come in."', 'She said "no".'],
        ["It rained.", '"Come in.'],
    ],
)
@pytest.mark.parametrize("votes", ["", "\t2"])
def test_the_quotes_of_a_tsv_file_without_quoting_are_text(sentences, votes):
    rows = [f"Repeat it.\t{sentence}{votes}\n" for sentence in ("sentence", *sentences)]
    examples = read("".join(rows).replace("Repeat it.", "question", 1), "t.tsv")
    assert [example["messages"][1] for example in examples] == list(map(reply, sentences))


def test_a_markdown_table_in_a_cell_is_not_the_header():
    table = "Here:\n| Question | Answer | Image |\n|---|---|---|\n| 1 | 2 | 3 |"
    rows = f'Hi,Hello\nWrite the table.,"{table}"\n'
    assert [example["messages"][1] for example in read("question,answer\n" + rows)] == [reply("Hello"), reply(table)]
    with pytest.raises(InputError, match=r"none of its columns \['q', 'r'\]"):
        read("q,r\n" + rows)


@pytest.mark.parametrize("url", ["https://me:secret@example.com/t.csv?key=secret", "s3://me:secret@bucket/a.png"])
def test_no_error_shows_a_password(url):
    for data in (url, [{"question": "A", "answer": "B", "scan": url, "image": url.replace("https", "ftp")}]):
        with pytest.raises(InputError) as refusal:
            read_dataset(data)
        assert "secret" not in str(refusal.value)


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
        ("question,answer\nK\xf6ln?,Ja\n".encode("cp1252"), {}, "--encoding cp1252"),
        (CLEAN, {"encoding": "klingon"}, "`--encoding` is 'klingon'"),
        (CLEAN, {"pages": "first"}, "pages"),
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
