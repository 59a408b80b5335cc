import json

import pytest

from polyvlm.evaluation.baseline import best_constant, default_metric
from polyvlm.processors.core.task import Task


@pytest.mark.parametrize(
    ("task", "references", "metric"),
    [
        (Task(choices=["A", "B"]), [["A"], ["B"]], "exact"),
        (Task(), [['{"total": "1.50"}'], ['{"total": null}']], "json_fields"),
        (Task(), [["A", "a cat"], ["C", "a dog"]], "choice"),
        (Task(), [["7"], ["Paris"], ["The man on the left of the door"]], "exact"),
        (Task(), [["A dog runs along the beach at dawn."]], "cer"),
        (Task(), [["一只狗在海边奔跑"]], "cer"),
    ],
)
def test_the_default_metric(task, references, metric):
    assert default_metric(task, references) == metric


@pytest.mark.parametrize(
    ("references", "metric", "answer", "score"),
    [
        (["bad", "bad", "ok", "OK", "Ok."], "exact", "ok", 0.6),
        (["bad", "ok", "ok", "ok"], "f1", "ok", (6 / 7 + 0) / 2),
        (["a b", "a b", "a c"], "wer", "a b", 1 / 6),
        (["x y z", "a", "b", "c", "d"], "wer", "a", 6 / 7),
    ],
)
def test_the_best_constant_answer(references, metric, answer, score):
    assert best_constant([[text] for text in references], metric) == (answer, pytest.approx(score))


def test_the_constant_answer_has_the_commonest_value_of_each_field():
    rows = [("Ace", "1"), ("Ace", "2"), ("Bo", None), ("BO", None), ("bo", "3")]
    references = [[json.dumps({"shop": shop, "total": total})] for shop, total in rows]
    assert best_constant(references, "json_fields") == ('{"shop": "Ace", "total": null}', 0.4)
    assert best_constant(references, "json_fields", normalize=True) == ('{"shop": "Bo", "total": null}', 0.5)
