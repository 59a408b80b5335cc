"""One run of `polyvlm eval`: predict with a model and its base, score both, and write the results."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any

from ..data.dataset import Examples, list_errors
from ..data.layouts import references_of
from ..inference.prediction_file import Line, PredictionFile, check_output, claim_predictions, read_lines
from ..inference.run import PredictionRun
from ..loading.load import absolute, base_of, load_base_processor
from ..utils.atomic_files import write_json
from ..utils.distributed import on_main, say
from ..utils.errors import InputError, located
from .choices import names_no_choice
from .metrics import Score, overall, paired_interval, score_reply
from .report import Outcome, is_report, write_report

SCORES, REPORT = "scores.json", "report.html"
PREDICTIONS, BASE_PREDICTIONS = "predictions.jsonl", "base-predictions.jsonl"


@dataclass(frozen=True)
class EvaluationRun:
    run: PredictionRun
    examples: Examples
    metrics: Sequence[str]
    out: Path
    normalize: bool = False

    def execute(self, base: str | None, overwrite: bool) -> dict[str, Any]:
        """Return the content of `SCORES`. All processes call this."""
        runs = {PREDICTIONS: self.run}
        if base := base or base_of(self.run.model):
            processor = load_base_processor(base, self.run.model, self.run.processor)
            runs[BASE_PREDICTIONS] = replace(self.run, model=base, processor=processor)
        on_main(self._check_examples)
        with claim_predictions(self.out / PREDICTIONS, self.examples, self.out):
            on_main(self._prepare_folder, overwrite)
            files = []
            for name, run in runs.items():
                if name == BASE_PREDICTIONS:
                    say(f"Now the base model, {base}. {run.processor.task.describe()}", sys.stderr)
                files.append(run.write(self.examples, self.out / name, overwrite))
            return on_main(self._score, files, base)

    def _check_examples(self) -> None:
        """This comes before any weight is loaded."""
        if self.out.exists() and not self.out.is_dir():
            raise InputError(f"{self.out} exists and is not a folder. Choose another `--out`.")
        errors = []
        for index in range(len(self.examples)):
            if not (error := self._outcome(index, [{"prediction": ""}]).error):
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

    def _outcome(self, index: int, lines: Sequence[Line]) -> Outcome:
        """An example counts only if every model has answered it, so that all are scored on the same ones."""
        outcome = Outcome(index, lines, error=next((line["error"] for line in lines if "error" in line), None))
        if outcome.error:
            return outcome
        try:
            example = self.examples[index]
            with located(self.examples.place(index)):
                references = references_of(example)
                scores = [score_reply(line["prediction"], references, self.metrics, self.normalize) for line in lines]
        except InputError as error:
            return replace(outcome, error=str(error))
        return replace(outcome, references=references, scores=scores)

    def _score(self, files: Sequence[PredictionFile], base: str | None) -> dict[str, Any]:
        outcomes = [self._outcome(index, lines) for index, lines in enumerate(zip(*files, strict=True))]
        errors = [outcome.error for outcome in outcomes if outcome.error]
        if not (scored := [outcome for outcome in outcomes if not outcome.error]):
            raise InputError(f"no example could be scored:\n{list_errors(errors)}")
        if errors:
            say(list_errors(errors), sys.stderr)

        def column(model: int, metric: str) -> list[Score]:
            return [outcome.scores[model][metric] for outcome in scored]

        def summary(model: int, name: str) -> dict[str, object]:
            cut = sum(outcome.lines[model]["finish_reason"] == "length" for outcome in scored)
            values: dict[str, object] = {metric: overall(column(model, metric)) for metric in self.metrics}
            if "choice" in self.metrics:
                replies = ((outcome.lines[model]["prediction"], outcome.references) for outcome in scored)
                values["no_choice"] = sum(starmap(names_no_choice, replies))
            return values | {"model": absolute(name), "cut_off": cut}

        scores: dict[str, Any] = summary(0, self.run.model) | {"data": self.examples.name, "normalize": self.normalize}
        scores |= {"examples": len(scored), "errors": len(errors)}
        if base:
            scores["base"] = summary(1, base)
            scores["difference"] = {name: scores[name] - scores["base"][name] for name in self.metrics}
            scores["interval"] = {name: paired_interval(column(1, name), column(0, name)) for name in self.metrics}
        for model, file in enumerate(files):
            file.rewrite(_with_scores(outcome, model) for outcome in outcomes)
        write_report(self.out / REPORT, scores, self.metrics, outcomes, self.examples, self.run.processor.task)
        write_json(self.out / SCORES, scores)
        return scores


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
