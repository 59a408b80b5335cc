"""Which formula for a confidence best tells right from wrong, and how much time it adds.

python -m benchmarks.confidence formulas RUN validation.csv
python -m benchmarks.confidence time
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, median
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import polyvlm
from polyvlm.data.dataset import Examples
from polyvlm.data.layouts import options_of, question_of, references_of
from polyvlm.evaluation.fields import compare_fields
from polyvlm.evaluation.review import Judged, ReviewCurve
from polyvlm.inference.confidence import TokenLogprob, value_logprobs
from polyvlm.inference.feature_cache import FeatureCache
from polyvlm.inference.feature_files import FeatureFiles
from polyvlm.inference.predict import Predictor
from polyvlm.inference.prompts import encode_prompt
from polyvlm.inference.request import Request
from polyvlm.inference.runner import Runner
from polyvlm.utils.defaults import BATCH_SIZE, DEFAULT_MODEL

from .digits import load_digits
from .harness import Work, compare

FORMULAS: dict[str, Callable[[Sequence[float]], float]] = {  # From the log-probabilities of a value's tokens.
    "Product": lambda logprobs: math.exp(sum(logprobs)),
    "Minimum": lambda logprobs: math.exp(min(logprobs)),
    "Geometric mean": lambda logprobs: math.exp(fmean(logprobs)),
    "Mean": lambda logprobs: fmean(map(math.exp, logprobs)),
}
RESAMPLES = 1000


class Reply(NamedTuple):
    tokens: list[TokenLogprob]
    is_right: dict[str, bool]  # By field.


def answer(run: str, table: str, task: str | None, dtype: str, limit: int) -> tuple[list[Reply], dict[str, Any]]:
    """The reply to each row, as `predict` gives it, and the task's schema."""
    model, processor = polyvlm.load(run, dtype=dtype, compile=True, task=task)
    examples = list(Examples(table, purpose="eval", task=processor.task))
    features = FeatureCache(model, processor, files=FeatureFiles.default())
    predictor = Predictor(model, processor, BATCH_SIZE, {"max_new_tokens": limit}, features)
    runner, grammar, replies = predictor.runner, predictor.grammar, []
    for start in range(0, len(examples), BATCH_SIZE):
        batch = examples[start : start + BATCH_SIZE]
        prompts = [encode_prompt(processor, question_of(example), grammar, options_of(example)) for example in batch]
        requests = [runner.request(prompt, grammar) for prompt in prompts]
        for example, request in zip(batch, requests, strict=True):
            runner.complete(request, requests)
            if request.error:
                raise request.error
            fields = compare_fields(request.text, references_of(example))
            replies.append(Reply(request.token_logprobs(), {name: field.is_right for name, field in fields.items()}))
    return replies, processor.task.schema


def formulas(replies: Sequence[Reply], schema: dict[str, Any]) -> Iterator[str]:
    """A table of each formula's AUROC, with the 95% interval of its difference from the first, by resampling rows."""
    values = [value_logprobs(reply.tokens, schema) for reply in replies]
    draws = np.random.default_rng(0).integers(len(replies), size=(RESAMPLES, len(replies)))

    def judged_fields(formula: Callable[[Sequence[float]], float], row: int) -> list[Judged]:
        return [Judged(row, formula(values[row][1][name]), right) for name, right in replies[row].is_right.items()]

    def judged_reply(formula: Callable[[Sequence[float]], float], row: int) -> list[Judged]:
        return [Judged(row, formula(values[row][0]), all(replies[row].is_right.values()))]

    def auroc(rows: Sequence[list[Judged]]) -> float:
        found = ReviewCurve([item for row in rows for item in row]).auroc()
        return math.nan if found is None else found

    for unit, judged in (("fields", judged_fields), ("replies", judged_reply)):
        first = None
        for name, formula in FORMULAS.items():
            rows = [judged(formula, row) for row in range(len(replies))]
            resampled = np.array([auroc([rows[row] for row in draw]) for draw in draws])
            if first is None:
                first, items = resampled, [item for row in rows for item in row]
                yield f"\n{sum(item.is_right for item in items)} of {len(items)} {unit} are right.\n"
                yield "| Formula | AUROC | Difference from the first |\n|---|---|---|"
            low, high = np.nanpercentile(resampled - first, (2.5, 97.5))
            yield f"| {name} | {auroc(rows):.3f} | {low:+.3f} to {high:+.3f} |"


@contextmanager
def without_confidence() -> Iterator[None]:
    """Nothing is recorded, and choices are decoded under their grammar."""
    request = Runner.request
    with (
        patch.object(Request, "record", lambda *_: None),
        patch.object(Runner, "request", lambda *arguments, choices: request(*arguments)),
    ):
        yield


def times(source: str, dtype: str, count: int, rounds: int) -> Iterator[str]:
    """Each image is one tile and decoding is compiled, which leaves the least other work to hide the cost in."""
    model, processor = polyvlm.load(source, dtype=dtype, compile=True)
    examples = [{"image": one.image, "prompt": one.text} for one in load_digits("validation")[:count]]
    text = {"type": "string", "pattern": "^[a-z ]{12}$"}
    properties = {"digit": {"type": "integer", "minimum": 0, "maximum": 9}, "ink": text, "paper": text}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    cases: dict[str, dict[str, Any]] = {
        "32 tokens of text": {"max_new_tokens": 32, "min_new_tokens": 32},
        "Three fields": {"schema": schema | {"x-guidance": {"whitespace_flexible": False}}},
        "10 choices": {"choices": words},
        "100 choices of two words": {"choices": [f"{first} {second}" for first in words for second in words]},
    }
    yield "| Reply | Without | With | Added (range) |\n|---|---|---|---|"
    for name, options in cases.items():

        def run(count: int = count, options: dict[str, Any] = options) -> None:
            tiles = {"do_image_splitting": False}
            list(polyvlm.predict(model, processor, examples[:count], processor_kwargs=tiles, **options))

        run(1)
        result = compare(Work(name, lambda: run, lambda: without_confidence()(run), units=count), rounds, 0, 0)
        added = sorted(1 / ratio - 1 for ratio in result.ratios)
        after, before = (f"{1000 * median(seconds):.0f} ms" for seconds in result.seconds)
        yield f"| {name} | {before} | {after} | {median(added):.0%} ({added[0]:.0%} to {added[-1]:.0%}) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("formulas", "time"))
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("table", nargs="?", help="For `formulas`: rows with references, and not the test split.")
    parser.add_argument("--task", help="For `formulas`: the run whose fields or schema a model without a task gets.")
    parser.add_argument("--max-new-tokens", type=int, default=200)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--examples", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.what == "time":
        lines = times(options.model, options.dtype, options.examples, options.rounds)
    else:
        lines = formulas(*answer(options.model, options.table, options.task, options.dtype, options.max_new_tokens))
    for line in lines:
        print(line, flush=True)


if __name__ == "__main__":
    main()
