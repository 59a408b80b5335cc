"""Replies as classes: precision, recall and F1."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from .answers import normalize_answer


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
