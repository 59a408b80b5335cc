"""`report.html`: the scores, and every example with its media and the replies, in one file without scripts."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from ..data.dataset import Examples
from ..data.layouts import question_of
from ..processors.core.messages import Media, Message, parse_messages
from ..processors.core.task import Task
from ..processors.media.sources import describe
from ..utils.atomic_files import replacing
from ..utils.errors import InputError
from .metrics import CONFIDENCE, merit
from .outcome import Outcome
from .plot import review_plot
from .previews import previews_of
from .scores import Scores
from .sections import constant_notes, direction, sections

MEDIA_BYTES = 100 * 2**20  # Further media is only named, so that a browser can open the file.
_LARGEST_MATRIX = 40


def is_report(path: Path) -> bool:
    """Whether `write_report` wrote the file."""
    with path.open("rb") as file:
        start = file.read(1024)
    return b"<title>Scores on " in start and b"default-src 'none'; img-src data:" in start


def write_report(path: Path, scores: Scores, outcomes: Sequence[Outcome], examples: Examples, task: Task) -> None:
    metrics = list(scores.model.metrics)

    def worst_first(outcome: Outcome) -> list[float]:
        """Among equal scores, the examples on which the base model did better come first."""
        tuned, *base = ([merit(name, side[name].value) for name in metrics] for side in outcome.scores)
        return [*tuned, *(-value for values in base for value in values)]

    scored = sorted((outcome for outcome in outcomes if not outcome.error), key=worst_first)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))
    page = template.stream(
        scores=scores,
        metrics=metrics,
        confidence=CONFIDENCE,
        direction=direction,
        notes=constant_notes(scores),
        sections=sections(scores, _LARGEST_MATRIX),
        plot=review_plot,
        task=task.describe() if task else None,
        examples=_shown(scored, examples, task),
    )
    with replacing(path) as draft:
        page.dump(str(draft), "utf-8", "backslashreplace")


def _shown(outcomes: Sequence[Outcome], examples: Examples, task: Task) -> Iterator[tuple[str, list[Message], Outcome]]:
    """For each outcome its place, its messages with previews of their media, and the outcome itself."""
    room = MEDIA_BYTES

    def shown(media: Media) -> dict[str, object]:
        nonlocal room
        try:
            previews = previews_of(media) if room > 0 else []
        except InputError:
            previews = []
        room -= sum(map(len, previews))
        return {"name": f"{media.modality} {describe(_relative(media.source))}", "previews": previews}

    for outcome in outcomes:
        messages = task.complete(parse_messages(question_of(examples[outcome.index])))
        for message in messages:
            message["content"] = [shown(part) if isinstance(part, Media) else part for part in message["content"]]
        yield examples.place(outcome.index), messages, outcome


def _relative(source: object) -> object:
    """A file below the working folder is named from there, so that the name holds when that folder is moved."""
    if isinstance(source, str) and Path(source).is_relative_to(folder := Path.cwd()):
        return Path(source).relative_to(folder)
    return source
