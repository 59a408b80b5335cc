"""The figures for classes, fields and review, against scikit-learn and scipy."""

import numpy as np
import pytest
from scipy.stats import binomtest, bootstrap
from sklearn import metrics

from polyvlm.evaluation.classes import NO_CLASS, class_scores, confusion_matrix
from polyvlm.evaluation.fields import compare_fields, field_accuracy
from polyvlm.evaluation.metrics import paired_interval, score_reply
from polyvlm.evaluation.review import Judged, ReviewCurve


def curve_of(confidences, is_right, rows=None):
    return ReviewCurve(list(map(Judged, range(len(is_right)) if rows is None else rows, confidences, is_right)))


def test_classes_with_replies_outside_them_and_classes_that_never_occur():
    random, choices = np.random.default_rng(0), ["Cat", "Dog", "Never said", "Never seen", "Neither"]
    references = random.choice([*choices[:3], "New"], 150).tolist()
    replies = random.choice(["Cat", "Dog", "Never seen", "New", "a mess"], 150).tolist()
    confusion = confusion_matrix([(f"{a.lower()}.", [b]) for a, b in zip(replies, references, strict=True)], choices)
    labels = [*choices, "New"]
    matrix = [[confusion[name].get(reply, 0) for reply in [*labels, NO_CLASS]] for name in confusion]
    assert matrix == metrics.confusion_matrix(references, replies, labels=[*labels, "a mess"])[:-1].tolist()

    found = [[one.precision, one.recall, one.f1, one.examples] for one in class_scores(confusion).values()]
    expected = np.array(
        metrics.precision_recall_fscore_support(references, replies, labels=labels, zero_division=np.nan)
    ).T
    expected[labels.index("Never seen"), 2] = np.nan  # The macro F1 leaves it out.
    np.testing.assert_allclose(np.array(found, dtype=float), expected)


def test_the_interval_of_a_difference_in_macro_f1():
    random = np.random.default_rng(0)
    references = random.choice(3, 200, p=[0.7, 0.2, 0.1])
    sides = [np.where(random.random(200) < skill, references, 0) for skill in (0.3, 0.8)]
    base, tuned = (
        [score_reply(str(reply), [str(right)], ["f1"])["f1"] for reply, right in zip(side, references, strict=True)]
        for side in sides
    )

    def macro_f1(right, replies):
        counts = [((right == c) & (replies == c), (right == c) * 1 + (replies == c)) for c in range(3)]
        return np.mean([2 * hits.sum(-1) / both.sum(-1) for hits, both in counts], axis=0)

    def gain(right, before, after, axis):
        return macro_f1(right, after) - macro_f1(right, before)

    expected = bootstrap((references, *sides), gain, paired=True, method="percentile", rng=1).confidence_interval
    assert paired_interval(base, tuned) == pytest.approx(tuple(expected), abs=0.006)


def test_each_field_is_compared_with_the_closest_reference():
    references = ['{"a": "0", "b": "0", "c": "0", "d": "0"}', '{"a": "1.50", "b": null, "c": [1, 2], "d": null}']
    fields = compare_fields('```json\n{"a": "1.50", "b": null, "c": [1, 2, 3]}\n```', references)
    assert {name: field.is_right for name, field in fields.items()} == {"a": True, "b": True, "c": False, "d": False}
    others = [compare_fields(reply, ['{"a": "x"}']) for reply in ('{"a": "x"', '["x"]', '{"a": "X"}')]
    assert field_accuracy([fields, *others]) == {"a": 0.25, "b": 1, "c": 0, "d": 0}


@pytest.mark.parametrize("decimals", [1, 17])
def test_auroc_and_what_passes(decimals):
    random = np.random.default_rng(0)
    confidences = (random.random(300) ** 0.3).round(decimals)
    is_right = random.random(300) < confidences + 0.02
    review = curve_of(confidences, is_right).summarize(review_below=0.8)
    assert review.auroc == pytest.approx(metrics.roc_auc_score(is_right, confidences))
    assert review.checked.threshold == 0.8
    for entry in review.thresholds:
        passed = is_right[confidences >= entry.threshold]
        assert (entry.passed, entry.share, entry.accuracy) == (passed.size, passed.size / 300, passed.mean())
        assert entry.interval == pytest.approx(binomtest(passed.sum(), passed.size).proportion_ci(method="wilson"))
    precision, _, thresholds = metrics.precision_recall_curve(is_right, confidences)
    assert review.lowest.passed == (confidences >= thresholds[precision[:-1] >= 0.95].min()).sum()


@pytest.mark.parametrize(
    ("wrong", "right", "threshold"),
    [
        (0.5, 0.8765, 0.87),
        (0.87, 0.8765, 0.876),
        (0.28, 0.29, 0.29),
        (0.9999991, 0.9999992, 0.9999992),
        (0.9, 0.9, None),
    ],
)
def test_the_lowest_threshold_has_just_the_digits_that_it_needs(wrong, right, threshold):
    assert curve_of([wrong, right], [False, True]).lowest_threshold() == threshold


def test_19_of_20_reach_the_target_and_what_has_no_confidence_never_passes():
    review = curve_of([0.25] * 20 + [None] * 5, [False] + [True] * 24).summarize()
    assert (review.lowest.threshold, review.lowest.share, review.auroc) == (0.25, 0.8, 0.5)
    assert (review.thresholds[-1].passed, review.thresholds[-1].accuracy) == (0, None)
    assert curve_of([0.5], [True]).auroc() is None


def test_fields_that_are_wrong_together_count_as_one():
    is_right = np.arange(40) >= 8
    together = curve_of(np.ones(160), is_right.repeat(4), np.arange(40).repeat(4)).at(0)
    assert together.interval == pytest.approx(binomtest(32, 40).proportion_ci(method="wilson"))
