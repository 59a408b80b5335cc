"""`polyvlm predict`: a reply to each example of a dataset."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..utils.defaults import BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS, Precision
from ..utils.errors import InputError
from . import options

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".parquet")


def predict(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, Option(metavar="FILE.jsonl", help="Where the predictions go.")],
    media_root: options.MediaRoot = None,
    columns: options.Columns = None,
    split: options.Split = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    answer_format: options.AnswerFormat = None,
    pages: options.Pages = None,
    task: options.Task = None,
    prompt: options.Prompt = None,
    system: options.System = None,
    processor_kwargs: options.ProcessorKwargs = "{}",
    schema: options.Schema = None,
    choices: options.Choices = None,
    fields: options.Fields = None,
    max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: Annotated[float, options.option(options.REPLIES, "For sampling; 0 is greedy.", min=0)] = 0,
    thinking: options.Thinking = None,
    batch_size: options.BatchSize = BATCH_SIZE,
    dtype: options.Dtype = Precision.auto,
    quantize: options.Quantize = None,
    compile: options.Compile = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, replacing the predictions in FILE.")] = False,
) -> None:
    """Answer every example of a dataset. After an interruption, the same command resumes."""
    from ..data.dataset import Examples, list_errors
    from ..inference.prediction_file import claim_predictions, read_lines
    from ..inference.run import PredictionRun
    from ..inference.summary import describe_input
    from ..utils.distributed import joined_processes, on_main, say
    from .tasks import task_processor

    if (out := out.expanduser()).suffix.lower() in _TABLE_SUFFIXES:
        raise InputError(f"predictions are written as JSON lines, and not as {out.suffix}. End `--out` with .jsonl.")
    processor = task_processor(model, task, system, processor_kwargs, thinking, schema, choices, prompt, fields)
    generate_kwargs = {"max_new_tokens": max_new_tokens, **options.sampling(temperature)}
    run = PredictionRun(model, processor, dtype, quantize, compile, batch_size, generate_kwargs)
    with joined_processes():
        examples = Examples(
            data,
            media_root,
            columns,
            prompt,
            split,
            "predict",
            task=processor.task,
            encoding=encoding,
            sheet=sheet,
            answer_format=answer_format,
            pages=pages,
        )
        say(describe_input(examples, processor), sys.stderr)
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
