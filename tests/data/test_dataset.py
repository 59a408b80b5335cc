"""`read_dataset`: the layouts, and examples that are ambiguous or broken."""

import base64
import json
import shutil
import unicodedata

import datasets
import pytest
import torch
from PIL import Image

from polyvlm import ChatCollator, InputError, read_dataset

from ..helpers import pil_image, reply, user
from ..training.runs import chat

LAYOUTS = {
    "swift.jsonl": 5,
    "sharegpt.json": 5,
    "llava.json": 4,
    "minicpm.json": 3,
    "openai.jsonl": 3,
    "trl.jsonl": 3,
    "transformers.jsonl": 5,
}
EMPTY = {"type": "image"}


@pytest.fixture(autouse=True)
def files(_in_a_folder, tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("a.png", "b.png", "sub/c.png", "v.mp4", "s.wav"):
        (tmp_path / name).write_text("Reading a dataset opens no media.")


def sharegpt(question, **columns):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "Yes."}], **columns}


def minicpm(question, **columns):
    return {"conversations": chat(question)["messages"], **columns}


def assert_same_batch(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_batch_of_the_reference(name, as_table, shared, checkpoints, monkeypatch, tmp_path):
    folder, collator = shared / "datasets", ChatCollator(checkpoints("qwen2.5-omni").processor)
    if as_table:
        table = datasets.Dataset.from_json(str(folder / name), cache_dir=str(tmp_path))
        examples = read_dataset(table, media_root=folder)
    else:
        examples = read_dataset(folder / name)
    batch = collator(examples)
    monkeypatch.chdir(folder)
    reference = [json.loads(line) for line in (folder / "transformers.jsonl").read_text("utf-8").splitlines()]
    assert_same_batch(batch, collator(reference[: LAYOUTS[name]]))


@pytest.mark.parametrize(
    ("record", "content"),
    [
        (chat("A\n<image>\nB", images=["a.png"]), ["A", "a.png", "B"]),
        (chat("<image>\n\nB", image="a.png"), ["a.png", "\nB"]),
        (chat("<image>\r\n<image>\r\nB", images=["b.png", "a.png"]), ["b.png", "a.png", "B"]),
        (
            chat("<audio> <video><image>", audio="s.wav", videos="v.mp4", image="a.png"),
            ["s.wav", " ", "v.mp4", "a.png"],
        ),
        (chat("<image>", images=["sub\\c.png"], image=None, video="", audios=[]), ["sub/c.png"]),
        (chat([{"type": "text", "text": "<image> is a tag"}]), ["<image> is a tag"]),
        (chat([{"type": "text", "text": "<image>B"}], images=["a.png"]), ["a.png", "B"]),
        (chat([EMPTY, "<image>"], image="a.png"), ["a.png", "<image>"]),
        (chat([EMPTY | {"index": 1}, EMPTY | {"index": 0}], images=["a.png", "b.png"]), ["b.png", "a.png"]),
        (chat([{"type": "Image_URL", "image_url": "a.png"}]), ["a.png"]),
        (sharegpt("B\n<image>", video="v.mp4"), ["B", "v.mp4"]),
        (sharegpt("<video><image>", video="v.mp4", image="a.png"), ["v.mp4", "a.png"]),
        (minicpm("B", image="a.png"), ["a.png", "B"]),
        (minicpm("<image_01><image_00>", image={"<image_00>": "a.png", "<image_01>": "b.png"}), ["b.png", "a.png"]),
        ({"prompt": "B", "completion": "Yes.", "images": ["a.png", "b.png"]}, ["a.png", "b.png", "B"]),
        ({"Conversations": [{"From": " Human", "Value": "B"}, {"from": "GPT", "value": "Yes."}]}, ["B"]),
        (chat(unicodedata.normalize("NFD", "Où?")), ["Où?"]),
    ],
    ids=str,
)
def test_media_goes_where_its_tag_stands(record, content, tmp_path):
    kinds = {".png": "image", ".mp4": "video", ".wav": "audio"}
    parts = [{"type": kinds[p[-4:]], "path": str(tmp_path / p)} if p[-4:] in kinds else p for p in content]
    assert list(read_dataset([record])) == [{"messages": [user(*parts), reply("Yes.")]}]


def test_a_tag_in_a_reply_is_text():
    assert read_dataset([chat("Which tag?", "<video>")])[0]["messages"][1] == reply("<video>")


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": "0"}, {"weight": 0.0}, {"loss": False}], ids=str)
def test_replies_that_are_not_learned(mark):
    expected = [user("A"), reply("B", weight=0), user("C"), reply("D")]
    assert read_dataset([{"messages": [user("A"), reply("B", **mark), *expected[2:]]}])[0]["messages"] == expected


def test_only_the_completion_is_learned():
    [example] = read_dataset([{"prompt": [user("A"), reply("B"), user("C")], "completion": [reply("D")]}])
    assert example["messages"] == [user("A"), reply("B", weight=0), user("C"), reply("D")]


def test_tools_and_options_are_kept(tmp_path):
    tools, calls = [{"name": "look"}], [{"function": {"name": "look", "arguments": {}}}]
    clip = {"type": "video", "video": ["a.png", "b.png"], "audio_track": "s.wav", "fps": 2}
    messages = [user(clip), {"role": "assistant", "content": None, "tool_calls": calls}]
    options = {"enable_thinking": True}
    [example] = read_dataset([{"messages": messages, "tools": json.dumps(tools), "chat_template_kwargs": options}])
    clip |= {"video": [str(tmp_path / "a.png"), str(tmp_path / "b.png")], "audio_track": str(tmp_path / "s.wav")}
    expected = [user(clip), reply("", tool_calls=calls)]
    assert example == {"messages": expected, "tools": tools, "chat_template_kwargs": options}


def test_paths_start_at_the_file_or_the_media_root(tmp_path):
    (tmp_path / "sub/examples.json").write_text(json.dumps(chat("<image>", image="c.png")))
    shutil.copy("a.png", "c.png")
    for root, expected in ((None, "sub/c.png"), (".", "c.png")):
        [example] = read_dataset("sub/examples.json", root)
        assert example["messages"][0]["content"] == [{"type": "image", "path": str(tmp_path / expected)}]


@pytest.mark.parametrize(("on_disk", "written"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_in_a_file_name(on_disk, written, tmp_path):
    path = shutil.copy("a.png", tmp_path / unicodedata.normalize(on_disk, "é.png"))
    [example] = read_dataset([chat("<image>", image=unicodedata.normalize(written, "é.png"))])
    assert path.samefile(example["messages"][0]["content"][0]["path"])


def test_images_inside_the_data_are_opened_only_when_used(onevision, tmp_path, monkeypatch):
    pil_image(40, 30).save("a.png")
    collator, content = ChatCollator(onevision.processor), (tmp_path / "a.png").read_bytes()
    stored = ["a.png", pil_image(40, 30)]
    table = datasets.Dataset.from_list([{"prompt": "B", "completion": "Yes."}] * 2)
    table = table.add_column("images", [[datasets.Image().encode_example(one)] for one in stored])
    table = table.cast_column("images", datasets.List(datasets.Image()))
    inline = [chat("<image>B", image=one) for one in (base64.b64encode(content).decode(), pil_image(40, 30))]
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        sets = read_dataset(table), read_dataset(inline)
    for examples in sets:
        assert_same_batch(collator(examples), collator(read_dataset([chat("<image>B", image="a.png")] * 2)))
    assert isinstance(table[0]["images"][0], Image.Image)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat("<image>", images=["gone.png"]), "'gone.png': there is no such file"),
        (chat("<video>", videos=[["a.png", "gone.png"]]), "frame 'gone.png'"),
        (chat("<video>", video="sub"), "it is a folder"),
        (chat("<image>", images=[None]), "given as None"),
        (chat("<image><image>", images=["a.png"]), "2 <image> tag.* 1 file"),
        (chat("<image>", images=["a.png", "b.png"]), "1 <image> tag.* 2 file"),
        (chat("No tag", images=["a.png"]), "0 <image> tag.* 1 file"),
        (sharegpt("No tag", image="a.png"), "0 <image> tag.* 1 file"),
        (chat("<audio>"), "1 <audio> tag.* 0 file"),
        (chat([EMPTY]), "1 <image> tag.* 0 file"),
        (chat("<image>", videos=["v.mp4"]), "1 <image> tag.* 0 file"),
        (minicpm("<image_01>", image={"<image_00>": "a.png"}), "<image_01>.*<image_00>"),
        ({"messages": [user("A")]}, "no reply to learn"),
        ({"messages": [user("A"), reply("B", weight=0)]}, "no reply to learn"),
        (chat("A", " "), "message 1 is empty"),
        (chat(""), "message 0 is empty"),
        (chat("A", None), "message 1: it has no `content`"),
        (chat("A", True), "message 1: its `content` is a bool"),
        (chat("\ud83d"), "lone surrogate"),
        ({"messages": [user("A"), reply("B", weight=0.5)]}, "`weight` is 0.5"),
        ({"messages": [{"role": "customer", "content": "A"}]}, "role is 'customer'"),
        ({"messages": [{"role": "user", "from": "gpt"}]}, "both `role` and `from`"),
        ({"messages": ["A"]}, "message 0: a message must be an object"),
        ({"messages": "A"}, "`messages` is a str"),
        ({"system": "A", "messages": [{"role": "system", "content": "B"}]}, "both `system` and a system message"),
        ({"text": "A", "answer": "B"}, "no conversation, no question and no media"),
        (chat("A", tools="[oops"), "`tools` is not valid JSON"),
        (7, "an example must be an object"),
    ],
    ids=ascii,
)
def test_a_bad_example_is_named_with_its_cause(record, cause, tmp_path):
    (tmp_path / "examples.jsonl").write_text(f"{json.dumps(chat('Fine'))}\n\n{json.dumps(record)}\n")
    with pytest.raises(InputError, match=f"^examples.jsonl, line 3: .*{cause}"):
        read_dataset("examples.jsonl")


def test_one_error_lists_the_bad_examples():
    with pytest.raises(
        InputError, match=r"(?s)^25 of 50 examples are bad:\nexample 1: .*\nexample 39: .*\n... and 5 more.$"
    ):
        read_dataset([chat("Fine"), chat("<image>")] * 25)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gone.json"], "gone.json cannot be read"),
        (["sub"], "sub: none of its columns .* the question"),
        ([[]], "no examples"),
        ([[chat("A")], "gone"], "media root .* is not a folder"),
        ([datasets.DatasetDict()], "one `datasets.Dataset`"),
        ([iter([])], "not streamed"),
    ],
    ids=["missing", "folder", "empty", "root", "splits", "stream"],
)
def test_what_is_no_dataset(arguments, cause):
    with pytest.raises(InputError, match=cause):
        read_dataset(*arguments)


def test_no_break_spaces_are_kept_and_named():
    with pytest.warns(UserWarning, match="no-break spaces.*example 1"):
        examples = read_dataset([chat("A"), chat("10\xa0km")])
    assert examples[-1]["messages"][0] == user("10\xa0km")
