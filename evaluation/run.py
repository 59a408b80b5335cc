"""One run of `polyvlm eval`: predict with a model and its base, score both, and write the results."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from ..data.dataset import Examples, list_errors
from ..data.layouts import references_of
from ..inference.prediction_file import Line, PredictionFile, check_output, claim_predictions, read_lines
from ..inference.run import Run
from ..utils.atomic_files import write_json
from ..utils.distributed import on_main, say
from ..utils.errors import InputError, located
from .baseline import default_metric
from .outcome import Outcome
from .report import is_report, write_report
from .scores import Scores, Scoring

SCORES, REPORT = "scores.json", "report.html"
PREDICTIONS, BASE_PREDICTIONS = "predictions.jsonl", "base-predictions.jsonl"


@dataclass(frozen=True)
class EvaluationRun:
    """Without `metrics`, the task and the references decide."""

    run: Run
    examples: Examples
    metrics: Sequence[str]
    out: Path
    normalize: bool = False
    review_below: float | None = None

    def execute(self, base: Run | None, overwrite: bool) -> Scores:
        """All processes call this."""
        runs = {PREDICTIONS: self.run} | ({BASE_PREDICTIONS: base} if base else {})
        scoring = on_main(self._scoring)
        on_main(self._check_examples, scoring)
        with claim_predictions(self.out / PREDICTIONS, self.examples, self.out):
            on_main(self._prepare_folder, overwrite)
            on_main(self._refuse_unverifiable, list(runs.values()))
            files = []
            for name, run in runs.items():
                if name == BASE_PREDICTIONS:
                    say(f"Now the base model, {run.name}. {run.describe()}", sys.stderr)
                files.append(run.write(self.examples, self.out / name, overwrite))
            return on_main(self._score, files, [run.name for run in runs.values()], scoring)

    def _check_examples(self, scoring: Scoring) -> None:
        """This comes before any weight is loaded."""
        if self.out.exists() and not self.out.is_dir():
            raise InputError(f"{self.out} exists and is not a folder. Choose another `--out`.")
        errors = []
        for index in range(len(self.examples)):
            if not (error := self._outcome(index, [{"prediction": ""}], scoring).error):
                break
            errors.append(error)
        else:
            raise InputError(f"no example can be scored:\n{list_errors(errors)}")

    def _prepare_folder(self, overwrite: bool) -> None:
        """Refuse a file of someone else's under one of our names. With `overwrite`, remove the earlier results."""
        checks = {SCORES: _is_scores, REPORT: is_report, BASE_PREDICTIONS: lambda path: all(read_lines(path))}
        existing = [self.out / name for name in checks if (self.out / name).exists()]
        for path in existing:
            check_output(path, self.examples)
            if not checks[path.name](path):
                raise InputError(f"{path} exists, and `polyvlm eval` did not write it. Choose another `--out`.")
            if not overwrite and not (self.out / PREDICTIONS).exists():
                raise InputError(f"{path} exists. Choose another `--out`, or pass `--overwrite`.")
        for path in existing if overwrite else ():
            path.unlink()

    def _refuse_unverifiable(self, runs: Sequence[Run]) -> None:
        """With no example left to ask, the earlier replies would pass for those of a model that was retrained since."""
        is_finished = (path := self.out / SCORES).exists() and not json.loads(path.read_bytes())["errors"]
        if is_finished and (name := next((run.name for run in runs if run.may_hide_new_weights), None)):
            raise InputError(
                f"{self.out} has a finished evaluation, and the server does not tell whether {name} has new weights "
                "since. Choose another `--out`, or pass `--overwrite` to ask it again."
            )

    def _scoring(self) -> Scoring:
        """Fields add the metric that scores each of them, and classes add macro F1 to their accuracy."""
        task, metrics = self.run.task, list(self.metrics)
        if not metrics:
            metrics = [default_metric(task, [texts for _, texts in _references(self.examples)])]
        if task.fields:
            metrics.append("json_fields")
        has_labels = any(self.examples.class_of(index) for index, _ in islice(_references(self.examples), 1))
        if "exact" in metrics and (task.choices or has_labels):
            metrics.append("f1")
        return Scoring(list(dict.fromkeys(metrics)), self.normalize, task.choices or (), self.review_below)

    def _outcome(self, index: int, lines: Sequence[Line], scoring: Scoring) -> Outcome:
        """An example counts only if every model has answered it, so that all are scored on the same ones."""
        outcome = Outcome(index, lines, error=next((line["error"] for line in lines if "error" in line), None))
        if outcome.error:
            return outcome
        try:
            example = self.examples[index]
            with located(self.examples.place(index)):
                return scoring.score(outcome, references_of(example))
        except InputError as error:
            return replace(outcome, error=str(error))

    def _score(self, files: Sequence[PredictionFile], models: Sequence[str], scoring: Scoring) -> Scores:
        outcomes = [self._outcome(index, lines, scoring) for index, lines in enumerate(zip(*files, strict=True))]
        errors = [outcome.error for outcome in outcomes if outcome.error]
        if len(errors) == len(outcomes):
            raise InputError(f"no example could be scored:\n{list_errors(errors)}")
        if errors:
            say(list_errors(errors), sys.stderr)
        scores = scoring.summarize(outcomes, self.examples.name, models)
        for model, file in enumerate(files):
            file.rewrite(_with_scores(outcome, model) for outcome in outcomes)
        write_report(self.out / REPORT, scores, outcomes, self.examples, self.run.task)
        write_json(self.out / SCORES, scores.to_dict())
        return scores


def _references(examples: Examples) -> Iterator[tuple[int, list[str]]]:
    """Each index with its references. An example that cannot be read is skipped here, and reported when scoring."""
    for index in range(len(examples)):
        with suppress(InputError):
            yield index, references_of(examples[index])


def _is_scores(path: Path) -> bool:
    with suppress(ValueError, AttributeError):
        return json.loads(path.read_bytes()).keys() >= {"model", "data", "examples", "errors", "cut_off"}
    return False


def _with_scores(outcome: Outcome, model: int) -> Line:
    line = outcome.lines[model].copy()
    if outcome.error:
        line.pop("references", None)
        line.pop("scores", None)
        return line
    values = {name: score.value for name, score in outcome.scores[model].items()}
    return line | {"references": outcome.references, "scores": values}
