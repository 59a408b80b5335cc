"""`polyvlm predict`: a reply to each example of a dataset."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..utils.defaults import BATCH_SIZE, DEFAULT_MAX_NEW_TOKENS, Precision
from . import options


def predict(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, Option(metavar="FILE.jsonl", help="Where the predictions go.")],
    media_root: options.MediaRoot = None,
    columns: options.Columns = None,
    prompt: options.Prompt = None,
    split: options.Split = None,
    processor_kwargs: options.ProcessorKwargs = "{}",
    schema: options.Schema = None,
    choices: options.Choices = None,
    max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: Annotated[float, options.option(options.REPLIES, "0 is greedy.", min=0)] = 0,
    thinking: options.Thinking = None,
    batch_size: options.BatchSize = BATCH_SIZE,
    dtype: options.Dtype = Precision.auto,
    quantize: options.Quantize = None,
    compile: options.Compile = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, replacing FILE.")] = False,
) -> None:
    """Answer every example of a dataset. After an interruption, the same command resumes."""
    from ..data.dataset import Examples
    from ..utils.distributed import joined_processes, on_main
    from .predictions import prediction_run, summarize

    run, out = prediction_run(locals()), out.expanduser()
    with joined_processes():
        examples = Examples(data, media_root, columns, prompt, split, "predict")
        if on_main(summarize, run.write(examples, out, overwrite)):
            raise Exit(1)
