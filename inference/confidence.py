"""From the log-probabilities of a reply's tokens to the confidence in that reply and in each of its fields."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypedDict

from .json_values import Part, Value, find_values

ALTERNATIVES = 10  # How many of the most probable tokens at each position `confidence_of` should be given.
IMPOSSIBLE = -9999.0  # The log-probability of a token that has none, as in OpenAI's API.
# A schema forces the punctuation around a value, so there only a token that would change the value casts doubt on it.
_OBJECTIONS = {"opening": re.compile(rb'(?:"?:)?\s*(?:null|(?:n|nu|nul)$)'), "after comma": re.compile(rb"\d")}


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
    reply, fields = value_logprobs(tokens, schema)
    confidence = Confidence(confidence=_probability(sum(reply)))
    if fields:
        confidence["field_confidence"] = {name: _probability(sum(logprobs)) for name, logprobs in fields.items()}
    return confidence


def value_logprobs(
    tokens: Sequence[TokenLogprob], schema: Mapping[str, object]
) -> tuple[list[float], dict[str, list[float]]]:
    """A log-probability for each token that bears on a value: for the whole JSON reply, and for each of its fields."""
    properties = schema.get("properties")
    names = list(properties) if isinstance(properties, Mapping) else []
    whole, fields = find_values(b"".join(token.bytes for token in tokens), names)
    starts = [0, *accumulate(len(token.bytes) for token in tokens)][:-1]

    def logprobs(value: Value) -> list[float]:
        if not value.is_complete:
            return [IMPOSSIBLE]
        parts_by_token: dict[int, list[Part]] = {}
        for part in sorted(value.parts, key=lambda part: part.start):
            for index in range(bisect_right(starts, part.start) - 1, bisect_left(starts, part.stop)):
                parts_by_token.setdefault(index, []).append(part)
        return [_value_logprob(tokens[index], starts[index], parts) for index, parts in parts_by_token.items()]

    return logprobs(whole), {name: logprobs(value) for name, value in fields.items()}


def _value_logprob(token: TokenLogprob, start: int, parts: Sequence[Part]) -> float:
    """The log-probability that the model writes what `token`, at byte `start` of the reply, has of these `parts`."""
    others = [other for other in token.top_logprobs if other.bytes != token.bytes]
    written = [part for part in parts if part.kind not in _OBJECTIONS]
    if not written:
        return _log(1 - _mass(others, _OBJECTIONS[parts[-1].kind]))
    last = written[-1]
    if last.stop > start + len(token.bytes):
        return token.logprob
    # The value ends within this token. Those that differ only in the punctuation around it say the same.
    shared = token.bytes[: last.stop - start]
    pattern = re.escape(shared[:-1]) + rb"[^-+.\deE]" if last.kind == "number" else re.escape(shared)
    if last.kind == "word":
        pattern = rb"\s*" + re.escape(shared.lstrip())
    return _log(_probability(token.logprob) + _mass(others, re.compile(pattern)))


def _mass(tokens: Iterable[TokenLogprob], pattern: re.Pattern[bytes]) -> float:
    return sum(_probability(token.logprob) for token in tokens if pattern.match(token.bytes))


def _log(probability: float) -> float:
    return math.log(min(probability, 1)) if probability > 0 else IMPOSSIBLE


def _probability(logprob: float) -> float:
    return 0.0 if math.isnan(logprob) else math.exp(min(logprob, 0))
