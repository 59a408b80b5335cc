"""`polyvlm predict`: a reply to each example of a dataset."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..utils.defaults import BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS, Precision
from ..utils.errors import InputError
from . import options
from .inputs import Inputs, with_inputs


@with_inputs
def predict(
    inputs: Inputs,
    out: Annotated[Path, Option(metavar="FILE", help="A .csv, .xlsx, .parquet or .jsonl file for the predictions.")],
    review_below: Annotated[
        float | None, Option(metavar="P", min=0, max=1, help="Mark replies whose confidence is below P for review.")
    ] = None,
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
    from ..inference.review import mark_lines
    from ..inference.table import PredictionTable
    from ..inference.table_file import WRITERS, TableFile
    from ..utils.distributed import joined_processes, on_main, say
    from .models import Models

    out = out.expanduser()
    table = TableFile(out) if out.suffix.lower() in WRITERS else None
    if not table and out.suffix.lower() != ".jsonl":
        raise InputError(f"the extension of {out} names no known format. End it with {', '.join(WRITERS)} or .jsonl.")
    run = Models(inputs, max_new_tokens, temperature, batch_size, dtype, quantize, compile).run
    with joined_processes():
        examples = inputs.read_examples(run, "predict")
        with claim_predictions(table.lines if table else out, examples, out):
            if table:
                on_main(table.check, examples)
            elif overwrite and any("scores" in line for line in read_lines(out)):
                raise InputError(f"{out} holds results of `polyvlm eval`. Choose another `--out`.")
            file = table.predict(run, examples, overwrite) if table else run.write(examples, out, overwrite)
            to_review = on_main(mark_lines, file, review_below)
            if table:
                on_main(lambda: table.write(PredictionTable(file, run.task, review_below)))
            errors, cut_off = on_main(file.count_problems)
        say(f"{out} has {len(examples) - len(errors):,} predictions.")
        if cut_off:
            where = "They always need review." if review_below is not None else "`--review-below 0` marks them."
            say(f"--max-new-tokens cut off {cut_off:,} of them. {where}")
        if review_below is not None:
            say(f"{to_review:,} of the {len(examples):,} rows need review, which `needs_review` marks.")
        if errors:
            remedy = "Correct them, and the same command tries them again."
            say(f"{list_errors(errors)}\nerror: {len(errors):,} example(s) have no prediction. {remedy}", sys.stderr)
            raise Exit(1)
