"""What an example holds besides its conversation is used, or refused by its name."""

import base64
import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

from polyvlm import ChatCollator, InputError, read_dataset

from ..helpers import assert_close, pil_image, reply, user
from ..training.runs import chat

IMAGE = {"type": "image", "path": "a.png"}


@pytest.fixture(autouse=True)
def files(_in_a_folder):
    for name in ("a.png", "b.png", "no-extension"):
        pil_image(40, 30).save(name, "PNG")
    Path("s.wav").write_text("Reading a dataset opens no media.")


def messages_of(*records):
    """The messages of each record, with paths as they were written."""
    text = json.dumps([example["messages"] for example in read_dataset(list(records))])
    return json.loads(text.replace(json.dumps(f"{Path.cwd()}/")[1:-1], ""))


def asked(**fields):
    return {"messages": [{"role": "user", "content": "A", **fields}, reply("B")]}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "A", "input": "", "output": "B"}, [user("A"), reply("B")]),
        ({"instruction": "A", "input": "x", "output": "B"}, [user("A\nx"), reply("B")]),
        ({"Query": "A", "Response": "B", "images": ["a.png"]}, [user(IMAGE, "A"), reply("B")]),
        ({"question": "A", "answer": 7, "id": 3, "source": "a survey"}, [user("A"), reply("7")]),
        (chat("A", 0.5), [user("A"), reply("0.5")]),
        (chat("A", "B", image=float("nan")), [user("A"), reply("B")]),
        (asked(images=["a.png"]), [user(IMAGE, "A"), reply("B")]),
        (chat("<img>a.png</img>A", "B"), [user(IMAGE, "A"), reply("B")]),
        (chat("<image>A", "B", image="a.png", file_name="./a.png"), [user(IMAGE, "A"), reply("B")]),
        (chat("A", "B", _thumbnail="a.png"), [user("A"), reply("B")]),
        (chat("A", "B", system_prompt="S"), [user("S") | {"role": "system"}, user("A"), reply("B")]),
        ({"query": "A", "response": "B", "history": [["x", "y"]]}, [user("x"), reply("y"), user("A"), reply("B")]),
        (chat("A", "B", chat_history=[user("x"), reply("y")]), [user("x"), reply("y"), user("A"), reply("B")]),
        ({"prompt": "A", "completion": "B", "label": True}, [user("A"), reply("B")]),
    ],
    ids=str,
)
def test_what_is_used(record, expected, onevision):
    assert messages_of(record) == [expected]
    collator = ChatCollator(onevision.processor)
    assert_close(dict(collator([record])), dict(collator([{"messages": expected}])), 0)


@pytest.mark.parametrize(
    ("record", "key"),
    [
        (chat("A", file_name="a.png"), "file_name"),
        (chat("A", Bild="gone.JPG"), "bild"),
        (chat("A", scan="no-extension"), "scan"),
        (chat("A", meta={"frames": ["https://example.com/1.jpg?size=2"]}), "meta"),
        (chat("A", blob="data:image/png;base64,AAAA"), "blob"),
        (chat("<image>", image="a.png", images=["b.png"]), "images"),
        (chat("Look", image_path="a.png"), "image_path"),
        (chat("A", conversations=[{"from": "human", "value": "B"}]), "conversations"),
        (chat("<image>Find <ref-object>", "<bbox>", image="a.png", objects={"bbox": [[1, 2, 3, 4]]}), "objects"),
        ({"query": "Find it", "response": "<bbox>", "objects": {"bbox": [[1, 2, 3, 4]]}}, "objects"),
        (chat("<image>A", image="a.png", audio_path="s.wav"), "audio_path"),
        (chat("<image>A", image="a.png", second="b.png"), "second"),
        (asked(attachment="a.png"), "attachment"),
        (chat([{"type": "text", "text": "A", "file": "a.png"}]), "file"),
        ({"question": "A", "choices": "x or y", "answer": "x"}, "choices"),
        (chat("A", label=False), "label"),
        ({"instruction": "A", "output": "B", "kto_tag": False}, "kto_tag"),
        ({"prompt": "A", "completion": "B", "label": False}, "label"),
        (chat("A", train=False), "train"),
        (chat("A", loss_scale=0), "loss_scale"),
        ({"messages": [user("A"), reply("B", loss_scale=0.5)]}, "loss_scale"),
    ],
    ids=str,
)
def test_what_is_refused(record, key, onevision):
    for read in (read_dataset, ChatCollator(onevision.processor)):
        with pytest.raises(InputError, match=f"[`']{key}[`']"):
            read([record])


def test_stored_content_under_another_key_is_refused():
    content = Path("a.png").read_bytes()
    for value in (content, base64.b64encode(content).decode(), pil_image(4, 4), {"bytes": content, "path": None}):
        with pytest.raises(InputError, match="`payload` would be ignored, and holds the image"):
            read_dataset([chat("A", payload=value)])


def test_the_processor_takes_or_refuses_media_beside_the_content(onevision):
    question, expected = {"role": "user", "content": "A"}, dict(onevision.inputs([user(IMAGE, "A")]))
    assert_close(dict(onevision.inputs([question | {"images": ["a.png"]}])), expected, 0)
    with pytest.raises(InputError, match="`photo` would be ignored"):
        onevision.inputs([question | {"photo": "a.png"}])


@pytest.mark.parametrize("mark", [{"loss": False}, {"train": "False"}, {"label": False}, {"loss_scale": 0}], ids=str)
@pytest.mark.parametrize("media", [{}, {"images": ["a.png"]}], ids=["text", "image"])
def test_a_reply_that_is_marked_as_bad_gets_no_labels(onevision, mark, media):
    question = {"role": "user", "content": "<image>A" if media else "A"}
    record = {"messages": [question, reply("Wrong", **mark), user("Again"), reply("Right")], **media}
    for examples in ([record], read_dataset([record])):
        labels = ChatCollator(onevision.processor)(examples)["labels"]
        assert onevision.processor.decode(labels[labels != -100]) == "Right<|im_end|>"


def test_wrapped_gzipped_and_tabular_data():
    records = [{"query": "A", "response": "B", "image": "a.png"}, {"query": "C", "response": "D"}]
    Path("wrapped.json").write_text(json.dumps({"version": 2, "data": records}, indent=1))
    Path("data.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    Path("nan.jsonl").write_text("\n".join(map(json.dumps, pd.DataFrame(records).to_dict("records"))))
    for source in ("wrapped.json", "data.jsonl.gz", "nan.jsonl", pd.DataFrame(records)):
        assert list(read_dataset(source)) == list(read_dataset(records))


def test_a_number_is_learned_as_it_is_written():
    Path("data.jsonl").write_text('{"prompt": "Price?", "completion": 1.50}')
    assert read_dataset("data.jsonl")[0]["messages"][1] == reply("1.50")


def test_a_key_reaches_no_terminal_as_an_escape():
    with pytest.raises(InputError) as refusal:
        read_dataset([chat("A", **{"x\x1b[2j": "a.png"})])
    assert r"`x\x1b[2j`" in str(refusal.value)
