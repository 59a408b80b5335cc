"""The figures of `polyvlm eval`, for the model, for its base and for a constant answer."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import starmap

from ..inference.prediction_file import Line
from ..inference.review import needs_review
from .baseline import best_constant
from .choices import names_no_choice
from .classes import ClassScores, Confusion, class_scores, confusion_matrix
from .fields import compare_fields, field_accuracy
from .metrics import ERROR_RATES, Score, overall, paired_interval, score_reply
from .outcome import Outcome
from .review import Judged, Review, ReviewCurve


@dataclass
class ModelScores:
    """`curves` and `review` have the keys "rows" and "fields", where those have a confidence."""

    model: str
    metrics: dict[str, float]
    cut_off: int
    no_choice: int | None = None
    fields: dict[str, float] = field(default_factory=dict)
    confusion: Confusion = field(default_factory=dict)
    classes: dict[str, ClassScores] = field(default_factory=dict)
    curves: dict[str, ReviewCurve] = field(default_factory=dict)
    review: dict[str, Review] = field(default_factory=dict)

    def to_dict(self) -> dict[str, object]:
        details: dict[str, object] = {
            "fields": self.fields,
            "classes": {name: asdict(scores) for name, scores in self.classes.items()},
            "confusion": self.confusion,
            "review": {unit: asdict(review) for unit, review in self.review.items()},
        }
        counts = {"cut_off": self.cut_off} | ({} if self.no_choice is None else {"no_choice": self.no_choice})
        return {**self.metrics, "model": self.model, **counts, **{key: part for key, part in details.items() if part}}


@dataclass
class ConstantScores:
    """For each metric the best constant answer and its score."""

    answers: dict[str, str]
    metrics: dict[str, float]
    fields: dict[str, float]

    def to_dict(self) -> dict[str, object]:
        return {**self.metrics, "answers": self.answers, **({"fields": self.fields} if self.fields else {})}


@dataclass
class Scores:
    data: str
    normalize: bool
    examples: int
    errors: list[str]
    model: ModelScores
    constant: ConstantScores
    base: ModelScores | None = None
    difference: dict[str, float] = field(default_factory=dict)
    interval: dict[str, tuple[float, float]] = field(default_factory=dict)

    def to_dict(self) -> dict[str, object]:
        """The content of `scores.json`."""
        content = self.model.to_dict() | {"data": self.data, "normalize": self.normalize, "examples": self.examples}
        content |= {"errors": len(self.errors), "constant": self.constant.to_dict()}
        if self.base:
            content |= {"base": self.base.to_dict(), "difference": self.difference, "interval": self.interval}
        return content


@dataclass(frozen=True)
class Scoring:
    """How replies are scored. `choices` are the task's, and `review_below` is a threshold to check."""

    metrics: Sequence[str]
    normalize: bool = False
    choices: Sequence[str] = ()
    review_below: float | None = None

    def score(self, outcome: Outcome, references: Sequence[str]) -> Outcome:
        replies = [line["prediction"] for line in outcome.lines]
        scores = [score_reply(reply, references, self.metrics, self.normalize, self.choices) for reply in replies]
        has_fields = "json_fields" in self.metrics
        fields = [compare_fields(reply, references, self.normalize) if has_fields else {} for reply in replies]
        return replace(outcome, references=references, scores=scores, fields=fields)

    def summarize(self, outcomes: Sequence[Outcome], data: str, models: Sequence[str]) -> Scores:
        """`models` names the model and then any base. At least one of the `outcomes` must have no error."""
        scored = [outcome for outcome in outcomes if not outcome.error]
        errors = [outcome.error for outcome in outcomes if outcome.error]
        model, *bases = (self._model_scores(scored, side, name) for side, name in enumerate(models))
        constant = self._constant_scores(scored)
        scores = Scores(data, self.normalize, len(scored), errors, model, constant, next(iter(bases), None))
        for name in self.metrics if bases else ():
            scores.difference[name] = model.metrics[name] - bases[0].metrics[name]
            scores.interval[name] = paired_interval(_column(scored, 1, name), _column(scored, 0, name))
        return scores

    def _model_scores(self, outcomes: Sequence[Outcome], side: int, model: str) -> ModelScores:
        values = {name: overall(_column(outcomes, side, name)) for name in self.metrics}
        cut_off = sum(outcome.lines[side]["finish_reason"] == "length" for outcome in outcomes)
        scores = ModelScores(model, values, cut_off, fields=field_accuracy([each.fields[side] for each in outcomes]))
        replies = [(outcome.lines[side]["prediction"], outcome.references) for outcome in outcomes]
        if "choice" in self.metrics:
            scores.no_choice = sum(starmap(names_no_choice, replies))
        if "f1" in self.metrics:
            scores.confusion = confusion_matrix(replies, self.choices)
            scores.classes = class_scores(scores.confusion)
        for unit, items in self._judged(outcomes, side).items():
            if any(item.confidence is not None for item in items):
                scores.curves[unit] = ReviewCurve(items)
                scores.review[unit] = scores.curves[unit].summarize(self.review_below)
        return scores

    def _judged(self, outcomes: Sequence[Outcome], side: int) -> dict[str, list[Judged]]:
        """A row is right if all its fields are. Without fields, it must have the first metric's best score."""
        rows, fields, metric = [], [], self.metrics[0]
        for row, outcome in enumerate(outcomes):
            line, results = outcome.lines[side], outcome.fields[side]
            fields += [Judged(row, _confidence(line, name), result.is_right) for name, result in results.items()]
            if results:
                is_right = all(result.is_right for result in results.values())
            else:
                is_right = outcome.scores[side][metric].value == (0 if metric in ERROR_RATES else 1)
            rows.append(Judged(row, _confidence(line), is_right))
        return {"rows": rows, "fields": fields}

    def _constant_scores(self, outcomes: Sequence[Outcome]) -> ConstantScores:
        references = [outcome.references for outcome in outcomes]
        best = {name: best_constant(references, name, self.normalize, self.choices) for name in self.metrics}
        answers = {name: answer for name, (answer, _) in best.items()}
        fields = {}
        if answer := answers.get("json_fields"):
            fields = field_accuracy([compare_fields(answer, texts, self.normalize) for texts in references])
        return ConstantScores(answers, {name: score for name, (_, score) in best.items()}, fields)


def _confidence(line: Line, name: str | None = None) -> float | None:
    """The confidence of a reply or of its field `name`, or None if `predict` would mark it at any threshold."""
    if needs_review(line, 0, name):
        return None
    return line["confidence"] if name is None else line["field_confidence"][name]


def _column(outcomes: Sequence[Outcome], side: int, metric: str) -> list[Score]:
    return [outcome.scores[side][metric] for outcome in outcomes]
