"""Reading the answer out of a reply: its plain words, the letter that it chooses, or its JSON fields."""

import json
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

_ARTICLES = ("a", "an", "the")
# A letter alone, or before the text of its option.
_LETTER = re.compile(r"[(\[]?([A-Za-z])[)\].:]*|[(\[]?([A-Z])[)\].:]+\s(?!or |and ).*|([A-Z])\s*\n.*", re.DOTALL)
# "A" and "I" before a word in lower case are words themselves.
_CAPITAL = r"[(\[{]?(?![AI] (?!is\b|because\b)[a-z])([A-Z])(?![\w'\u2019-]|\.\w)"
_STATED = re.compile(
    rf"(?i:\banswer|\\boxed)(?: is| would be)?\s*:?\s*(?i:option |choice )?(?:{_CAPITAL}|\(?([a-z])\W*$)"
)
_NAMED = re.compile(
    rf"\b(?i:option|choice)(?: is)?:? {_CAPITAL}|\(([A-Z])\)"
    r"|\b([A-Z]) is (?:the )?(?:correct|right)|\b(?:is|[Ii]t's) ([A-Z])\W*$"
)
_FENCED = re.compile(r"```(?i:json)?(.*?)```", re.DOTALL)


def without_reasoning(reply: str) -> str:
    return unicodedata.normalize("NFC", reply.rpartition("</think>")[2]).strip()


def plain_words(text: str) -> list[str]:
    """In lower case, and without the punctuation around them. A number keeps its sign and its decimal point."""
    return list(filter(None, map(_trimmed, text.casefold().split())))


def plain_answer(text: str) -> str:
    """`plain_words` without an article in front. A text of punctuation alone stays as it is."""
    words = plain_words(text)
    return " ".join(words[1:] if len(words) > 1 and words[0] in _ARTICLES else words) or text


def _trimmed(word: str) -> str:
    inner = [place for place, letter in enumerate(word) if not unicodedata.category(letter).startswith("P")]
    if not inner:
        return ""
    sign = re.search(r"-?\.?$", word[: inner[0]]) if re.match(r"\W?\d", word[inner[0] :]) else None
    return (sign[0] if sign else "") + word[inner[0] : inner[-1] + 1]


def given_letter(text: str) -> str | None:
    """The letter of a text such as "b", "(B)" or "B. Paris"."""
    match = _LETTER.fullmatch(text.replace("*", "").strip())
    return "".join(match.groups("")).upper() if match else None


def chosen_letter(reply: str) -> str | None:
    """The last letter that `reply` calls the answer, or the one that it begins with, or the only one that it names."""
    text = reply.replace("*", "")
    stated, named = (["".join(groups).upper() for groups in one.findall(text)] for one in (_STATED, _NAMED))
    return stated[-1] if stated else given_letter(text) or (named[0] if len(set(named)) == 1 else None)


def json_fields(text: str) -> dict[tuple[str | int, ...], object] | None:
    """Each value without further parts under its path, or None if neither `text` nor its code block is JSON."""
    for candidate in (text, *_FENCED.findall(text)[:1]):
        try:
            return dict(_leaves(json.loads(candidate, parse_float=Decimal, parse_constant=str), ()))
        except (ValueError, ArithmeticError, RecursionError):
            continue
    return None


def _leaves(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], object]]:
    if isinstance(value, dict | list) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, key))
    else:
        yield path, (value,) if isinstance(value, bool) else value  # Python takes `true` for equal to 1.
