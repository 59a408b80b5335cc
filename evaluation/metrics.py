"""`polyvlm.evaluate` and its metrics.

An example's score is a fraction. A dataset's is the sum of the numerators over the sum of the denominators: the mean,
or for an error rate all errors over the length of all references.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jiwer
import numpy as np
from rapidfuzz.distance import Levenshtein

from ..inference.predict import Prediction
from ..utils.defaults import METRIC_NAMES
from ..utils.errors import InputError, located
from .answers import chosen_letter, given_letter, json_fields, plain_answer, plain_words, without_reasoning

ANLS_THRESHOLD = 0.5
RESAMPLES, CONFIDENCE = 10_000, 0.95


class Score(NamedTuple):
    numerator: float
    denominator: float = 1

    @property
    def value(self) -> float:
        return self.numerator / (self.denominator or 1)


def _exact(reply: str, reference: str) -> Score:
    return Score(plain_answer(reply) == plain_answer(reference))


def _choice(reply: str, reference: str) -> Score:
    if not (letter := given_letter(reference)):
        return _exact(reply, reference)
    return Score(chosen_letter(reply) == letter)


def _anls(reply: str, reference: str) -> Score:
    distance = Levenshtein.normalized_distance(*(" ".join(text.lower().split()) for text in (reply, reference)))
    return Score(1 - distance if distance < ANLS_THRESHOLD else 0)


def _wer(reply: str, reference: str) -> Score:
    return _errors(jiwer.process_words(" ".join(reference.split()), " ".join(reply.split())))


def _cer(reply: str, reference: str) -> Score:
    return _errors(jiwer.process_characters(reference, reply))


def _errors(counts: jiwer.WordOutput | jiwer.CharacterOutput) -> Score:
    missed = counts.substitutions + counts.deletions
    return Score(missed + counts.insertions, missed + counts.hits)


def _json_fields(reply: str, reference: str) -> Score:
    if (expected := json_fields(reference)) is None:
        raise InputError(f"its reference {reference[:60]!r} is not JSON. Correct it, or choose another metric.")
    found = json_fields(reply) or {}
    return Score(sum(path in found and found[path] == value for path, value in expected.items()) / len(expected))


METRICS: dict[str, Callable[[str, str], Score]] = dict(
    zip(METRIC_NAMES, (_exact, _choice, _anls, _wer, _cer, _json_fields), strict=True)
)
ERROR_RATES = ("wer", "cer")


def evaluate(
    predictions: Iterable[str | Prediction],
    references: Iterable[str | Sequence[str]],
    metrics: str | Iterable[str],
    *,
    normalize: bool = False,
) -> dict[str, float]:
    """Score replies against their references.

    Args:
        predictions: The replies, as texts or as `predict` gives them.
        references: For each reply the right answer, or a list of right answers, of which the closest counts.
        metrics: Any of "exact", "choice", "anls", "wer", "cer" and "json_fields".
        normalize: Let "wer" and "cer" ignore letter case and punctuation.

    Returns:
        Each metric's mean. For "wer" and "cer" the examples are weighted by the length of their references.

    Example:
        >>> polyvlm.evaluate(["Paris.", "Bonn"], ["Paris", ["Berlin", "Berlin, Germany"]], ["exact"])
        {'exact': 0.5}
    """
    names = parse_metrics(metrics)
    if isinstance(predictions, str) or isinstance(references, str):
        raise InputError("the predictions and the references must each be a list, also for one example.")
    replies, answers = list(predictions), list(references)
    if len(replies) != len(answers) or not replies:
        raise InputError(f"there are {len(replies):,} predictions for {len(answers):,} references. Give one for each.")
    scores = []
    for index, (reply, answer) in enumerate(zip(replies, answers, strict=True)):
        with located(f"example {index}"):
            scores.append(score_reply(_text_of(reply), _texts_of(answer), names, normalize))
    return {name: overall([one[name] for one in scores]) for name in names}


def parse_metrics(metrics: str | Iterable[str]) -> list[str]:
    text = metrics if isinstance(metrics, str) else " ".join(map(str, metrics))
    names = list(dict.fromkeys(text.replace(",", " ").replace("-", "_").lower().split()))
    if not names or not set(names) <= METRICS.keys():
        raise InputError(f"the metrics are {names}. Choose among {', '.join(METRICS)}.")
    return names


def score_reply(
    reply: str, references: Sequence[str], metrics: Sequence[str], normalize: bool = False
) -> dict[str, Score]:
    """Per metric, the score against the closest reference."""
    if not references:
        raise InputError("it has no reference. End it with the right reply.")
    scores = {}
    for name in metrics:
        texts = map(without_reasoning, (reply, *references))
        answer, *right = (" ".join(plain_words(text)) if normalize and name in ERROR_RATES else text for text in texts)
        scores[name] = max((METRICS[name](answer, one) for one in right), key=lambda score: merit(name, score.value))
    return scores


def merit(metric: str, value: float) -> float:
    """`value` with the sign that makes higher better."""
    return -value if metric in ERROR_RATES else value


def overall(scores: Sequence[Score]) -> float:
    return Score(*map(sum, zip(*scores, strict=True))).value


def paired_interval(base: Sequence[Score], tuned: Sequence[Score]) -> tuple[float, float]:
    """The bootstrap's percentile interval for `overall(tuned) - overall(base)`. Both get the same resamples."""
    table, random = np.array([base, tuned], dtype=float), np.random.default_rng(0)
    differences = []
    for _ in range(RESAMPLES):
        counts = np.bincount(random.integers(len(base), size=len(base)), minlength=len(base))
        before, after = counts @ table
        differences.append(Score(*after).value - Score(*before).value)
    low, high = np.quantile(differences, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


def _text_of(reply: object) -> str:
    if isinstance(reply, Prediction) and reply.error:
        raise InputError(f"it has no prediction ({reply.error}). Correct that, or leave it out of both lists.")
    text = reply.text if isinstance(reply, Prediction) else reply
    if not isinstance(text, str):
        raise InputError(f"its prediction is {reply!r}. Give a text.")
    return text


def _texts_of(answer: Any) -> list[str]:
    texts = list(answer) if isinstance(answer, list | tuple | set | np.ndarray) else [answer]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"its reference is {answer!r}. Give a text, or a list of texts.")
    return texts
