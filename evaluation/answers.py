"""Bringing a reply and its reference into a form in which they can be compared: as text, or as JSON.

Replies can be long, and during GRPO they can be anything, so every pattern here takes linear time.
"""

import json
import unicodedata
from decimal import Decimal
from typing import TypeAlias

import regex

Json: TypeAlias = "dict[str, Json] | list[Json] | str | int | Decimal | bool | None"

# Characters that are only another way to type an ASCII one. NFKC would also turn a superscript 2 into a plain 2.
_TO_ASCII = str.maketrans(
    {chr(code): unicodedata.normalize("NFKC", chr(code)) for code in range(0xFF01, 0xFF5F)}  # Full-width forms.
    | dict.fromkeys("\u2018\u2019\u02bc\u2032", "'")
    | dict.fromkeys("“”„«»「」『』《》\u2033", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | {"。": ".", "｡": ".", "।": ".", "、": ",", "،": ",", "؟": "?", "【": "[", "】": "]", "…": "..."}
)
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー]"  # Scripts without spaces between words.
_LETTER = r"[\p{L}\p{M}]"

_QUOTED = regex.compile(r"""(?<![\p{Latin}\d)*"'`])(\*{1,3}|["'`])(?=\S)((?:(?!\1).)++)(?<=\S)\1(?![\p{Latin}\d(])""")
_SENTENCE_PUNCTUATION = regex.compile(
    rf"""
      (?<={_LETTER}{{2}}|{_UNSPACED}) [.!?]++ (?=\s|$|{_UNSPACED})  # Not the factorial in "5!" or "n!".
    | (?<!\.) [.?] (?=\s|$|{_UNSPACED})
    | (?: (?<!\d)[,;] | [,;](?!\d) | (?<={_LETTER}):(?=\s|$|{_UNSPACED}) ) (?!\s*+[-+])  # "1, -2" is not "1 - 2".
    | [¿¡]
    """,
    regex.VERBOSE,
)
_BRACKETED_WORDS = regex.compile(r"\(([\p{L}\p{M}\s]++)\)")
_ARTICLE = regex.compile(r"(?:the|an) (?=\w)|a (?=\p{L}[\w-])")  # "A + B" and "A C" begin with a letter.
_TOKEN = regex.compile(rf"\d++(?:[.,]\d++)*+|(?:(?!{_UNSPACED}){_LETTER})++|\S")

_UNSPOKEN_PUNCTUATION = regex.compile(
    rf"""
    (?! [%‰\#&@]
      | (?<=\w)(?<!{_UNSPACED}) [-'./_] (?!{_UNSPACED})\w  # Inside a word.
      | (?<=\d) [,:] \d
      | (?<![\w.]) (?:-\p{{Sc}}?\.?|\.) \d  # The sign or the decimal point of a number.
      | (?<=-) \.\d
    ) \p{{P}}
    """,
    regex.VERBOSE,
)
_GAP_IN_UNSPACED_TEXT = regex.compile(rf"(?<={_UNSPACED})\0++|(?<!\0)\0++(?={_UNSPACED})")
_CODE_BLOCK = regex.compile(r"```(?i:json)?(.*?)```", regex.DOTALL)


def without_reasoning(reply: str) -> str:
    """Drop everything up to the last `</think>`, and a `<think>` block that was cut off."""
    return unicodedata.normalize("NFC", reply.rpartition("</think>")[2].partition("<think>")[0]).strip()


def with_ascii_punctuation(text: str) -> str:
    """Replace curly quotes, dashes, CJK punctuation and full-width characters by their ASCII forms."""
    return text.translate(_TO_ASCII)


def is_same_answer(reply: str, reference: str) -> bool:
    """Whether two texts differ only in case, spacing, sentence punctuation, quotes or a leading article."""
    return normalize_answer(reply) == normalize_answer(reference)


def normalize_answer(text: str) -> str:
    """The words, numbers and symbols of `text`, with a space between them. A text that is only punctuation keeps it."""
    text = " ".join(with_ascii_punctuation(text).casefold().split())
    unquoted = _QUOTED.sub(r"\2", _QUOTED.sub(r"\2", text))  # Twice, for quotes inside bold text.
    answer = " ".join(_SENTENCE_PUNCTUATION.sub(" ", unquoted).split())
    if bracketed := _BRACKETED_WORDS.fullmatch(answer):
        answer = bracketed[1]
    elif (article := _ARTICLE.match(unquoted)) is not None:
        answer = answer[article.end() :]
    return " ".join(_TOKEN.findall(answer)) or text


def normalize_transcript(text: str, by_character: bool) -> str:
    """`text` in lower case and without punctuation, for an error rate.

    With `by_character`, spaces in Chinese and Japanese go too, since transcripts use them in place of commas.
    """
    marked = _UNSPOKEN_PUNCTUATION.sub("\0", with_ascii_punctuation(text).casefold())
    if by_character:
        marked = "\0".join(marked.split())
    return " ".join(_GAP_IN_UNSPACED_TEXT.sub("", marked).replace("\0", " ").split())


def parse_json(text: str) -> Json:
    """The JSON that `text` is, or that its first code block holds. Raises `ValueError` if there is none."""
    block = _CODE_BLOCK.search(text)
    for candidate in (text, *(block.groups() if block else ())):
        try:
            value: Json = json.loads(candidate, parse_float=Decimal, parse_constant=str)
        except (ValueError, ArithmeticError, RecursionError):
            continue
        return value
    raise ValueError("not JSON")


def count_fields(expected: Json, found: Json, normalize: bool = False) -> tuple[int, int]:
    """How many values `found` has right, and out of how many: those of `expected` and of invented list items.

    Texts must be equal, or with `normalize` the same answer.
    """
    right, total, pairs = 0, _count_values([expected]), [(expected, found)]
    while pairs:
        expected, found = pairs.pop()
        if isinstance(expected, dict) and isinstance(found, dict):
            pairs += [(value, found[key]) for key, value in expected.items() if key in found]
            right += not expected and not found
        elif isinstance(expected, list) and isinstance(found, list):
            pairs += zip(expected, found, strict=False)
            right += not expected and not found
            total += _count_values(found[len(expected) :])
        elif normalize and isinstance(expected, str) and isinstance(found, str):
            right += is_same_answer(found, expected)
        else:  # Python takes `true` for equal to 1.
            right += expected == found and isinstance(expected, bool) == isinstance(found, bool)
    return right, total


def _count_values(items: list[Json]) -> int:
    """The number of texts, numbers and so on in `items`, at any depth. An empty list or object counts as one."""
    count, pending = 0, list(items)
    while pending:
        if isinstance(item := pending.pop(), dict | list) and item:
            pending += item.values() if isinstance(item, dict) else item
        else:
            count += 1
    return count
