"""The tables of docs/transformers.md, which the tests hold to what they find."""

import re

from ..helpers import ROOT


def _page():
    return (ROOT / "docs/transformers.md").read_text(encoding="utf-8")


def differences():
    """The bold name of each deliberate difference, without its full stop."""
    return set(re.findall(r"^\| \*\*(.+?)\.\*\*", _page(), re.MULTILINE))


def counts(heading, family):
    """The cells after the first in the row for `family`, in the table under `heading`."""
    section = _page().partition(f"### {heading}\n")[2].partition("\n#")[0]
    [row] = [line for line in section.splitlines() if line.startswith(f"| {family} |")]
    return [cell.strip() for cell in row.strip("|").split("|")][1:]
