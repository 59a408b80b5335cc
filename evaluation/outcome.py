"""What `polyvlm eval` knows of one example."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..inference.prediction_file import Line
from .fields import Field
from .metrics import Score


@dataclass(frozen=True)
class Outcome:
    """`lines`, `scores` and `fields` have an entry for the model, and then one for its base."""

    index: int
    lines: Sequence[Line]
    references: Sequence[str] = ()
    scores: Sequence[dict[str, Score]] = ()
    fields: Sequence[dict[str, Field]] = ()
    error: str | None = None
