"""`polyvlm predict`: a reply to each example of a dataset."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..utils.defaults import BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS, Precision
from ..utils.errors import InputError
from . import options
from .inputs import Inputs, with_inputs

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".parquet")


@with_inputs
def predict(
    inputs: Inputs,
    out: Annotated[Path, Option(metavar="FILE.jsonl", help="Where the predictions go.")],
    max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: Annotated[float, options.option(options.REPLIES, "For sampling; 0 is greedy.", min=0)] = 0,
    batch_size: options.BatchSize = BATCH_SIZE,
    dtype: options.Dtype = Precision.auto,
    quantize: options.Quantize = None,
    compile: options.Compile = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, replacing the predictions in FILE.")] = False,
) -> None:
    """Answer every example of a dataset. After an interruption, the same command resumes."""
    from ..data.dataset import list_errors
    from ..inference.prediction_file import claim_predictions, read_lines
    from ..inference.run import PredictionRun
    from ..utils.distributed import joined_processes, on_main, say

    if (out := out.expanduser()).suffix.lower() in _TABLE_SUFFIXES:
        raise InputError(f"predictions are written as JSON lines, and not as {out.suffix}. End `--out` with .jsonl.")
    processor = inputs.load_processor()
    generate_kwargs = {"max_new_tokens": max_new_tokens, **options.sampling(temperature)}
    run = PredictionRun(inputs.model, processor, dtype, quantize, compile, batch_size, generate_kwargs)
    with joined_processes():
        examples = inputs.read_examples(processor, "predict")
        with claim_predictions(out, examples, out):
            if overwrite and any("scores" in line for line in read_lines(out)):
                raise InputError(f"{out} holds results of `polyvlm eval`. Choose another `--out`.")
            errors, cut_off = on_main(run.write(examples, out, overwrite).count_problems)
        say(f"{out} has {len(examples) - len(errors):,} predictions.")
        if cut_off:
            say(f'--max-new-tokens cut off {cut_off:,} of them. Their `finish_reason` is "length".')
        if errors:
            remedy = "Correct them, and the same command tries them again."
            say(f"{list_errors(errors)}\nerror: {len(errors):,} example(s) have no prediction. {remedy}", sys.stderr)
            raise Exit(1)
