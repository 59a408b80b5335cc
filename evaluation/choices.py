"""Scoring a reply to a multiple-choice question against its references.

A reply chooses at most one letter, and which one does not depend on the reference. So a model that is trained on this
metric gains nothing by naming several.
"""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from .answers import is_same_answer, parse_json, without_reasoning
from .letters import bare_letter, read_letter, stated_text, states_letter, without_markup

_LETTER_AND_TEXT = regex.compile(r"[(\[]?([A-Z])[)\].:]{1,2} (?!or |and )(.+)", regex.DOTALL)
_ANSWER_TAGS = regex.compile(r"<answer>(.*?)(?:</answer>|\Z)", regex.DOTALL | regex.IGNORECASE)
_ANSWER_KEY = regex.compile(r"(?i)(?:(?:final|correct|best|selected)[ _]?)?(?:answer|choice|option|letter|label)")


class Option(NamedTuple):
    """What a reference or a reply says of an option."""

    letter: str | None
    text: str | None


def is_right_choice(reply: str, references: Sequence[str]) -> bool:
    """Whether `reply` chooses the letter of a right option, or gives that option's text."""
    options, letter = _right_options(references), chosen_letter(reply)
    answers = [_split_answer(answer) for answer in _marked_answers(reply) or [reply]]
    for option in options:
        if option.text is not None and all(_gives_option(forms, option) for forms in answers):
            return True
        if letter is not None and letter == option.letter:
            # A reference such as "E. coli" may be a name, and then "E. faecalis" is another one.
            texts = (form.text or "" for forms in answers for form in forms if form.letter)
            if all(text.casefold().startswith((option.text or "").casefold()) for text in texts):
                return True
    return False


def names_no_choice(reply: str, references: Sequence[str]) -> bool:
    """Whether `reply` is wrong because no single letter can be read from it, as opposed to choosing a wrong one."""
    reply, references = without_reasoning(reply), list(map(without_reasoning, references))
    has_letter = any(option.letter for option in _right_options(references))
    return has_letter and chosen_letter(reply) is None and not is_right_choice(reply, references)


def chosen_letter(reply: str) -> str | None:
    """The one letter that `reply` chooses, in upper case. None if it names none or several, or lists the options."""
    letters = {read_letter(without_markup(answer)) for answer in _marked_answers(reply) or [reply]} - {None}
    return letters.pop() if len(letters) == 1 else None


def _right_options(references: Sequence[str]) -> list[Option]:
    """Beside a bare letter, any other reference is that option's text, even if it begins like "E. coli"."""
    bare = [bare_letter(without_markup(reference)) for reference in references]
    if not (letters := list(filter(None, bare))):
        return list(map(_parse_reference, references))
    texts = [reference for reference, letter in zip(references, bare, strict=True) if letter is None]
    return [Option(letter, text) for letter in letters for text in (None, *texts)]


def _parse_reference(reference: str) -> Option:
    text = without_markup(reference)
    if (_marked_answers(reference) or states_letter(text)) and (letter := chosen_letter(reference)):
        return Option(letter, None)
    if labelled := _LETTER_AND_TEXT.fullmatch(text):
        return Option(labelled[1], labelled[2])
    return Option(None, reference)


def _split_answer(answer: str) -> list[Option]:
    """The ways to take `answer` for an option's text: as it is, after "The answer is", and after a letter."""
    forms, text = [Option(None, answer)], without_markup(answer)
    if stated := stated_text(text):
        forms.append(Option(None, text := stated))
    if labelled := _LETTER_AND_TEXT.fullmatch(text):
        forms.append(Option(labelled[1], labelled[2]))
    return forms


def _gives_option(forms: list[Option], option: Option) -> bool:
    texts = (form.text or "" for form in forms if form.letter in (None, option.letter))
    return any(is_same_answer(text, option.text or "") for text in texts)


def _marked_answers(reply: str) -> list[str]:
    """What stands between `<answer>` tags, or under a key such as "answer" in a reply that is a JSON object."""
    if tagged := _ANSWER_TAGS.findall(reply):
        return [text.strip() for text in tagged]
    try:
        fields = parse_json(reply)
    except ValueError:
        return []
    if not isinstance(fields, dict):
        return []
    values = [value for key, value in fields.items() if len(fields) == 1 or _ANSWER_KEY.fullmatch(key)]
    return [value for value in values if isinstance(value, str)]
