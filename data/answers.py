"""The right answers of a row, and the options of a multiple-choice question."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import date, time
from decimal import Decimal
from string import ascii_uppercase
from typing import Any

from ..processors.media.sources import describe
from ..utils.errors import InputError
from .values import as_list, as_text, keyword, leaves, parse_list

Options = dict[str, str]  # Each option's text, by its letter.

ANSWER_FORMATS = {
    "letter": "letters",
    "text": "the options' texts",
    "index0": "indices that count from 0",
    "index1": "indices that count from 1",
}
READINGS = ANSWER_FORMATS | {"mixed": "letters or the options' texts"}
_LISTS_ANSWERS = re.compile(r"answers|responses|references|caption|sentences")
_TEXT_KEYS = ("answer", "text", "caption", "raw")  # Where VQAv2, SQuAD and COCO keep the text of an annotation.


def right_answers(column: str, cell: object, is_class: bool, is_scored: bool) -> list[str]:
    """The reply to learn, and then any other right answers. Data that is not text becomes JSON."""
    if lists_answers := bool(_LISTS_ANSWERS.search(column)):
        cell = parse_list(cell)
    entries = [text for entry in as_list(cell) for text in (_texts_in(entry) if lists_answers else [entry])]
    if lists_answers or len(entries) == 1:
        entries = [str(entry) if isinstance(entry, date | time | Decimal) else as_text(entry) for entry in entries]
    if not all(isinstance(entry, str) for entry in entries):
        is_data = all(isinstance(leaf, str | int | float | date | time | Decimal) for leaf in leaves(cell))
        if not is_data or (lists_answers and column.endswith("s")):
            raise InputError(f"`{column}` holds something other than texts. Give a text, or a list of right answers.")
        return [json.dumps(cell, ensure_ascii=False, default=str)]
    if is_class:
        return [", ".join(entries)]
    if len(entries) > 1 and not (lists_answers or is_scored):
        raise InputError(f"`{column}` is a list. Give one text, or call the column `answers` if each entry is right.")
    return [text for text, _ in Counter(filter(str.strip, entries)).most_common()] or [""]


def read_options(columns: list[str], cells: Mapping[str, object]) -> Options:
    """The options of a row, from one column with a list or from one column for each."""
    listed = parse_list(cells.get(columns[0], [])) if len(columns) == 1 else [cells.get(name) for name in columns]
    if isinstance(listed, Mapping):
        listed = listed.get("text") or [listed.get(letter) for letter in ascii_uppercase[: len(listed)]]
    texts = [as_text(option) or "" for option in listed] if isinstance(listed, list | tuple) else [None]
    if len(texts) > len(ascii_uppercase) or not all(isinstance(text, str) for text in texts):
        name = columns[0]
        raise InputError(f"its `{name}` is not a list of up to 26 texts. Give one, or pass `--columns ignore={name}`.")
    return {letter: str(text).strip() for letter, text in zip(ascii_uppercase, texts, strict=False) if text}


def with_options(question: str, options: Options) -> str:
    """`question` with its options, unless it shows them with their letters already."""
    if all(re.search(rf"\b{letter}\W+{re.escape(text)}", question) for letter, text in options.items()):
        return question
    return "\n".join([question, *(f"{letter}. {text}" for letter, text in options.items()), "Answer with the letter."])


def find_answer_format(rows: Iterable[tuple[str, Options]]) -> str | None:
    """The reading that fits a whole column, given each row's answer and options. Rows that it misses are bad."""
    letters = [{name: _letter_of(answer, options, name) for name in READINGS} for answer, options in rows]
    fits = {name: sum(row[name] is not None for row in letters) for name in READINGS}
    best = max(fits, key=fits.__getitem__)
    # If no reading fits every row, the column has errors. Any reading that fits most rows could then be the true one.
    enough = len(letters) if fits[best] == len(letters) else len(letters) // 2 + 1
    if fits[best] < enough:
        raise InputError(
            f"its answers are not {', or '.join(ANSWER_FORMATS.values())}. Correct them, or pass `--answer-format` "
            "to see the rows that do not fit. If it has no options, pass `--columns ignore=NAME` for their columns."
        )
    rivals = [name for name in ANSWER_FORMATS if fits[name] >= enough]
    if any(len({row[name] for name in (best, *rivals)} - {None}) > 1 for row in letters):
        readings = ", or ".join(f"{READINGS[name]} (`--answer-format {name}`)" for name in rivals)
        raise InputError(f"its answers could be {readings}. Say which they are.")
    return best if letters else None


def right_choices(answer: str, options: Options, answer_format: str) -> list[str]:
    """The letter of the right option, and its text unless that could be taken for a letter."""
    if (letter := _letter_of(answer, options, answer_format)) is None:
        reading = READINGS[answer_format]
        raise InputError(f"its answer {describe(answer)} names no single option. The column holds {reading}.")
    return [letter] if re.fullmatch(r"\W*[A-Za-z]\W*", options[letter]) else [letter, options[letter]]


def _letter_of(answer: str, options: Options, reading: str) -> str | None:
    answer = answer.strip()
    if reading == "mixed":
        found = {_letter_of(answer, options, name) or "" for name in ("letter", "text")}
    elif reading == "text":
        found = {letter for letter, text in options.items() if text == answer}
        found = found or {letter for letter, text in options.items() if keyword(text) == keyword(answer)}
    elif reading == "letter":
        found = {answer.strip("().").upper()}
    else:
        numbered = enumerate(ascii_uppercase, int(reading == "index1"))
        found = {letter for number, letter in numbered if answer.removesuffix(".0") == str(number)}
    found &= options.keys()
    return found.pop() if len(found) == 1 else None


def _texts_in(annotation: object) -> list[Any]:
    fields = annotation if isinstance(annotation, Mapping) else {}
    return next((as_list(fields[key]) for key in _TEXT_KEYS if key in fields), [annotation])
