"""The command line: its arguments, and one line for each fault."""

import sys
from functools import partial
from logging import getLogger
from pathlib import Path
from typing import Annotated

import typer
from transformers.utils import logging

from .._chat import DEFAULT_MAX_NEW_TOKENS
from .chat import run_chat
from .demo import DEFAULT_STEPS, HELD_OUT_DIGITS, run_demo
from .export import export
from .faults import report
from .info import info
from .loading import Precision, Quantization, load_model
from .train import train

app = typer.Typer(add_completion=False, help="Run and fine-tune multimodal models.")


@app.command()
def chat(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder or an adapter.")],
    files: Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", help="Pictures, videos and sounds.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Answer this and exit.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = DEFAULT_MAX_NEW_TOKENS,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy. Default: the checkpoint's.")] = None,
    thinking: Annotated[bool | None, typer.Option(help="Reason before answering. Default: the checkpoint's.")] = None,
    dtype: Annotated[Precision, typer.Option(help="'auto' is the checkpoint's.")] = Precision.auto,
    quantize: Annotated[Quantization | None, typer.Option(help="Quantize the decoder as it loads.")] = None,
) -> None:
    """Talk to a model about pictures, videos and sounds."""
    settings: dict[str, object] = {"max_new_tokens": max_new_tokens}
    if temperature is not None:
        settings |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    run_chat(
        model,
        files or [],
        prompt,
        {"system": system, "enable_thinking": thinking},
        partial(load_model, dtype=dtype, quantize=quantize),
        settings,
    )


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the model goes.")] = Path("polyvlm-demo"),
    steps: Annotated[int, typer.Option(min=1, help="Training steps of 8 digits.")] = DEFAULT_STEPS,
    test_digits: Annotated[
        int, typer.Option(min=1, max=HELD_OUT_DIGITS, help="Unseen digits to measure accuracy on.")
    ] = HELD_OUT_DIGITS,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Write into DIR although it has files.")] = False,
) -> None:
    """Join a vision tower and a language model, and teach them to read handwritten digits."""
    run_demo(out, steps, test_digits, overwrite)


app.command()(train)
app.command()(export)
app.command()(info)


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status."""
    logging.set_verbosity_error()
    getLogger("bitsandbytes").setLevel("ERROR")  # In 8 bits it warns of each product that is not in float16.
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return app(arguments or ["--help"], prog_name="polyvlm", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        report(error)
        return getattr(error, "exit_code", 1)
