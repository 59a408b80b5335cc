"""Replies as classes: precision, recall, F1 and the confusion matrix."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .answers import normalize_answer, without_reasoning

NO_CLASS = "(no class)"
Confusion = dict[str, dict[str, int]]  # For each class, how often each class or `NO_CLASS` was the reply.


@dataclass(frozen=True)
class ClassScores:
    """A class that is never the reply has no precision. One without examples has no recall and no F1."""

    examples: int
    precision: float | None
    recall: float | None
    f1: float | None


def classify(reply: str, references: Sequence[str], choices: Sequence[str] = ()) -> tuple[str, str]:
    """The class of an example and that of its reply. The first reference is the class, and the others are its names."""
    expected = [class_of(reference, choices) for reference in references]
    found = class_of(reply, choices)
    return expected[0], expected[0] if found in expected else found


def class_of(text: str, choices: Sequence[str] = ()) -> str:
    """The choice that `text` is, or is the same answer as. Any other text stands for all that are the same answer."""
    if text in choices:
        return text
    answer = normalize_answer(text)
    return _choices_by_answer(tuple(choices)).get(answer, answer)


@lru_cache(maxsize=1)
def _choices_by_answer(choices: tuple[str, ...]) -> dict[str, str]:
    return {normalize_answer(choice): choice for choice in reversed(choices)}


def confusion_matrix(replies: Sequence[tuple[str, Sequence[str]]], choices: Sequence[str] = ()) -> Confusion:
    """`replies` has each reply with its references. The classes are the `choices`, and then the other references."""
    pairs = []
    spellings: dict[str, str] = {}
    for reply, references in replies:
        reply, *references = map(without_reasoning, (reply, *references))
        pairs.append(classify(reply, references, choices))
        spellings.setdefault(pairs[-1][0], references[0])
    names = {choice: choice for choice in choices}
    names |= {key: spellings[key] for key in sorted(spellings.keys() - names.keys())}
    counts: dict[str, Counter[str]] = {name: Counter() for name in names.values()}
    for expected, found in pairs:
        counts[names[expected]][names.get(found, NO_CLASS)] += 1
    return {name: dict(row.most_common()) for name, row in counts.items()}


def class_scores(confusion: Confusion) -> dict[str, ClassScores]:
    replies: Counter[str] = Counter()
    for row in confusion.values():
        replies.update(row)
    scores = {}
    for name, row in confusion.items():
        right, examples = row.get(name, 0), sum(row.values())
        precision = right / replies[name] if replies[name] else None
        recall, f1 = (right / examples, 2 * right / (examples + replies[name])) if examples else (None, None)
        scores[name] = ClassScores(examples, precision, recall, f1)
    return scores


class ClassPairs:
    """Each example's class and its reply's, as indices into the classes of the references."""

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        indices = {name: index for index, name in enumerate(dict.fromkeys(expected for expected, _ in pairs))}
        self.size = len(indices)
        self.expected, self.found = np.array([[indices.get(name, self.size) for name in pair] for pair in pairs]).T

    def macro_f1(self, counts: np.ndarray) -> float:
        """The mean F1 of the classes that have examples, when each example counts as often as `counts` says."""
        support = np.bincount(self.expected, counts, self.size + 1)
        replies = np.bincount(self.found, counts, self.size + 1)
        right = np.bincount(self.expected, counts * (self.expected == self.found), self.size + 1)
        occurs = support > 0
        return float(np.mean(2 * right[occurs] / (support + replies)[occurs]))
