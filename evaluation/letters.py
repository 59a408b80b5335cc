"""Reading the one letter that a text gives as its answer, in the ways in which models write that.

Every pattern takes linear time. `tests/evaluation/test_worked_cases.py` has examples of each rule.
"""

import regex

from .answers import with_ascii_punctuation

# The parts of the patterns. They apply to text that `without_markup` has cleaned.
_WORD = r"[\p{Latin}\p{Greek}\p{Cyrillic}\d_]"
_OPEN, _CLOSE = r"""[(\[{"' ]{0,6}""", r"""[)\]}"']{0,4}"""
_OPTION = r"(?i:options?|choices?|letter|选项|選項)"
# A letter that is no part of a word, an abbreviation or a formula, as it is in "X-ray", "U.S.", "C#" and "F = ma".
_ALONE = rf"(?<!{_WORD}['(-]?|\b[A-Za-z]\.|[\\°^/])[A-Za-j](?!'?{_WORD}|\.[A-Za-z]\b|[#+-]|\(\w\b| ?[=+/^<>\\])"
# "A", "I" and lower-case letters are usually words, so they count only where a word could not stand.
_AFTER_ANY_LETTER = r"is|because|since|or"
_AFTER_CAPITAL_A = (
    r"and|but|so|not|as|if|unless|when|while|whereas|although|though|which|that|this|the|it|here|therefore|according"
    r"|based|due|given|considering|at|by|for|from|in|on|to|with|was|would|seems|appears|fits|matches"
)
_NO_WORD = (
    rf"(?=[B-HJ-Z]|.(?! [(\[\"']?{_WORD})|. (?:{_AFTER_ANY_LETTER})\b|A (?:{_AFTER_CAPITAL_A})\b|A \(|A {_ALONE})"
    rf"|(?<={_OPTION} )"
)
_ANY_LETTER = rf"(?:{_NO_WORD}){_ALONE}"
_LETTER = rf"(?P<letter>{_ANY_LETTER})"
_NAMED_LETTER = rf"{_OPEN}(?:(?i:the )?{_OPTION}:?{_OPEN})?{_LETTER}"
_CAPITAL_AT_END = rf"(?<=[A-Z])(?={_CLOSE}(?:[.,;:!\n]|$| because| since))"
_IS = r"(?: (?:is|was|(?:would|should|must|will|has to) be|(?:seems|appears) to be|ist|est|es|é|è)\b|'s)"
_ADVERB = r"(?:,? (?:most likely|therefore|thus|then|indeed|also|\w{3,12}ly),?)?"
_RIGHT = r"(?:correct|right|best|final|closest|most \w{1,12})"
_ANSWER = r"(?:\b(?:answer|ans|antwort|réponse|respuesta|resposta|risposta|ответ)\b)"
_IS_FOLLOWING = rf"""["']?(?: here| to [^.:\n]{{1,40}}?)?(?:{_IS}{_ADVERB}:?| ?[-:=—\]]>?| ?\n)\s{{0,3}}"""
_CJK_ANSWER = r"(?:答案?|选项|選項|正解|答え|回答|정답)(?:应该|應該|应)?(?:[是为為选選は은]:?|:)\s{0,2}"
_THEREFORE = r"\b(?:therefore|thus|hence|so)\b"
_CORRECTION = r"\b(?:wait|actually|no|sorry|oops|correction|on second thought|instead)\b"
_ANSWER_IS = rf"(?i:(?:{_ANSWER}|\b(?:{_RIGHT}|my|the) (?:option|choice|letter|one)){_IS_FOLLOWING}|{_CJK_ANSWER})"
# The end of a reply that was cut off within a list of options, or after the first word of a sentence.
_CUT_OFF = r"(?<=(?:\A|\n)\(?[A-Z][.)][^\n]{0,200}\n)\(?[A-Z][.)]|(?<= )A\Z|I\Z"

# The ways to give a letter, from the most to the least explicit. The first that a reply uses decides.
# "The answer is B", "Choice: B", "\boxed{B}", "Wait, it's B."
_STATED = regex.compile(
    rf"{_ANSWER_IS}{_NAMED_LETTER}"
    rf"""|(?<![^\n{{,] ?)["']?(?i:option|choice|letter)["']?: ?{_NAMED_LETTER}"""
    rf"|\\(?:boxed|fbox){_NAMED_LETTER}(?<=[A-Za-e])(?=[)}}.:,])"
    rf"|(?i:{_CORRECTION}[,.:!]{{1,3}} (?:it{_IS} |I meant? )?){_NAMED_LETTER}{_CAPITAL_AT_END}"
)
# "I choose B", "B is correct", "B. dog - correct"
_PREFERRED = regex.compile(
    rf"(?i:\bI(?:'d|'ll| would| will)? (?:choose|pick|select|go with|go for|say)\b:?|[选選][择擇]?:?){_NAMED_LETTER}"
    rf"|{_LETTER}{_CLOSE}(?: \([^()\n]{{1,80}}\))?(?i:{_IS}{_ADVERB} (?:the |my )?(?:{_RIGHT}|answer)\b|(?:选项)?正确)"
    rf"|^{_OPEN}{_LETTER}[.):][^\n]{{0,200}}[-:(] ?(?i:correct)\W{{0,3}}$",
    regex.MULTILINE,
)
# "B. Paris", "B, because ..."
_LEADING = regex.compile(
    rf"\A{_NAMED_LETTER}(?=[)\]}}\"'.,:;!\n]|$| ?[-—(]| (?:because|since|as)\b|选项|です|입니다| (?=\p{{Han}}))"
)
# "So it is B.", "So it is (B) Paris.", or "B" after everything else
_CONCLUDED = regex.compile(
    rf"(?i:{_THEREFORE}(?:[^.\n]{{0,160}}?(?:{_IS}| are| to):?)?,?\s){_NAMED_LETTER}{_CAPITAL_AT_END}"
    rf"|(?i:{_THEREFORE}[^.\n]{{0,160}}?(?:{_IS}| are):?\s)(?=\(.\)|[A-Z]\)){_NAMED_LETTER}"
    rf"|(?<=\n|[.!?] )(?!{_CUT_OFF}){_NAMED_LETTER}(?<=[A-Z]){_CLOSE}\.?\Z"
)
# "option B", "(B)", "It is B."
_MENTIONED = regex.compile(
    rf"\b{_OPTION}:?{_OPEN}{_LETTER}"
    rf"|(?:(?<=[(\[])|(?<=^|\n|: ))(?=.[)\].:]){_LETTER}"
    rf"|(?i:{_IS}{_ADVERB}|\b(?:think|believe|guess|answer|choose|\w{{3,12}}ly)|:):?"
    rf" {_OPEN}{_LETTER}{_CAPITAL_AT_END}"
)

# What surrounds a letter. These are matched from its position, so a leading `.` is the letter itself.
_NEGATION = r"(?i:\bnot|n't|\bneither|\bnor|\bexcept|rather than|\b(?:eliminate|rule out|exclude)s?|不是|不选|排除)"
# "not A", "if the answer is A", "A?", "A is wrong", "A. cat - wrong"
_REJECTED = regex.compile(
    rf"(?<={_NEGATION}(?: be| choose| pick)?{_OPEN}(?:{_OPTION}{_OPEN})?)"
    rf"|(?<=(?i:\bif|\bwhether|(?:\bnot|n't) (?:think|believe|say)|\bwrong|\bincorrect)(?: that)?(?: the)?"
    rf"(?: {_RIGHT})? (?i:answer|option|choice|it){_IS}{_OPEN})"
    rf"|.{_CLOSE}(?:\?|[.:]?(?: \([^()\n]{{1,80}}\))?(?i: (?:is|are)(?: also)? (?:wrong|incorrect|false)))"
    rf"|.{_CLOSE}(?: \([^()\n]{{1,80}}\))? (?:is|are)(?: not|n't)"
    rf"|(?<=(?:^|\n){_OPEN}).[.):][^\n]{{0,200}}[-:(] ?(?i:incorrect|wrong)\b"
    rf"|.(?:选项)?(?:错误|不正确|不对)"
)
# "A and C are wrong"
_REJECTED_WITH_OTHERS = regex.compile(
    rf".(?:{_CLOSE}(?:,|,? and|,? or){_OPEN}[A-Z]){{1,8}}{_CLOSE} are(?: all| both)?(?: wrong| incorrect| false| not)"
)
_OR = r"(?i:\b(?:(?:or|and/or)(?: (?:also|else|it's|it is))?|(?:or )?(?:maybe|perhaps|possibly))\b|或者?|还是)"
_AND = r"(?i:\band\b(?: also)?|\bas well as|\bbut(?= \(?.\)? is also)|[&和与及])"
_OPTION_TEXT = r"(?: ?\([^()\n]{1,80}\)|(?<=[.):])(?: (?!because|since)[^\s.,]{1,30}){1,6}?(?<! [A-Za-z]))"
# What stands between the letters in "A (cat) or B", "A. cat, C. bird", "A, C", and letters on lines of their own.
_SEPARATOR = (
    rf"[.:]?{_OPTION_TEXT}?[.,]? ?(?:\(?{_OR}|{_AND})"
    rf"|[.:]?{_OPTION_TEXT}(?:[,;] (?=\(?[A-Z][.)] \S)| (?=\([A-Z]\) \S))"
    rf"|(?: ?\([^()\n]{{1,80}}\))? ?[,;|]| - | |(?<=\))(?=\()"
    rf"|[.:]?\s(?={_OPEN}.{_CLOSE}\.?(?:\n|$))"
)
_NEXT_IN_LIST = regex.compile(rf".{_CLOSE}(?:{_SEPARATOR}){_NAMED_LETTER}")
_PREVIOUS_IN_LIST = regex.compile(
    rf"(?<={_ALONE}{_CLOSE}(?:,? ?(?:{_OR}|{_AND})|,|\.?\n|\.? ){_OPEN}(?:{_OPTION}{_OPEN})?)"
)
# Words between two statements that withdraw the first.
_TAKEN_BACK = regex.compile(rf"(?i){_CORRECTION}|\b(?:but|however|final|correct answer|mistake)\b|不对|更正|最终")
# The C in "The answer is B, and C is a bird."
_IS_DISCUSSED = regex.compile(rf".{_CLOSE} (?:is|are|does|has|would|was)\b(?! (?:also|correct|right))")
# The start of an option in a list: "B.", "B)", "B:"
_LABEL = regex.compile(rf"{_LETTER}(?:[)\].:]|[\"']:| - |,(?=\p{{Han}}))")
_EXPLANATION = regex.compile(r"(?i)\b(?:explanation|reason|because|since|while|whereas|but|option|other)s?\b|因为|解析")

# These are matched against a whole text.
_BARE_LETTER = regex.compile(rf"{_OPEN}<?([A-Za-z])>?{_CLOSE}[.:!]?{_CLOSE}")
_ANSWER_TEXT = regex.compile(
    rf"(?i:the )?(?i:{_RIGHT} )?{_ANSWER_IS}(.+)|\\boxed\{{++([^{{}}]++)\}}++\.?", regex.DOTALL
)
_MARKUP = regex.compile(
    r"[*`$✅✔✓→\ufe0f]|\b_++|(?<!_)_++\b|\\[()\[\]]|\\(?:text|math)[a-z]{0,6}|<[a-z_]{1,20}>(?!$)|</[a-z_]{1,20}>"
)


def without_markup(text: str) -> str:
    """`text` without Markdown, LaTeX and HTML marks, with single spaces and no empty lines."""
    lines = _MARKUP.sub("", with_ascii_punctuation(text).replace("\\ ", " ")).splitlines()
    return "\n".join(filter(None, (" ".join(line.split()).lstrip("#>• ").removeprefix("- ") for line in lines)))


def bare_letter(text: str) -> str | None:
    """The letter of a text that is nothing else, such as "b" or "(B)."."""
    match = _BARE_LETTER.fullmatch(text)
    return match[1].upper() if match else None


def states_letter(text: str) -> bool:
    return _STATED.search(text) is not None


def stated_text(text: str) -> str | None:
    """What follows "The answer is" at the start of `text`, or what its box holds."""
    match = _ANSWER_TEXT.fullmatch(text)
    return match[1] or match[2] if match else None


def read_letter(text: str) -> str | None:
    """The letter in upper case, or None if `text` gives none or several. `text` must be without markup."""
    if letter := bare_letter(text):
        return letter
    for pattern in (_STATED, _PREFERRED):
        if positions := _find_letters(pattern, text):
            return _last_statement(text, positions)
    for pattern in (_LEADING, _CONCLUDED):
        positions = _find_letters(pattern, text)
        if positions and not _is_one_of_several(text, positions[-1]):
            return text[positions[-1]].upper()
    positions = _find_letters(_LEADING, text) + _find_letters(_MENTIONED, text)
    positions = [position for position in positions if not _REJECTED_WITH_OTHERS.match(text, position)]
    if len({text[position].upper() for position in positions}) != 1 or _is_one_of_several(text, positions[0]):
        return None
    return text[positions[0]].upper()


def _find_letters(pattern: regex.Pattern[str], text: str) -> list[int]:
    """The positions of the letters that `pattern` finds, without those that the text rejects or only asks about."""
    positions = (match.start("letter") for match in pattern.finditer(text))
    return [position for position in positions if not _REJECTED.match(text, position)]


def _last_statement(text: str, positions: list[int]) -> str | None:
    """The letter of the last statement. If an earlier one has another letter, the text must take that back."""
    last, letter = positions[-1], text[positions[-1]].upper()
    others = [position for position in positions if text[position].upper() != letter]
    if others and not _TAKEN_BACK.search(text, others[-1], last):
        return None
    return None if _is_one_of_several(text, last) else letter


def _is_one_of_several(text: str, position: int) -> bool:
    """Whether the letter at `position` is in a list such as "A, C" or "A or B", or begins an echo of the options."""
    if _PREVIOUS_IN_LIST.match(text, position):
        return True
    if following := _NEXT_IN_LIST.match(text, position):
        other = following.start("letter")
        is_offered = not any(cue.match(text, other) for cue in (_REJECTED, _REJECTED_WITH_OTHERS, _IS_DISCUSSED))
        if is_offered and text[other].upper() != text[position].upper():
            return True
    return _begins_echo(text, position)


def _begins_echo(text: str, position: int) -> bool:
    """Whether the letter labels an option, and the label of another follows before any explanation."""
    if not (label := _LABEL.match(text, position)):
        return False
    explanation = _EXPLANATION.search(text, position)
    for other in _LABEL.finditer(text, label.end()):
        start = other.start()
        begins_line = text[max(start - 2, 0) : start].rstrip("([").endswith("\n")
        is_next = ord(other["letter"]) == ord(label["letter"]) + 1 and other.end() < len(text)
        if other["letter"] == label["letter"] or not (begins_line or is_next):
            continue
        if _REJECTED.match(text, start) or _IS_DISCUSSED.match(text, start):
            return False
        option_text = text[label.end() : start].strip("([\n ")
        if begins_line and option_text and "\n" not in option_text:
            return True
        has_own_text = text[label.end() : label.end() + 1] != "\n"
        return has_own_text and not (explanation and explanation.start() < start)
    return False
