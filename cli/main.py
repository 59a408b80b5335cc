"""The command line: its arguments, and one line for each error."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from logging import getLogger

import typer

from .chat import chat
from .demo import demo
from .errors import report
from .eval import evaluate
from .export import export
from .info import info
from .predict import predict
from .serve import serve
from .train import train

app = typer.Typer(add_completion=False, help="Run and fine-tune multimodal models.")


def _quietly(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: object) -> None:
        from transformers.utils import logging

        logging.set_verbosity_error()
        getLogger("bitsandbytes").setLevel("ERROR")  # In 8 bits it warns of each matmul that is not in float16.
        if not sys.stderr.isatty():
            logging.disable_progress_bar()
            os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        command(**arguments)

    return run


for command in (chat, demo, train, predict, evaluate, serve, export, info):
    app.command("eval" if command is evaluate else None)(_quietly(command))


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return app(arguments or ["--help"], prog_name="polyvlm", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        report(error)
        return getattr(error, "exit_code", 1)
