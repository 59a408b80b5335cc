"""`polyvlm eval`: a model's scores on a dataset, beside its base model's."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from ..utils.defaults import BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS, METRIC_NAMES, Precision
from . import options
from .inputs import Inputs, with_inputs


@with_inputs
def evaluate(
    inputs: Inputs,
    out: Annotated[Path, Option(metavar="DIR", help="Where the scores, the predictions and the report go.")],
    metric: Annotated[list[str], Option(metavar="NAME", help=f"Any of {', '.join(METRIC_NAMES)}.")],
    normalize: Annotated[bool, Option("--normalize", help="Let wer and cer ignore case and punctuation.")] = False,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="The model to compare with. Default: an adapter's base.")
    ] = None,
    max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    batch_size: options.BatchSize = BATCH_SIZE,
    dtype: options.Dtype = Precision.auto,
    quantize: options.Quantize = None,
    compile: options.Compile = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, replacing the results in DIR.")] = False,
) -> None:
    """Score a model's replies, and an adapter's beside its base's. After an interruption, the same command resumes."""
    from ..evaluation.metrics import CONFIDENCE, parse_metrics
    from ..evaluation.run import REPORT, EvaluationRun
    from ..inference.run import PredictionRun
    from ..utils.distributed import joined_processes, say

    metrics, out = parse_metrics(metric), out.expanduser()
    processor = inputs.load_processor()
    generate_kwargs = {"max_new_tokens": max_new_tokens, **options.sampling(0)}
    run = PredictionRun(inputs.model, processor, dtype, quantize, compile, batch_size, generate_kwargs)
    with joined_processes():
        examples = inputs.read_examples(processor, "eval")
        scores = EvaluationRun(run, examples, metrics, out, normalize).execute(base, overwrite)
        for name in metrics:
            say(f"{name:<{max(map(len, metrics))}}  {_figures(scores, name, CONFIDENCE)}")
        for summary in filter(None, (scores, scores.get("base"))):
            if summary["cut_off"]:
                say(f"--max-new-tokens cut off {summary['cut_off']:,} replies of {summary['model']}.")
            if "no_choice" in summary:
                say(f"{summary['no_choice']:,} replies of {summary['model']} named no choice, or several.")
        say(f"That is on {scores['examples']:,} examples. {out / REPORT} shows them, the worst first.")
        if scores["errors"]:
            say(f"error: {scores['errors']:,} bad example(s), listed above, are left out of the scores.", sys.stderr)
            raise Exit(1)


def _figures(scores: dict[str, Any], name: str, confidence: float) -> str:
    if "base" not in scores:
        return f"{scores[name]:.4f}"
    low, high = scores["interval"][name]
    return (
        f"base {scores['base'][name]:.4f}  tuned {scores[name]:.4f}  difference {scores['difference'][name]:+.4f} "
        f"({confidence:.0%} interval: {low:+.4f} to {high:+.4f})"
    )
