import jiwer
import numpy as np
import pytest
from sklearn.metrics import f1_score

from polyvlm import InputError, evaluate
from polyvlm.evaluation.metrics import Score, paired_interval
from polyvlm.inference.predict import Prediction

RECEIPT = '{"shop": "Ace", "items": [{"price": 1.50}, {"price": 2}], "paid": true}'


@pytest.mark.parametrize(
    ("metric", "reply", "reference", "expected"),
    [
        ("exact", " The  Eiffel tower.", "eiffel Tower", 1),
        ("exact", "<think>Rome?</think>\nParis", ["Lyon", "Paris"], 1),
        ("exact", "Ko\u0308ln", "K\xf6ln", 1),
        ("exact", "It is Paris", "Paris", 0),
        *(
            ("exact", *pair, 0)
            for pair in [("1.5", "15"), ("-5", "5"), (".5", "5"), ("7", "007"), ("", "A"), ("", "?")]
        ),
        *(("choice", reply, "B", 1) for reply in ["b", "(B)", "B. A cat", "**B**", "Answer: B", "Option B fits."]),
        *(("choice", reply, "B", 1) for reply in ["A dog? No, the answer is B.", "the answer is b", "It is B."]),
        *(("choice", reply, "A", 0) for reply in ["A cat", "The answer is A cat", "(A) or (B)", "Answer: a dog", ""]),
        ("choice", "Vitamin C", ["C", "Iron"], 0),
        ("choice", "iron.", ["C", "Iron"], 1),
        ("choice", "C", "C. Iron", 1),
        ("anls", "Helo", "hello", 0.8),
        ("anls", "abxy", "abcd", 0),
        ("anls", "abcx", ["z", "abcd"], 0.75),
        ("wer", "the cat\nsat down", "The cat sat", 2 / 3),
        ("wer", "", "a b", 1),
        ("wer", "a b", ["x y z", "a c"], 0.5),
        ("cer", "kitten", "sitting", 3 / 7),
        (
            "json_fields",
            '```json\n{"paid": true, "items": [{"price": 1.5}, {"price": 2.0}], "x": 0}\n```',
            RECEIPT,
            0.75,
        ),
        ("json_fields", '{"shop": "ace", "items": [{"price": "1.50"}], "paid": 1}', RECEIPT, 0),
        ("json_fields", RECEIPT[:-1], RECEIPT, 0),
        ("json_fields", '{"b": []}', '{"a": null, "b": []}', 0.5),
    ],
)
def test_one_reply(metric, reply, reference, expected):
    assert evaluate([reply], [reference], [metric]) == {metric: pytest.approx(expected)}


def test_error_rates_are_over_the_whole_dataset():
    replies, references = ["no", "One, two three four."], ["yes", "one two three four"]
    expected = {"wer": jiwer.wer(references, replies), "cer": jiwer.cer(references, replies), "exact": 0.5}
    assert evaluate(map(Prediction, replies), references, list(expected)) == pytest.approx(expected)
    assert evaluate(replies, references, "wer", normalize=True) == {"wer": 0.2}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((["a"], ["a", "b"], "exact"), "1 predictions for 2"),
        (([], [], "exact"), "0 predictions"),
        (("ab", "ab", "exact"), "a list"),
        ((["a"], ["a"], "bleu"), "Choose among exact"),
        (([Prediction(error="gone")], ["a"], "exact"), "example 0: .*gone"),
        ((["1"], [1], "exact"), "Give a text"),
        ((["a"], [[]], "exact"), "no reference"),
        ((["{}"], ["{'a': 1}"], "json_fields"), "not JSON"),
    ],
)
def test_what_cannot_be_scored(arguments, cause):
    with pytest.raises(InputError, match=cause):
        evaluate(*arguments)


def test_the_interval_is_paired_and_as_wide_as_theory_says():
    base = np.random.default_rng(0).random(400)
    gain = np.arange(400) % 2 * 0.1  # Its mean has the standard error 0.05 / 20.
    interval = paired_interval(list(map(Score, base)), list(map(Score, base + gain)))
    assert interval == pytest.approx((0.05 - 1.96 * 0.0025, 0.05 + 1.96 * 0.0025), abs=3e-4)


def test_macro_f1_is_scikit_learns_over_the_classes_of_the_references():
    random = np.random.default_rng(0)
    references = random.choice(list("abcde"), 200, p=[0.6, 0.2, 0.1, 0.08, 0.02]).tolist()
    replies = [
        text if random.random() < 0.6 and text != "e" else str(random.choice(list("abcdx"))) for text in references
    ]
    expected = f1_score(references, replies, labels=list("abcde"), average="macro")
    assert evaluate([f"{text.upper()}." for text in replies], references, "f1") == {"f1": pytest.approx(expected)}


def test_choices_that_differ_only_in_case_stay_apart():
    assert evaluate(["a", "A", "b."], ["A", "A", "B"], "exact") == {"exact": 1}
    scores = evaluate(["a", "A", "b."], ["A", "A", "B"], "exact,f1", choices=["a", "A", "B"])
    assert scores == pytest.approx({"exact": 2 / 3, "f1": (2 / 3 + 1) / 2})


def test_normalize_lets_a_fields_text_differ_in_case_and_punctuation_only():
    replies = ['{"shop": "ace ltd", "total": "8.2", "date": ""}']
    references = ['{"shop": "ACE, LTD.", "total": "8.20", "date": null}']
    assert evaluate(replies, references, "json_fields") == {"json_fields": 0}
    assert evaluate(replies, references, "json_fields", normalize=True) == {"json_fields": 1 / 3}
