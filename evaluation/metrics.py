"""`polyvlm.evaluate` and its metrics.

An example's score is a fraction, and a dataset's score is the sum of the numerators over the sum of the denominators.
For most metrics that is the mean. For an error rate it is all errors over the total length of the references.
Macro F1 is no such sum, so its score for an example also holds the example's class and the reply's.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jiwer
import numpy as np
from rapidfuzz.distance import Levenshtein

from ..inference.predict import Prediction
from ..utils.defaults import METRIC_NAMES
from ..utils.errors import InputError, located
from .answers import count_fields, is_same_answer, normalize_transcript, parse_json, without_reasoning
from .choices import is_right_choice
from .classes import ClassPairs, classify

ANLS_THRESHOLD = 0.5
RESAMPLES, CONFIDENCE = 10_000, 0.95


class Score(NamedTuple):
    numerator: float
    denominator: float = 1
    classes: tuple[str, str] | None = None

    @property
    def value(self) -> float:
        return self.numerator / (self.denominator or 1)


def _exact(reply: str, references: Sequence[str]) -> Score:
    return Score(any(is_same_answer(reply, reference) for reference in references))


def _choice(reply: str, references: Sequence[str]) -> Score:
    return Score(is_right_choice(reply, references))


def _anls(reply: str, references: Sequence[str]) -> Score:
    reply, *references = (" ".join(text.lower().split()) for text in (reply, *references))
    distance = min(Levenshtein.normalized_distance(reply, reference) for reference in references)
    return Score(1 - distance if distance < ANLS_THRESHOLD else 0)


def _wer(reply: str, references: Sequence[str]) -> Score:
    reply, *references = (" ".join(text.split()) for text in (reply, *references))
    return _lowest_error_rate(jiwer.process_words(reference, reply) for reference in references)


def _cer(reply: str, references: Sequence[str]) -> Score:
    return _lowest_error_rate(jiwer.process_characters(reference, reply) for reference in references)


def _lowest_error_rate(alignments: Iterable[jiwer.WordOutput | jiwer.CharacterOutput]) -> Score:
    scores = []
    for counts in alignments:
        missed = counts.substitutions + counts.deletions
        scores.append(Score(missed + counts.insertions, missed + counts.hits))
    return min(scores, key=lambda score: score.value)


def _json_fields(reply: str, references: Sequence[str], normalize: bool = False) -> Score:
    expected = []
    for reference in references:
        try:
            expected.append(parse_json(reference))
        except ValueError:
            message = f"its reference {reference[:60]!r} is not JSON. Correct it, or choose another metric."
            raise InputError(message) from None
    try:
        found = parse_json(reply)
    except ValueError:
        return Score(0)
    return Score(max(right / total for right, total in (count_fields(fields, found, normalize) for fields in expected)))


# Each scores a reply against the closest of its references. "f1" is not among them, since it needs the whole dataset.
METRICS: dict[str, Callable[[str, Sequence[str]], Score]] = {
    "exact": _exact,
    "choice": _choice,
    "anls": _anls,
    "wer": _wer,
    "cer": _cer,
    "json_fields": _json_fields,
}
ERROR_RATES = ("wer", "cer")


def evaluate(
    predictions: Iterable[str | Prediction],
    references: Iterable[str | Sequence[str]],
    metrics: str | Iterable[str],
    *,
    normalize: bool = False,
    choices: Sequence[str] | None = None,
) -> dict[str, float]:
    """Score replies against their references.

    Args:
        predictions: The replies, as texts or as the results of `predict`.
        references: For each reply, the right answer or a list of right answers. The closest one counts.
        metrics: Any of "exact", "choice", "anls", "wer", "cer", "json_fields" and "f1".
        normalize: Let "wer", "cer" and "json_fields" ignore letter case and punctuation.
        choices: The classes. "exact" and "f1" keep them apart even if they differ only in case or punctuation.

    Returns:
        Each metric's score. For "wer" and "cer" the examples are weighted by the length of their references.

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
            scores.append(score_reply(_text_of(reply), _texts_of(answer), names, normalize, choices or ()))
    return {name: overall([example[name] for example in scores]) for name in names}


def parse_metrics(metrics: str | Iterable[str]) -> list[str]:
    text = metrics if isinstance(metrics, str) else " ".join(map(str, metrics))
    names = list(dict.fromkeys(text.replace(",", " ").replace("-", "_").lower().split()))
    if not names or not set(names) <= set(METRIC_NAMES):
        raise InputError(f"the metrics are {names}. Choose among {', '.join(METRIC_NAMES)}.")
    return names


def score_reply(
    reply: str, references: Sequence[str], metrics: Sequence[str], normalize: bool = False, choices: Sequence[str] = ()
) -> dict[str, Score]:
    """For each metric, the score of `reply` against the closest reference."""
    if not references:
        raise InputError("it has no reference. Give it a right answer.")
    reply, *references = map(without_reasoning, (reply, *references))
    scores = {}
    for name in metrics:
        if name == "f1" or (name == "exact" and choices):
            expected, found = classify(reply, references, choices)
            scores[name] = Score(expected == found, classes=(expected, found) if name == "f1" else None)
        elif name == "json_fields":
            scores[name] = _json_fields(reply, references, normalize)
        elif normalize and name in ERROR_RATES:
            texts = [normalize_transcript(text, by_character=name == "cer") for text in (reply, *references)]
            scores[name] = METRICS[name](texts[0], texts[1:])
        else:
            scores[name] = METRICS[name](reply, references)
    return scores


def merit(metric: str, value: float) -> float:
    """`value` with the sign that makes higher better."""
    return -value if metric in ERROR_RATES else value


def overall(scores: Sequence[Score]) -> float:
    return _weighted(scores)(np.ones(len(scores)))


def paired_interval(base: Sequence[Score], tuned: Sequence[Score]) -> tuple[float, float]:
    """A paired percentile bootstrap interval for `overall(tuned) - overall(base)`."""
    before, after, random = _weighted(base), _weighted(tuned), np.random.default_rng(0)
    differences = []
    for _ in range(RESAMPLES):
        counts = np.bincount(random.integers(len(base), size=len(base)), minlength=len(base))
        differences.append(after(counts) - before(counts))
    low, high = np.quantile(differences, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


def _weighted(scores: Sequence[Score]) -> Callable[[np.ndarray], float]:
    """The dataset's score, as a function of how often each example counts."""
    if pairs := [score.classes for score in scores if score.classes]:
        return ClassPairs(pairs).macro_f1
    fractions = np.array([(score.numerator, score.denominator) for score in scores], dtype=float)
    return lambda counts: Score(*(counts @ fractions).tolist()).value


def _text_of(reply: object) -> str:
    if isinstance(reply, Prediction) and reply.error:
        raise InputError(f"it has no prediction ({reply.error}). Correct that, or leave it out of both lists.")
    text = reply.text if isinstance(reply, Prediction) else reply
    if not isinstance(text, str):
        raise InputError(f"its prediction is {reply!r}. Give a text.")
    return text


def _texts_of(answer: object) -> list[str]:
    items = list(answer) if isinstance(answer, list | tuple | set | np.ndarray) else [answer]
    texts = [item for item in items if isinstance(item, str)]
    if len(texts) < len(items):
        raise InputError(f"its reference is {answer!r}. Give a text, or a list of texts.")
    return texts
