"""Each column gets its role once, from its name, `columns` or the task, and the result is shown."""

from pathlib import Path

import datasets
import pytest
from PIL import Image

from polyvlm import ChatCollator, InputError, read_dataset
from polyvlm.data.dataset import Examples, each_example
from polyvlm.data.layouts import question_of
from polyvlm.processors.core.task import Task

from ..helpers import reply, user
from ..training.runs import chat
from .common import replies, texts, write, write_images


@pytest.fixture(autouse=True)
def _images(_in_a_folder):
    write_images("a.png", "b.png")


def image(name="a.png"):
    return {"type": "image", "path": str(Path(name).resolve())}


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("title", "How do I open report.png"),
        ("source", "manual.pdf"),
        ("url", "https://example.com/page"),
        ("document", "A long text."),
        ("history", "smoker"),
        ("tools", "hammer"),
        ("context", "Leeds beat York."),
        ("objects", "two chairs"),
        ("image_id", "17"),
        ("mask", "1"),
        ("correct", "0"),
        ("train", "0"),
        ("weight", "0"),
        ("label", "false"),
    ],
)
def test_an_unused_column_is_named_and_makes_no_row_bad(name, cell, caplog):
    for data in (
        write(f"question,answer,{name}\nHi,Hello,{cell}\n"),
        [{"question": "Hi", "answer": "Hello", name: cell}],
    ):
        caplog.clear()
        assert texts(read_dataset(data)[0]) == ["Hi", "Hello"]
        assert f"the model does not get: {name}." in caplog.text


def test_a_column_of_media_is_refused_once_and_one_such_cell_is_not():
    with pytest.raises(InputError, match=r"^t.csv: its `scan` would be ignored, and holds the image 'a.png'[^\n]*$"):
        read_dataset(write("question,answer,scan\n" + "Hi,Hello,a.png\n" * 30))
    assert len(read_dataset("t.csv", columns="ignore=scan")) == 30
    assert len(read_dataset(write("question,answer,title\nHi,Hello,a.png\n" + "Hi,Hello,Greetings\n" * 2))) == 3


def test_a_late_key_of_a_json_file_counts():
    rows = [{"question": "Hi", "answer": "Hello"}] * 100
    assert read_dataset([*rows, rows[0] | {"photo": "a.png"}])[-1]["messages"][0] == user(image(), "Hi")
    with pytest.raises(InputError, match="`scan` would be ignored"):
        read_dataset([*rows, rows[0] | {"scan": "a.png"}])


def test_a_question_may_be_empty_but_not_missing():
    rows = [{"image": "a.png", "question": question, "answer": "x"} for question in ("", None)]
    with pytest.raises(InputError, match=r"^example 1: it has no conversation and no question"):
        read_dataset(rows)


def test_describe_shows_the_roles_and_what_is_left_out():
    table = write("ID,Photo,Question,A,B,Answer,Article,_split\n1,a.png,Which?,cat,dog,0,Text,x\n")
    assert Examples(table).describe().splitlines() == [
        "Columns of t.csv: prompt=Question, choices=A, choices=B, response=Answer, image=Photo.",
        "The answers are indices that count from 0.",
        "Columns that the model does not get: ID, Article, _split.",
    ]
    examples = Examples(table, purpose="predict")
    assert examples.describe().endswith("does not get: ID, Answer, Article, _split.")
    assert (examples.record(0)["Answer"], examples.files) == ("0", [Path("t.csv")])


def test_two_columns_of_questions():
    row = {"question": "How many?", "query": "Hint: count.\nHow many?", "answer": "2"}
    assert texts(read_dataset([row])[0]) == [row["query"], "2"]
    with pytest.raises(InputError, match="--columns prompt=NAME"):
        read_dataset([row | {"query": "Why?"}])


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Hi", "answer": "x", "response": "y"},
        {"question": "Hi", "answer": "b.png"},
        {"question": "Hi", "answers": [{"votes": 3}]},
        {"messages": [user("Hi"), reply("x", weight=0.5)], "label": False},
        {"messages": [user("Hi"), {"role": "assistant", "content": None}]},
    ],
    ids=str,
)
def test_predict_never_looks_at_the_answers(row):
    expected = {"messages": [user("Hi")]}
    assert Examples([row], purpose="predict")[0] == next(each_example([row]))[1] == expected
    assert question_of(read_dataset([row], require_reply=False)[0]) == expected["messages"]


def test_the_flags_of_a_run_also_fit_a_table_without_answers():
    examples = Examples(write("q\nHi\n"), columns="prompt=q,response=a,ignore=id", purpose="predict")
    assert texts(examples[0]) == ["Hi"]


@pytest.mark.parametrize("options", [{}, {"columns": "response=solution"}])
def test_a_column_gives_the_reply_that_a_conversation_lacks(options):
    row = {"images": ["a.png"], "messages": [{"role": "user", "content": "<image>How many?"}], "solution": 1}
    assert read_dataset([row], **options)[0]["messages"] == [user(image(), "How many?"), reply("1")]
    assert replies([chat("How many?", "I see one.", solution="1")], **options) == ["1" if options else "I see one."]


def test_the_texts_of_the_cauldron_are_a_conversation(onevision):
    turns = [
        {"user": "Shape?", "assistant": "Round.", "source": "quiz"},
        {"user": "Why?", "assistant": "So.", "source": ""},
    ]
    row = {"images": ["a.png", "b.png"], "texts": turns, "relevance_ratings": [5, 4]}
    expected = [user(image(), image("b.png"), "Shape?"), reply("Round."), user("Why?"), reply("So.")]
    datasets.Dataset.from_list([row]).to_parquet("t.parquet")
    datasets.Dataset.from_list([row]).to_csv("t.csv")
    for data in ([row], "t.parquet", "t.csv"):
        assert read_dataset(data)[0]["messages"] == expected
    collator = ChatCollator(onevision.processor)
    assert collator([row])["labels"].equal(collator([{"messages": expected}])["labels"])


def test_the_task_gives_defaults_that_the_caller_overrides():
    task, table = (
        Task(prompt="Total?", columns=["image=scan", "response=total", "prompt=q"]),
        write("scan,total,tax\na.png,5,1\n"),
    )
    examples = Examples(table, task=task)
    assert (examples[0]["messages"], examples.has_questions) == ([user(image(), "Total?"), reply("5")], False)
    assert examples.column_arguments == ["image=scan", "response=total"]
    assert texts(Examples(table, None, "response=tax", "Tax?", task=task)[0]) == ["Tax?", "1"]
    assert texts(next(each_example(iter([{"scan": "a.png"}]), task))[1]) == ["Total?"]
    for data in ([{"question": "Hi", "answer": "Yes."}], [{"q": "Hi", "total": "Yes."}], [chat("Hi")]):
        assert texts(Examples(data, task=task)[0]) == ["Hi", "Yes."]


def test_a_prompt_goes_before_a_column_of_questions_as_the_task_puts_it():
    examples = Examples([{"q": "<image>Hi", "image": "a.png", "answer": "x"}], None, "prompt=q", "Be brief.")
    assert (examples[0]["messages"][0], examples.has_questions) == (user(image(), "Be brief.\nHi"), True)


@pytest.mark.parametrize("column", ["file", "image", "document"])
@pytest.mark.parametrize("kind", ["pdf", "tif"])
def test_a_scan_is_a_document_whose_pages_can_be_chosen(column, kind, onevision):
    for colour in ("blue", "green"):
        pages = [Image.new("RGB", (30, 40), name) for name in ("red", colour)]
        pages[0].save(f"{colour}.{kind}", save_all=True, append_images=pages[1:])
    table = write(f"{column},question,answer\nblue.{kind},Total?,5\ngreen.{kind},Total?,5\n")
    collator = ChatCollator(onevision.processor)
    for pages, is_same in ((None, False), ("1", True)):
        blue, green = (collator([example])["pixel_values"] for example in read_dataset(table, pages=pages))
        assert blue.equal(green) == is_same


def test_a_text_file_in_the_column_of_files_is_refused_as_what_it_is():
    write("Dear all, this is a letter.\n" * 5, "letter.txt")
    with pytest.raises(InputError, match=r"row 2: .*text"):
        read_dataset(write("file,question,answer\nletter.txt,Who?,Me\n"))


def test_stored_pdfs_and_streamed_audio_are_not_decoded():
    write_images("a.pdf")
    stored = {"bytes": Path("a.pdf").read_bytes(), "path": "a.pdf"}
    table = datasets.Dataset.from_dict({"question": ["Hi"], "answer": ["x"], "pdf": [stored]}).cast_column(
        "pdf", datasets.Pdf()
    )
    assert read_dataset(table)[0]["messages"][0] == user({"type": "document", "document": stored["bytes"]}, "Hi")
    assert read_dataset(table, columns="ignore=pdf")[0]["messages"][0] == user("Hi")
    clips = datasets.Dataset.from_dict({"question": ["Hi"], "audio": [{"bytes": b"RIFF", "path": "a.wav"}]})
    [(_, example)] = each_example(clips.cast_column("audio", datasets.Audio()).to_iterable_dataset())
    assert example["messages"] == [user({"type": "audio", "audio": b"RIFF"}, "Hi")]
