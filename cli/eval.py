"""`polyvlm eval`: a model's scores on a dataset, beside its base model's."""

import math
import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..utils.defaults import BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS, METRIC_NAMES, Precision
from ..utils.errors import InputError
from . import options
from .inputs import SERVER, Inputs, with_inputs


@with_inputs
def evaluate(
    inputs: Inputs,
    out: Annotated[Path, Option(metavar="DIR", help="Where the scores, the predictions and the report go.")],
    metric: Annotated[
        list[str] | None, Option(metavar="NAME", help=f"Any of {', '.join(METRIC_NAMES)}. Default: by the task.")
    ] = None,
    normalize: Annotated[
        bool, Option("--normalize", help="Let wer, cer and json_fields ignore case and punctuation.")
    ] = False,
    review_below: Annotated[
        float | None, Option(metavar="P", min=0, max=1, help="Check this threshold of `predict --review-below`.")
    ] = None,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="The model or the server to compare with. Default: an adapter's base.")
    ] = None,
    base_model_name: Annotated[str | None, options.option(SERVER, "--model-name for a second server.")] = None,
    base_api_key: Annotated[str | None, options.option(SERVER, "--api-key for a second server.")] = None,
    max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    batch_size: options.BatchSize = BATCH_SIZE,
    dtype: options.Dtype = Precision.auto,
    quantize: options.Quantize = None,
    compile: options.Compile = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, replacing the results in DIR.")] = False,
) -> None:
    """Score a model's replies, and an adapter's beside its base's. After an interruption, the same command resumes."""
    from ..evaluation.metrics import parse_metrics
    from ..evaluation.printing import describe_scores
    from ..evaluation.run import REPORT, EvaluationRun
    from ..utils.distributed import joined_processes, say
    from .models import Models

    if math.isnan(review_below or 0):
        raise InputError("--review-below is not a number. Give one from 0 to 1.")
    metrics, out = parse_metrics(metric) if metric else [], out.expanduser()
    models = Models(
        inputs, max_new_tokens, 0, batch_size, dtype, quantize, compile, base, base_model_name, base_api_key
    )
    run, base_run = models.run, models.base_run()
    with joined_processes():
        examples = inputs.read_examples(run, "eval")
        scores = EvaluationRun(run, examples, metrics, out, normalize, review_below).execute(base_run, overwrite)
        say(describe_scores(scores))
        say(f"\nThat is on {scores.examples:,} examples. {out / REPORT} shows them, the worst first.")
        if scores.errors:
            say(f"error: {len(scores.errors):,} bad example(s), listed above, are left out of the scores.", sys.stderr)
            raise Exit(1)
