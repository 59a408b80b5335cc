"""`polyvlm demo`: from a table of drawn receipts to a filled workbook."""

from pathlib import Path
from typing import Annotated

from typer import Option

_RECEIPTS = 120  # What two cores can afford.


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results.")] = Path("polyvlm-demo"),
    receipts: Annotated[
        int, Option(min=6, max=1000, help="How many receipts to draw. Half of them are for training.")
    ] = _RECEIPTS,
    steps: Annotated[int | None, Option(min=1, help="The number of training steps. Default: as in `train`.")] = None,
    draw_only: Annotated[bool, Option("--draw-only", help="Only write the receipts and their tables to DIR.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier demo in DIR. Other files stay.")] = False,
) -> None:
    """Teach SmolVLM to fill a workbook from receipts. After an interruption, the same command resumes."""
    from .demo_run import run_demo, write_receipts

    if draw_only:
        write_receipts(out.expanduser(), receipts)
    else:
        run_demo(out.expanduser(), receipts, steps, overwrite)
