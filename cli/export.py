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
    out: Annotated[
        Path | None,
        Argument(metavar="OUT", help="The folder to make. Without it, --push uploads the earlier export SOURCE."),
    ] = None,
    code: Annotated[
        Literal["bundled", "base"],
        Option(
            help="'bundled' adds the code to load it without polyvlm. 'base' keeps the base's layout, for vLLM. "
            "transformers' own models need no code, and get none."
        ),
    ] = "bundled",
    format: Annotated[
        Literal["safetensors", "gguf"], Option(help="'gguf' is for llama.cpp and Ollama.", case_sensitive=False)
    ] = "safetensors",
    llama_cpp: Annotated[
        Path | None, Option(metavar="DIR", help="For a GGUF, llama.cpp's folder, which has its converter.")
    ] = None,
    quantize: Annotated[
        str | None, Option(metavar="8bit", help="For a GGUF, store the weights in 8 bits instead of 16.")
    ] = None,
    push: Annotated[str | None, Option(metavar="REPO", help="Upload to this repository on the hub.")] = None,
    public: Annotated[
        bool, Option("--public", help="Allow uploading to a public REPO, and make a new one public.")
    ] = False,
    base_model: Annotated[str | None, Option(metavar="MODEL", help="The model that SOURCE was trained from.")] = None,
    dtype: Annotated[
        Precision,
        Option(help="The type of the weights. 'auto' stores merged weights in float32, so that the update is kept."),
    ] = Precision.auto,
    check: Annotated[
        bool, Option(help="Reload the export and compare it with SOURCE. The model must fit in memory.")
    ] = True,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier export in OUT. Other files and an edited card stay.")
    ] = False,
) -> None:
    """Write a model with its task and card to a folder that is ready for the hub. An adapter is merged."""
    from ..hub_upload.export import export as export_model

    if public and push is None:
        raise InputError("`--public` applies only to an upload. Pass `--push REPO` with it.")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print("warning:", printable(str(message)), file=sys.stderr)
        export_model(
            source,
            out,
            code,
            format=format,
            llama_cpp=llama_cpp,
            quantize=quantize,
            base_model=base_model,
            dtype=dtype,
            check=check,
            overwrite=overwrite,
            push=push,
            private=not public,
            progress=partial(print, flush=True),
        )
    print(f"Done. The model is in {out or source}.")
