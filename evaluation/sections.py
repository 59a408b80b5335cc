"""The figures of `polyvlm eval` as tables and sentences. The command prints them, and the report shows the same."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .classes import NO_CLASS, Confusion
from .metrics import CONFIDENCE, ERROR_RATES, merit
from .review import TARGET_ACCURACY, Passed, Review, ReviewCurve
from .scores import ModelScores, Scores

_LONGEST_ANSWER = 60  # Characters of a constant answer that are shown.
_COMMONEST_CONFUSIONS = 20


@dataclass
class Section:
    """A table whose first column names its rows, and the sentences below it."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: list[str] = field(default_factory=list)
    is_matrix: bool = False
    curve: ReviewCurve | None = None


def direction(metric: str) -> str:
    return "lower is better" if metric in ERROR_RATES else "higher is better"


def constant_notes(scores: Scores) -> list[str]:
    """What a constant answer scores, and whether the model beats it."""
    constant, notes = scores.constant, []
    for answer in dict.fromkeys(constant.answers.values()):
        names = [name for name, text in constant.answers.items() if text == answer]
        shown = f'"{answer[:_LONGEST_ANSWER]}{"..." * (len(answer) > _LONGEST_ANSWER)}"'
        if "json_fields" in names and constant.fields:
            shown = "with the commonest value of each field"
        figures = " and ".join(f"{name} {constant.metrics[name]:.4f}" for name in names)
        notes.append(f"Always answering {shown} scores {figures}.")
    values = scores.model.metrics
    if unbeaten := [name for name in values if merit(name, values[name]) <= merit(name, constant.metrics[name])]:
        notes.append(f"By {' and '.join(unbeaten)}, the model is no better than a constant answer.")
    return notes


def sections(scores: Scores, largest_matrix: int) -> Iterator[Section]:
    """Past `largest_matrix` classes, the worst come first, and a list takes the place of the confusion matrix."""
    model = scores.model
    if model.fields:
        yield _fields(scores)
    if model.classes:
        is_small = len(model.classes) <= largest_matrix
        yield _classes(scores, worst_first=not is_small)
        yield _matrix(model.confusion) if is_small else _confusions(model.confusion)
    for unit, review in model.review.items():
        yield _review(unit, review, model)
    if not model.review:
        yield Section("Review", notes=["No complete reply has a confidence, so there is no threshold to choose."])


def _fields(scores: Scores) -> Section:
    base, model = scores.base, scores.model
    sides = {"Base": base.fields, "Tuned": model.fields} if base else {"Model": model.fields}
    sides["Constant"] = scores.constant.fields
    rows = [[name, *(_percent(side.get(name)) for side in sides.values())] for name in model.fields]
    rule = "apart from case and punctuation" if scores.normalize else "letter for letter"
    note = f"A field is right if it equals the reference, {rule}."
    return Section("Accuracy of each field", ["Field", *sides], rows, [note])


def _classes(scores: Scores, worst_first: bool) -> Section:
    classes, base = scores.model.classes, scores.base
    names = (
        sorted(classes, key=lambda name: (not classes[name].examples, classes[name].f1 or 0))
        if worst_first
        else classes
    )
    rows = []
    for name in names:
        entry = classes[name]
        values = [entry.precision, entry.recall, entry.f1, *([base.classes[name].f1] if base else [])]
        rows.append([name, f"{entry.examples:,}", *map(_percent, values)])
    header = ["Class", "Count", "Precision", "Recall", "F1", *(["Base F1"] if base else [])]
    section = Section("Classes, the worst first" if worst_first else "Classes", header, rows)
    if unseen := sum(not entry.examples for entry in classes.values()):
        section.notes.append(f"Classes without an example, which the macro F1 leaves out: {unseen:,}.")
    if outside := sum(replies.get(NO_CLASS, 0) for replies in scores.model.confusion.values()):
        section.notes.append(f"Replies that are none of the classes, and so are wrong: {outside:,}.")
    return section


def _matrix(confusion: Confusion) -> Section:
    columns = [*confusion, *[NO_CLASS] * any(NO_CLASS in replies for replies in confusion.values())]
    rows = [[name, *(f"{replies.get(reply, 0):,}" for reply in columns)] for name, replies in confusion.items()]
    note = "Each row is a reference, and each column a reply."
    return Section("Confusion matrix", ["", *columns], rows, [note], is_matrix=True)


def _confusions(confusion: Confusion) -> Section:
    counts = Counter({(name, reply): n for name, row in confusion.items() for reply, n in row.items() if reply != name})
    rows = [[name, reply, f"{count:,}"] for (name, reply), count in counts.most_common(_COMMONEST_CONFUSIONS)]
    note = "scores.json has the whole confusion matrix." if rows else "No class is taken for another."
    return Section("The commonest confusions", ["Reference", "Reply", "Count"], rows, [note])


def _review(unit: str, review: Review, model: ModelScores) -> Section:
    rows = [
        [_threshold(entry), f"{entry.passed:,} ({entry.share:.0%})", _percent(entry.accuracy), _interval(entry)]
        for entry in review.thresholds
    ]
    header = ["Threshold", "Pass", "Accuracy", f"{CONFIDENCE:.0%} interval"]
    section = Section(f"{unit.capitalize()} that pass without review", header, rows, curve=model.curves[unit])
    notes, target = section.notes, f"{TARGET_ACCURACY:.0%}"
    if unit == "rows":
        rule = "all its fields are" if model.fields else f"its {next(iter(model.metrics))} score is perfect"
        notes.append(f"A row is right if {rule}.")
    if missing := review.total - review.thresholds[0].passed:
        notes.append(f"{unit.capitalize()} that are cut off or have no confidence, and so never pass: {missing:,}.")
    if review.auroc is not None:
        notes.append(f"Confidence tells right {unit} from wrong ones with an AUROC of {review.auroc:.3f}.")
    if review.lowest:
        flag = f"--review-below {_threshold(review.lowest)}"
        notes.append(f"For {target} accuracy, give {flag} to predict. {_passing(review.lowest, unit, review.total)}")
    else:
        notes.append(f"No threshold makes {target} of the passing {unit} right.")
    if checked := review.checked:
        notes.append(f"You gave the threshold {_threshold(checked)}. {_passing(checked, unit, review.total)}")
        if checked.interval and checked.interval[1] < TARGET_ACCURACY:
            notes[-1] += f" That falls short of {target}."
    return section


def _passing(entry: Passed, unit: str, total: int) -> str:
    if not entry.passed:
        return f"Then no {unit} pass."
    return (
        f"Then {entry.passed:,} of {total:,} {unit} pass ({entry.share:.0%}), and {_percent(entry.accuracy)} of those "
        f"are right ({_interval(entry)})."
    )


def _threshold(entry: Passed) -> str:
    """With all its digits, since a rounded threshold would let other rows pass."""
    return str(entry.threshold)


def _interval(entry: Passed) -> str:
    return " to ".join(map(_percent, entry.interval)) if entry.interval else "-"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"
