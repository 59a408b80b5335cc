"""Where the values stand in the bytes of a JSON reply, which may be cut off."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

_LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*+(?:"|\\?\Z)|[{}\[\],:]|[^\s"{}\[\],:]+', re.DOTALL)


class Part(NamedTuple):
    """Bytes that say something about a value. Keys, colons, white space and an object's commas say nothing.

    - "opening" is the `"`, `[` or `{` that stands where `null` could.
    - "text" is the rest of a string, with its closing quote.
    - "number" takes in the byte after its digits, which says that no digit follows.
    - "word" is `true`, `false` or `null`, or the `,` or `]` that says whether an array goes on.
    """

    kind: Literal["opening", "text", "number", "word"]
    start: int
    stop: int


@dataclass
class Value:
    """The reply's whole value, or that of one of its fields. `stop` is None if the reply ends within it."""

    start: int
    stop: int | None = None
    parts: list[Part] = field(default_factory=list)
    fields: dict[str, "Value"] = field(default_factory=dict)
    key: range = range(0)  # Where the key of a field stands.


def find_values(reply: bytes) -> Value:
    """The first JSON value in `reply`. If it is an object, it has its `fields`."""
    root = Value(0)
    for lexeme, enclosing, is_key in _lexemes(reply):
        text, (start, stop) = lexeme[0], lexeme.span()
        is_closed = not text.startswith(b'"') or _is_whole_string(text)
        if is_key:
            if enclosing == b"{" and is_closed:
                root.fields[name := _key(text)] = Value(stop, key=range(start, stop))
            continue
        if text == b":" or (text == b"," and enclosing.endswith(b"{")):
            continue
        parts = _parts(text, start, stop)
        is_closed &= text not in (b"{", b"[", b",") and (not parts or parts[-1].stop <= len(reply) or not enclosing)
        root.parts += parts
        if enclosing.startswith(b"{") and root.fields:
            root.fields[name].parts += parts
            if enclosing == b"{" and is_closed:
                root.fields[name].stop = stop
        if not enclosing and is_closed:
            root.stop = stop
            break
    return root


def _lexemes(reply: bytes) -> Iterator[tuple[re.Match[bytes], bytes, bool]]:
    """Each lexeme, the brackets that are open around it, and whether it is a key."""
    enclosing = previous = b""
    for lexeme in _LEXEME.finditer(reply):
        text = lexeme[0]
        if text in (b"}", b"]"):
            enclosing = enclosing[:-1]
        yield lexeme, enclosing, text.startswith(b'"') and enclosing.endswith(b"{") and previous != b":"
        if text in (b"{", b"["):
            enclosing += text
        previous = text


def _parts(text: bytes, start: int, stop: int) -> list[Part]:
    if text.startswith(b'"'):
        return [Part("opening", start, start + 1), Part("text", start + 1, stop)]
    if text in (b"{", b"["):
        return [Part("opening", start, stop)]
    if text == b"}":
        return []
    return [Part("number", start, stop + 1) if text[:1] in b"-0123456789" else Part("word", start, stop)]


def _is_whole_string(text: bytes) -> bool:
    return re.fullmatch(rb'"(?:[^"\\]|\\.)*+"', text, re.DOTALL) is not None


def _key(text: bytes) -> str:
    try:
        return str(json.loads(text))
    except ValueError:  # Another server's reply need not be valid JSON.
        return text[1:-1].decode(errors="replace")
