"""Preference data: every layout gives the same pair, and what is no pair is refused."""

import json

import pytest

from polyvlm import InputError
from polyvlm.data.dataset import Examples
from polyvlm.data.pairs import complete_pair

from ..helpers import pil_image, reply, user


def turn(role, text):
    return {"role": role, "content": text}


QUESTION, GOOD, BAD = turn("user", "<image>What?"), turn("assistant", "A cat"), turn("assistant", "A dog")
TYPED, IMAGE = user({"type": "image"}, "What?"), {"images": ["a.png"]}
LAYOUTS = {
    "trl": {"prompt": [TYPED], "chosen": [reply("A cat")], "rejected": [reply("A dog")]},
    "trl texts": {"prompt": "What?", "chosen": "A cat", "rejected": "A dog"},
    "trl implicit": {"chosen": [TYPED, GOOD], "rejected": [TYPED, BAD]},
    "ultrafeedback": {
        "prompt": "What?",
        "chosen": [QUESTION, GOOD],
        "rejected": [QUESTION, BAD],
        "messages": [QUESTION, GOOD],
        "score_chosen": 9,
    },
    "alpaca": {"instruction": "<image>What?", "input": "", "chosen": "A cat", "rejected": "A dog"},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "<image>What?"}],
        "chosen": {"from": "gpt", "value": "A cat"},
        "rejected": {"from": "gpt", "value": "A dog"},
    },
    "swift": {"messages": [QUESTION, GOOD], "rejected_response": "A dog"},
    "swift messages": {"messages": [QUESTION, GOOD], "rejected_messages": [QUESTION, BAD]},
    "swift query": {"query": "<image>What?", "response": "A cat", "rejected_response": "A dog"},
}


@pytest.fixture(autouse=True)
def images(_in_a_folder):
    for seed, name in enumerate(("a.png", "b.png")):
        pil_image(8, 8, seed).save(name)


def pair(tmp_path, rejected="A dog", rejected_image="a.png"):
    sides = {"messages": ("a.png", "A cat"), "rejected_messages": (rejected_image, rejected)}
    return {
        side: [user({"type": "image", "path": str(tmp_path / name)}, "What?"), reply(text)]
        for side, (name, text) in sides.items()
    }


def read(data, **options):
    return Examples(data, purpose="dpo", **options)[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pair(layout, tmp_path):
    (tmp_path / "pairs.jsonl").write_text(json.dumps(LAYOUTS[layout] | IMAGE))
    assert read("pairs.jsonl") == complete_pair(LAYOUTS[layout] | IMAGE) == pair(tmp_path)
    assert complete_pair(pair(tmp_path)) == pair(tmp_path)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ("image,question,chosen,rejected\na.png,What?,A cat,A dog", {}),
        ("My pairs\n\nImage;Question;Chosen Answer;Rejected Answer\n;;;\na.png;What?;A cat;A dog", {}),
        ("file,chosen,rejected\na.png,A cat,A dog", {"prompt": "What?"}),
        ("image,q,good,bad\na.png,What?,A cat,A dog", {"columns": "prompt=q,chosen=good,rejected=bad"}),
        ("image,question,answer,wrong\na.png,What?,A cat,A dog", {"columns": "rejected=wrong"}),
    ],
)
def test_a_table_gives_that_pair(table, options, tmp_path):
    (tmp_path / "pairs.csv").write_text(table)
    assert read("pairs.csv", **options) == pair(tmp_path)


def test_replies_that_are_options_become_letters():
    example = read([{"question": "Which?", "choices": ["cat", "dog"], "chosen": "dog", "rejected": "A"}])
    assert [example[side][1] for side in ("messages", "rejected_messages")] == [reply("B"), reply("A")]


def test_the_rejected_side_may_have_media_of_its_own(tmp_path):
    record = {"messages": [QUESTION, GOOD], "rejected_images": ["b.png"]} | IMAGE
    assert read([record]) == pair(tmp_path, "A cat", "b.png")


def test_only_replies_from_where_the_conversations_part_are_learned():
    start = [turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "What?")]
    example = read([{"chosen": [*start, GOOD, turn("user", "Sure?"), GOOD], "rejected": [*start, BAD]}])
    weights = [[one.get("weight", 1) for one in side if one["role"] == "assistant"] for side in example.values()]
    assert weights == [[0, 1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "What?", "completion": "A cat"}, "no rejected reply"),
        ({"prompt": "What?", "chosen": "", "rejected": "A dog", "answer": "A"}, "no chosen reply"),
        ({"prompt": "What?", "chosen": "A cat", "rejected": "A cat"} | IMAGE, "are the same"),
        ({"chosen": "A cat", "rejected": "A dog"}, "no conversation"),
        ({"prompt": "Why?", "chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]} | IMAGE, "`prompt` would be"),
        ({"chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD, turn("user", "No")]} | IMAGE, "end with a reply"),
        ({"prompt": "What?", "chosen": "A", "rejected": "B", "rejected_response": "C"}, "could hold the rejected"),
        ({"prompt": "What?", "chosen": "A", "rejected": "B", "chosen_image": "b.png"} | IMAGE, "would be ignored"),
    ],
)
def test_what_is_no_pair_is_refused(record, message):
    with pytest.raises(InputError, match=message):
        read([record])


def test_supervised_training_names_the_method_for_pairs(tmp_path):
    (tmp_path / "pairs.csv").write_text("question,chosen,rejected\nWhat?,A cat,A dog")
    for data in ("pairs.csv", [LAYOUTS["trl texts"]]):
        with pytest.raises(InputError, match="--method dpo"):
            Examples(data)[0]
