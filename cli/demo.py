"""`polyvlm demo`: fine-tune SmolVLM on handwritten digits, and print its score before and after."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..utils.defaults import DEMO_SPLITS, DEMO_STEPS

_TEST_DIGITS = len(DEMO_SPLITS["test"])


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the model.")] = Path("polyvlm-demo"),
    steps: Annotated[int, Option(min=1, help="The number of training steps, of 8 digits each.")] = DEMO_STEPS,
    test_digits: Annotated[
        int, Option(min=1, max=_TEST_DIGITS, help="How many unseen digits to score.")
    ] = _TEST_DIGITS,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier demo in DIR. Other files stay.")] = False,
) -> None:
    """Teach SmolVLM to read digits in small tiles. After an interruption, the same command resumes."""
    from .demo_run import run_demo

    run_demo(out, steps, test_digits, overwrite)
