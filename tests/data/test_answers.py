"""Several right answers, class labels, and what the answers to multiple-choice questions are."""

import json
import pickle

import datasets
import pytest

from polyvlm import ChatCollator, InputError, read_dataset
from polyvlm.data.dataset import Examples
from polyvlm.data.layouts import references_of

from .common import replies, texts, write

ANIMALS, NUMBERS, VITAMINS = ["cat", "dog", "owl"], ["2", "3", "1"], ["C", "D", "A"]


def quiz(*rows):
    return [{"question": "Which?", "choices": choices, "answer": answer} for choices, answer in rows]


@pytest.mark.parametrize(
    ("rows", "letters"),
    [
        ([(ANIMALS, "b"), (ANIMALS, "(C)"), (VITAMINS, "C")], "BCC"),
        ([(ANIMALS, "Dog"), (VITAMINS, "C"), (NUMBERS, 1)], "BAC"),
        ([(ANIMALS, 0), (NUMBERS, 1)], "AB"),
        ([(NUMBERS, "1"), (ANIMALS, "0")], "BA"),
        ([(ANIMALS, 3.0), (NUMBERS, 1.0)], "CA"),
        ([(ANIMALS, "A"), (ANIMALS, "owl")], "AC"),
        ([({"text": ANIMALS, "label": list("ABC")}, "C"), ({"A": "cat", "B": "dog"}, "B")], "CB"),
    ],
)
def test_one_reading_holds_for_the_whole_column(rows, letters):
    assert replies(quiz(*rows)) == list(letters)


@pytest.mark.parametrize(
    ("rows", "settled"),
    [
        ([(ANIMALS, 1), (ANIMALS, 2)], {"index0": "BC", "index1": "AB"}),
        ([(NUMBERS, "1")], {"text": "C", "index0": "B", "index1": "A"}),
        ([(VITAMINS, "C")], {"letter": "C", "text": "A"}),
    ],
)
def test_two_readings_are_settled_by_a_flag(rows, settled):
    with pytest.raises(InputError, match="^the dataset: .*" + ".*".join(f"--answer-format {name}" for name in settled)):
        read_dataset(quiz(*rows))
    assert {name: "".join(replies(quiz(*rows), answer_format=name)) for name in settled} == settled


def test_a_wrong_answer_makes_its_own_row_bad_and_decides_nothing():
    with pytest.raises(InputError, match=r"^example 2: its answer 'cow' names no single option"):
        read_dataset(quiz((ANIMALS, "cat"), (ANIMALS, "dog"), (ANIMALS, "cow")))
    with pytest.raises(InputError, match=r"index0.*index1"):
        read_dataset(quiz(*((ANIMALS, index) for index in (0, 1, 2, 2, 3))))


def test_shards_are_decided_together():
    for number, answer in enumerate((1, 0)):
        write(json.dumps(quiz((ANIMALS, answer))), f"repo/data/train-0000{number}-of-00002.json")
    assert replies("repo") == ["B", "A"]


def test_the_question_does_not_depend_on_the_answer():
    row = {"question": "A solid or a liquid?", "choices": ["solid", "liquid"], "hint": "", "solution": "It is hard."}
    asked = "A solid or a liquid?\nA. solid\nB. liquid\nAnswer with the letter."
    for answer in (0, "solid", "A"):
        assert texts(read_dataset([row | {"answer": answer}])[0]) == [asked, "A"]
    assert texts(Examples([row | {"answer": 1}], purpose="predict")[0]) == [asked]


def test_the_letter_and_the_text_are_right_unless_the_text_is_a_letter():
    lettered = {"question": "How many?\n(A) 3\n(B) 4", "choices": ["3", "4"], "answer": "4"}
    bars, vitamin, free = read_dataset([lettered, *quiz((VITAMINS, "D"), ([], "Seven"))])
    assert texts(bars)[0] == lettered["question"]
    assert list(map(references_of, (bars, vitamin, free))) == [["B", "4"], ["B"], ["Seven"]]


@pytest.mark.parametrize("names", ["A,B", "option_a,option_b", "Choice 1,Choice 2", "a,b,c,d"])
def test_a_column_for_each_option(names):
    table = write(f"question,answer,{names}\nWhich?,b,cat,dog\n")
    assert texts(read_dataset(table)[0]) == ["Which?\nA. cat\nB. dog\nAnswer with the letter.", "B"]


def test_columns_called_a_and_b_are_no_options_unless_they_are_named():
    assert texts(read_dataset(write("question,a,b,answer\nHow many?,5,2,5\n"))[0]) == ["How many?", "5"]
    with pytest.raises(InputError, match="--columns choices=a,choices=b"):
        read_dataset(write("question,a,b,answer\nWhich?,cat,dog,b\n"))
    assert replies("t.csv", columns="choices=a,choices=b") == ["B"]


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("answers", "['Al', 'Bo', 'Bo']"),
        ("answers", "['Al' 'Bo'\n 'Bo']"),
        ("answers", [{"answer": text, "answer_id": 1} for text in ("Al", "Bo", "Bo")]),
        ("answers", {"text": ["Al", "Bo", "Bo"], "answer_start": [0, 3, 3]}),
        ("caption", ["Bo", "Al"]),
        ("sentences", [{"raw": "Bo", "tokens": ["bo"]}, {"raw": "Al", "tokens": ["al"]}]),
    ],
    ids=str,
)
def test_several_right_answers(column, cell, minicpm):
    [example] = read_dataset([{"question": "Who?", column: cell}])
    assert (texts(example)[1], references_of(example)) == ("Bo", ["Bo", "Al"])
    collate = ChatCollator(minicpm.processor)
    assert collate([example])["labels"].equal(collate([{"messages": example["messages"]}])["labels"])


def test_options_as_numpy_prints_them():
    table = write('question,choices,answer\nWhich?,"[\'a cat\' ""Al\'s dog""]",A\nWhich?,[ 5 10 -3],C\n')
    assert [texts(example)[0].splitlines()[1:-1] for example in read_dataset(table)] == [
        ["A. a cat", "B. Al's dog"],
        ["A. 5", "B. 10", "C. -3"],
    ]


def test_a_list_of_numbers_is_one_answer_in_training_and_in_scoring():
    for purpose in ("train", "eval"):
        assert references_of(Examples([{"question": "Where?", "answer": [1, 2]}], purpose=purpose)[0]) == ["[1, 2]"]


def test_an_object_is_learned_as_json_even_with_a_key_that_messages_have():
    assert replies([{"question": "Who wrote?", "answer": {"from": "Al"}}]) == ['{"from": "Al"}']


def test_class_labels_in_lists():
    table = datasets.Dataset.from_dict({"question": ["What?"] * 2, "pets": [[1], [0, 2]]})
    examples = Examples(
        table.cast_column("pets", datasets.List(datasets.ClassLabel(names=ANIMALS))), None, "response=pets"
    )
    examples = pickle.loads(pickle.dumps(examples))
    assert [texts(example)[1] for example in examples] == list(map(examples.class_of, (0, 1))) == ["dog", "cat, owl"]
    assert Examples([{"question": "What?", "answer": "dog"}]).class_of(0) is None


def test_class_labels_inside_objects():
    kinds = datasets.List({"kind": datasets.ClassLabel(names=ANIMALS), "x": datasets.Value("int64")})
    table = datasets.Dataset.from_dict({"question": ["What?"], "answer": [[{"kind": 1, "x": 1}]]})
    assert replies(table.cast_column("answer", kinds)) == ['[{"kind": "dog", "x": 1}]']


@pytest.mark.parametrize("name", ["train.csv", "metadata.csv"])
def test_class_labels_that_a_card_declares(name):
    label = {"name": "label", "dtype": {"class_label": {"names": {"0": "cat", "1": "dog"}}}}
    write(f"---\n{json.dumps({'dataset_info': {'features': [label]}})}\n---\n", "repo/README.md")
    write("question,label\nWhat?,1\nWhat?,cat\n", f"repo/{name}")
    assert replies("repo") == ["dog", "cat"]
    write("question,label\nWhat?,2\n", f"repo/{name}")
    with pytest.raises(InputError, match="row 2: its `label` is 2, which is not a class"):
        read_dataset("repo")
