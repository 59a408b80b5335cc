"""`polyvlm export`: its arguments."""

import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..utils.defaults import Precision
from ..utils.errors import InputError, printable


def export(
    source: Annotated[str, Argument(metavar="SOURCE", help="A checkpoint, a hub id, an adapter or a training folder.")],
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to make.")],
    code: Annotated[
        Literal["bundled", "base"], Option(help="'bundled' loads without polyvlm; 'base' keeps the base's layout.")
    ] = "bundled",
    push: Annotated[str | None, Option(metavar="REPO", help="Upload to this repository on the hub.")] = None,
    public: Annotated[bool, Option("--public", help="Let REPO be public. Default: private.")] = False,
    base_model: Annotated[str | None, Option(metavar="MODEL", help="What SOURCE was trained from.")] = None,
    dtype: Annotated[Precision, Option(help="'auto' keeps each tensor's type.")] = Precision.auto,
    check: Annotated[bool, Option(help="Reload the result and compare logits. It needs memory for the model.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT, with everything in it.")] = False,
) -> None:
    """Write a model with its card to a folder that is ready for the hub. An adapter is merged."""
    from ..hub_upload.export import export as export_model

    if public and push is None:
        raise InputError("`--public` is about an upload. Pass `--push REPO` with it.")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print("warning:", printable(str(message)), file=sys.stderr)
        export_model(
            source,
            out,
            code,
            base_model=base_model,
            dtype=dtype,
            check=check,
            overwrite=overwrite,
            push=push,
            private=not public,
            progress=partial(print, flush=True),
        )
    print(f"Done. The model is in {out}.")
