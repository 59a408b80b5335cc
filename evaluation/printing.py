"""What `polyvlm eval` prints."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size

from ..utils.errors import printable
from .metrics import CONFIDENCE, ERROR_RATES
from .scores import Scores
from .sections import constant_notes, direction, sections

_LARGEST_MATRIX, _MOST_ROWS, _WIDEST_CELL, _WIDEST_MATRIX_COLUMN = 12, 20, 40, 12


def describe_scores(scores: Scores) -> str:
    return "\n".join(_lines(scores))


def _lines(scores: Scores) -> Iterator[str]:
    metrics = scores.model.metrics
    for name in metrics:
        note = f"  ({direction(name)})" if name in ERROR_RATES else ""
        yield f"{name:<{max(map(len, metrics))}}  {_figures(scores, name)}{note}"
    yield from constant_notes(scores)
    for side in filter(None, (scores.model, scores.base)):
        if side.cut_off:
            yield f"--max-new-tokens cut off {side.cut_off:,} replies of {side.model}."
        if side.no_choice is not None:
            yield f"{side.no_choice:,} replies of {side.model} named no choice, or several."
    for section in sections(scores, _LARGEST_MATRIX):
        yield f"\n{section.title}"
        if section.rows:
            widest = _WIDEST_MATRIX_COLUMN if section.is_matrix else _WIDEST_CELL
            yield from _aligned([section.header, *section.rows[:_MOST_ROWS]], widest)
        if len(section.rows) > _MOST_ROWS:
            yield f"The report has {len(section.rows) - _MOST_ROWS:,} more."
        yield from section.notes


def _figures(scores: Scores, name: str) -> str:
    if not scores.base:
        return f"{scores.model.metrics[name]:.4f}"
    low, high = scores.interval[name]
    return (
        f"base {scores.base.metrics[name]:.4f}  tuned {scores.model.metrics[name]:.4f}  "
        f"difference {scores.difference[name]:+.4f} ({CONFIDENCE:.0%} interval: {low:+.4f} to {high:+.4f})"
    )


def _aligned(rows: Sequence[Sequence[str]], widest: int) -> Iterator[str]:
    """The first column is aligned left, and the others right."""
    cells = [[_fitted(text, widest if place else _WIDEST_CELL) for place, text in enumerate(row)] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for name, *values in cells:
        padded = (" " * (width - cell_len(text)) + text for text, width in zip(values, widths[1:], strict=True))
        yield "  ".join(["", set_cell_size(name, widths[0]), *padded])


def _fitted(text: str, width: int) -> str:
    text = printable(" ".join(text.split()))
    return text if cell_len(text) <= width else f"{set_cell_size(text, width - 3)}..."
