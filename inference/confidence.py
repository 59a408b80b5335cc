"""From the log-probabilities of a reply's tokens to the confidence in that reply and in each of its fields."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

from .json_values import find_values

ALTERNATIVES = 10  # How many of the most probable tokens at each position `confidence_of` should be given.
IMPOSSIBLE = -9999.0  # The log-probability of a token that has none, as in OpenAI's API.


class TokenLogprob(NamedTuple):
    """A token, and the most probable tokens at its position, best first. It may be one of those itself."""

    bytes: bytes
    logprob: float
    top_logprobs: Sequence["TokenLogprob"] = ()


class Confidence(TypedDict, total=False):
    """These keys are also those of a line of predictions, and the attributes of a `Prediction` and of a `Chat`."""

    confidence: float
    probabilities: dict[str, float]
    field_confidence: dict[str, float]


def confidence_of_text(logprobs: Iterable[float]) -> Confidence:
    """The probability that the model writes just these tokens."""
    return Confidence(confidence=_probability(sum(logprobs)))


def confidence_of(tokens: Sequence[TokenLogprob], schema: Mapping[str, object] | None = None) -> Confidence:
    """The confidence in the reply that `tokens` spell, and in its fields if it follows a `schema` for an object."""
    if schema is None:
        return confidence_of_text(token.logprob for token in tokens)
    root = find_values(b"".join(token.bytes for token in tokens))
    fields = {}
    for name, value in root.fields.items():
        start, total = 0, 0.0
        for token in tokens:
            stop = start + len(token.bytes)
            total += token.logprob * any(part.start < stop and start < part.stop for part in value.parts)
            start = stop
        fields[name] = _probability(total) if value.stop else 0.0
    return Confidence(confidence=math.prod(fields.values()) if root.stop else 0.0, field_confidence=fields)


def _probability(logprob: float) -> float:
    return 0.0 if math.isnan(logprob) else math.exp(min(logprob, 0))
