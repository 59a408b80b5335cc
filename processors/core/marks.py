"""Marks that carry structure through a prompt's text, from the messages to the tokenizer.

They are Unicode noncharacters, which are reserved for such use. `protect` escapes those in a user's text.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

ESCAPE = "\ufdd0"  # Inside a control token, which makes it ordinary text.
SPAN = "\ufdd1"  # Where a run of placeholders goes.
REPLY_START = "\ufdd2"
REPLY_END = "\ufdd3"
PROBE = "\ufdd4"  # Stands in for a reply while it is being located.

_MARKS = ESCAPE + SPAN + REPLY_START + REPLY_END + PROBE
_STAND_INS = "\ufde0\ufde1\ufde2\ufde3\ufde4"
_PROTECT = str.maketrans({mark: ESCAPE + stand_in for mark, stand_in in zip(_MARKS, _STAND_INS, strict=True)})
_ESCAPED = re.compile(f"{ESCAPE}([{_STAND_INS}]?)")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group that matches any of `tokens`, the longest first."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def protect(value: object, tokens: re.Pattern[str] | None = None) -> Any:
    """`value` with the marks and the `tokens` in all its strings turned into ordinary text."""
    if isinstance(value, str):
        value = value.translate(_PROTECT)
        # A mark between all characters also escapes a token that is part of a longer one.
        return tokens.sub(lambda match: ESCAPE.join(match[0]), value) if tokens else value
    if isinstance(value, Mapping):
        return {protect(key, tokens): protect(item, tokens) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [protect(item, tokens) for item in value]
    return value


def reveal(text: str) -> str:
    """The inverse of `protect`."""
    return _ESCAPED.sub(lambda match: _MARKS[_STAND_INS.index(match[1])] if match[1] else "", text)
