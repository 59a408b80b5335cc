"""Finding molecules and protein sequences in plain text, by the rules that Intern-S1 was trained with.

The rules are heuristics with quirks. They decide token ids, so the quirks stay. Time is linear in the text.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from string import ascii_letters

_ELEMENTS = "HeLiBeNeNaMgAlSiClArCaScTiCrMnFeCoNiCuZnGaGeAsSeBrKrRbSrZrNbMoTcRuRhPdAgCdInSnSbTeXeCsBaLaCePrNdPmSmEuGd"
_ELEMENTS += "TbDyHoErTmYbLuHfTaReOsIrPtAuHgTlPbBiPoAtRnFrRaAcThPaNpPuAmCmBkCfEsFmMdNoLrRfDbSgBhHsMtDsRgCnNhFlMcLvTsOg"
_TWO_LETTER_ELEMENTS = frozenset(re.findall("..", _ELEMENTS))
_ATOM_LETTERS = "BCFHIKNOPSUVWYbcnops"
_SHORT_UNITS = frozenset(_ATOM_LETTERS + "0123456789().=-#@$%*:+/\\")
_NOT_AT_AN_END = ":.="
_FEWEST_UNITS = 10
_FEWEST_LETTERS = 5

_BOND = r"[-=#:/\\.$]"
_MISPLACED_BOND = re.compile(rf"\A{_BOND}|{_BOND}\Z|{_BOND}{_BOND}")
_BRACKET = re.compile(r"\[([^\]]+)\]")
_RING_LABEL = re.compile(r"%[0-9]{2}|[0-9]")
_CHAIN = re.compile(rf"(?:Cl|Br|[BCNOPSFIbcnosp()0-9]|{_BOND}|%[0-9]{{2}})*+")
_PROTEIN = re.compile("[A-Z]{27,}")


def find_proteins(text: str) -> Iterator[tuple[int, int]]:
    return (match.span() for match in _PROTEIN.finditer(text))


def find_molecules(text: str, is_valid: Callable[[str], bool]) -> Iterator[tuple[int, int]]:
    """The start and end of each SMILES string in `text`."""
    for start, end in _candidates(text):
        inside_word = any(letter in ascii_letters for letter in text[max(start - 1, 0) : start] + text[end : end + 1])
        candidate = text[start:end]
        if not inside_word and sum(map(candidate.count, ascii_letters)) >= _FEWEST_LETTERS and is_valid(candidate):
            yield start, end


def _candidates(text: str) -> Iterator[tuple[int, int]]:
    """The leftmost longest runs of enough units."""
    # For the run that starts at each position: its units and its end, without those that cannot end it. Working
    # backwards reads each character once; a regular expression would read a long run again from each "[" before it.
    units, ends = [0] * (len(text) + 1), [0] * (len(text) + 1)
    closing = -1
    for start in reversed(range(len(text))):
        character = text[start]
        if character == "]":
            closing = start
        if character == "[" and closing > start + 1:
            after = closing + 1
        elif text[start : start + 2] in _TWO_LETTER_ELEMENTS:
            after = start + 2
        elif character in _SHORT_UNITS:
            after = start + 1
        else:
            continue
        if units[after]:
            units[start], ends[start] = units[after] + 1, ends[after]
        elif character not in _NOT_AT_AN_END:
            units[start], ends[start] = 1, after

    resume = 0
    for start, count in enumerate(units):
        if count >= _FEWEST_UNITS and start >= resume and text[start] not in _NOT_AT_AN_END:
            resume = ends[start]
            yield start, resume


def follows_smiles_rules(candidate: str) -> bool:
    """The authors' test of a candidate where RDKit is absent."""
    pieces = _BRACKET.split(candidate)
    chains, brackets = pieces[::2], pieces[1::2]
    if _MISPLACED_BOND.search(candidate) or not all(map(_CHAIN.fullmatch, chains)) or not _are_atoms(brackets):
        return False
    depth = 0
    for parenthesis in re.findall("[()]", candidate):
        depth += 1 if parenthesis == "(" else -1
        if depth < 0:
            return False
    labels = Counter(label for chain in chains for label in _RING_LABEL.findall(chain))
    if any(count % 2 for count in labels.values()):
        return False
    return bool(labels) or re.search("[A-Z]", candidate) is not None


def _are_atoms(brackets: list[str]) -> bool:
    if any("[" in bracket for bracket in brackets):
        return False
    # Only the first bracket is looked at closely.
    if brackets and (re.search("[A-GI-Za-z]{3}|[0-9]{4}", brackets[0]) or len(re.findall("[0-9]+", brackets[0])) > 2):
        return False
    for bracket in brackets:
        if "(" in bracket or ")" in bracket:
            return False
        if bracket[0] in _ATOM_LETTERS or bracket[:2] in _TWO_LETTER_ELEMENTS:
            break
    return True


def parses_with_rdkit(candidate: str) -> bool:
    from rdkit import Chem, rdBase

    with rdBase.BlockLogs():
        return Chem.MolFromSmiles(candidate) is not None
