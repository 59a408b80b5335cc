"""Where the values stand in the bytes of a JSON reply, which may be cut off."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

_STRING = rb'"(?:[^"\\]|\\.)*+"'
_LEXEME = re.compile(_STRING + rb'|(?P<cut>".*)|[{}\[\],:]|(?P<number>[-\d][-+.\deE]*)|[^\s"{}\[\],:]+', re.DOTALL)


class Part(NamedTuple):
    """Bytes that say something about a value. Its key, colons, white space and an object's commas say nothing.

    - "opening" is the `"`, `[` or `{` that stands where `null` could.
    - "text" is the rest of a string, with its closing quote.
    - "number" takes in the byte after its digits, which says that no digit follows.
    - "after comma" is the byte after a number's comma. A digit there would have made that a thousands separator.
    - "word" is `true`, `false` or `null`, the `,` or `]` that says whether an array goes on, or the `}` of `{}`.
    """

    kind: Literal["opening", "text", "number", "after comma", "word"]
    start: int
    stop: int


@dataclass
class Value:
    """The reply's whole value, or that of one of its fields."""

    parts: list[Part] = field(default_factory=list)
    is_complete: bool = False


def find_values(reply: bytes, properties: Sequence[str]) -> tuple[Value, dict[str, Value]]:
    """The first JSON value in `reply`, and its fields. Those include the schema's `properties`, in their order."""
    whole, fields, keys = Value(), dict[str, Value](), dict[str, Part]()
    current, closing = Value(), None
    for lexeme, enclosing, previous in _lexemes(reply, max(reply.find(b"{"), 0) if properties else 0):
        text, (start, stop) = lexeme[0], lexeme.span()
        if enclosing.endswith(b"{") and previous != b":" and text not in (b"}", b"]"):  # A key, a colon or a comma.
            if enclosing == b"{" and text.startswith(b'"') and not lexeme["cut"]:
                current = fields[_key(text)] = Value()
                keys[_key(text)] = Part("text", start + 1, stop)
            continue
        parts = _parts(lexeme, enclosing, previous)
        is_cut = lexeme["cut"] or (lexeme["number"] and enclosing and stop == len(reply))
        is_complete = not is_cut and text not in (b"{", b"[")
        whole.parts += parts if enclosing or not properties else []
        if not enclosing and is_complete:
            whole.is_complete, closing = True, Part("word", start, stop) if text == b"}" else None
            break
        current.parts += parts
        current.is_complete = is_complete and enclosing == b"{"

    # A field is absent because a later field's key, or the end of the object, stands in its place.
    absent, following = {}, closing
    for name in reversed(properties):
        following = keys.get(name, following)
        if name not in fields:
            absent[name] = Value([following], is_complete=True) if following else Value()
            whole.parts += absent[name].parts
    whole.is_complete &= closing is not None or not properties
    return whole, {name: fields.get(name) or absent[name] for name in (*properties, *fields)}


def _lexemes(reply: bytes, start: int) -> Iterator[tuple[re.Match[bytes], bytes, bytes]]:
    """Each lexeme, with the brackets that are open around it and the lexeme before it."""
    enclosing = previous = b""
    for lexeme in _LEXEME.finditer(reply, start):
        text = lexeme[0]
        if text in (b"}", b"]"):
            enclosing = enclosing[:-1]
        yield lexeme, enclosing, previous
        if text in (b"{", b"["):
            enclosing += text
        previous = text


def _parts(lexeme: re.Match[bytes], enclosing: bytes, previous: bytes) -> list[Part]:
    text, (start, stop) = lexeme[0], lexeme.span()
    if text[:1] in (b'"', b"{", b"["):
        return [Part("opening", start, start + 1), *([Part("text", start + 1, stop)] if len(text) > 1 else [])]
    if lexeme["number"]:
        has_comma = enclosing.endswith(b"{") and lexeme.string.startswith(b",", stop)
        return [Part("number", start, stop + 1), *([Part("after comma", stop + 1, stop + 2)] if has_comma else [])]
    return [] if text == b"}" and previous != b"{" else [Part("word", start, stop)]


def _key(text: bytes) -> str:
    try:
        return str(json.loads(text))
    except ValueError:  # Another server's reply need not be valid JSON.
        return text[1:-1].decode(errors="replace")
