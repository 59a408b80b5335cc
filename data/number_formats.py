"""Showing a number or a date as Excel does under its format, in English: 1,234.50 or 05 Mar 2018."""

import re
from datetime import date
from decimal import ROUND_HALF_UP, Decimal, localcontext

from .values import BadCell

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|general|e[+-]|.', re.IGNORECASE | re.DOTALL)
_PLACEHOLDERS = ("0", "#", "?", ".", ",", "e+", "e-", "general", "@")
_DATE_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|d+|m+|y+|.', re.IGNORECASE | re.DOTALL)
_DATE_CODES = {"dd": "%d", "ddd": "%a", "dddd": "%A", "mm": "%m", "mmm": "%b", "mmmm": "%B", "yy": "%y", "yyyy": "%Y"}
_SYSTEM_DATE = "mm-dd-yy"  # openpyxl's name for the format that shows a date as the reader's computer is set to.
_ENGLISH = re.compile(r"\[\$-(en-\w+|[0-9a-f]{1,2}09)\]", re.IGNORECASE)


def format_number(value: float, code: str) -> str:
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits.
    if code == "General":
        return f"{number:f}"
    sections: list[list[str]] = [[]]  # For positive numbers, negative numbers, zero and text.
    for token in _TOKEN.findall(code.replace(")_(", ");_(")):  # openpyxl's accounting format lacks its semicolons.
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    index = 1 if number < 0 else 2 if number == 0 else 0
    index = index if index < len(sections) and "@" not in sections[index] else 0
    tokens = sections[index]
    if re.search(r"\[[<>=]|[?#0]/[?#\d]", code):
        return BadCell(f"the number {number:f} in the format {code}, whose fractions and conditions are not applied")
    texts = list(map(_literal, tokens))
    places = [position for position, token in enumerate(tokens) if token.lower() in _PLACEHOLDERS]
    digits = _digits(abs(number).scaleb(2 * tokens.count("%")), "".join(tokens[place] for place in places).lower())
    sign = "-" if number < 0 and index == 0 and digits.strip("0.,") else ""
    for place in reversed(places):  # From the right, since text may stand between the digits, as in 000-0000.
        texts[place], digits = (digits, "") if place == places[0] else (digits[-1:], digits[:-1])
    return sign + "".join(texts).strip()


def format_date(day: date, code: str) -> str | None:
    """None if the format has a time, or if what it shows depends on the computer or on another language."""
    if code == _SYSTEM_DATE:
        return None
    parts = {name: day.strftime(directive) for name, directive in _DATE_CODES.items()}
    parts |= {"d": str(day.day), "m": str(day.month)}
    tokens = _DATE_TOKEN.findall(_ENGLISH.sub("", code).partition(";")[0])
    if any(re.match(r"[a-z\[]", token.lower()) and token.lower() not in parts for token in tokens):
        return None
    return "".join(parts.get(token.lower()) or _literal(token) for token in tokens).strip()


def _digits(number: Decimal, pattern: str) -> str:
    if pattern in ("general", "@"):
        return f"{number:f}"
    whole, point, fraction = re.split("e[+-]", pattern)[0].rstrip(",").partition(".")
    if "e" in pattern:
        return f"{float(number):.{len(fraction)}E}"
    with localcontext(rounding=ROUND_HALF_UP):
        number = number.scaleb(-3 * (len(pattern) - len(pattern.rstrip(","))))  # Each last comma divides by 1,000.
        integer, _, decimals = f"{number:{',' * (',' in whole)}.{len(fraction)}f}".partition(".")
    return integer.lstrip("0").zfill(whole.count("0")) + point + decimals.rstrip("0").ljust(fraction.count("0"), "0")


def _literal(token: str) -> str:
    """The text that a token shows. Padding and colours show none, and [$€-407] shows its currency sign."""
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    return "" if token[0] in "[_*" else token[1:] if token[0] == "\\" else token.strip('"')
