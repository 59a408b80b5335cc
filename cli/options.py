"""The arguments that several commands have, and reading their values."""

import csv
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..utils.defaults import Precision, Quantization
from ..utils.errors import InputError

DATA, REPLIES = "Data", "Replies"


def option(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **limits)


Model = Annotated[str, Argument(metavar="MODEL", help="A hub id, a folder or an adapter.")]
Dtype = Annotated[Precision, Option(help="'auto' is the checkpoint's.")]
Quantize = Annotated[Quantization | None, Option(help="Quantize the decoder as it loads.")]
Compile = Annotated[bool, Option("--compile", help="Decode faster, with code that is compiled once for this machine.")]
BatchSize = Annotated[int, Option(min=1, help="The most examples in a batch, in each process.")]

Data = Annotated[
    list[str], Argument(metavar="DATA", help="CSV, TSV, Parquet, JSON or JSONL files, folders or hub datasets.")
]
MediaRoot = Annotated[Path | None, option(DATA, "Where media paths start. Default: the file's folder.")]
Columns = Annotated[list[str] | None, option(DATA, "Such as prompt=q,response=a,image=file.", metavar="ROLE=NAME")]
Prompt = Annotated[str | None, option(DATA, "One question for all rows.")]
Split = Annotated[str | None, option(DATA, "The split of DATA, if that is a folder or on the hub.")]
ProcessorKwargs = Annotated[str, option(DATA, 'For each example, such as {"fps": 1}.', metavar="JSON")]

MaxNewTokens = Annotated[int, option(REPLIES, "The longest reply.", min=1)]
Thinking = Annotated[bool | None, option(REPLIES, "Reason before answering. Default: the checkpoint's.")]
Schema = Annotated[Path | None, option(REPLIES, "A JSON schema that each reply must follow.", metavar="FILE")]
Choices = Annotated[str | None, option(REPLIES, "The labels that a reply may be.", metavar="A,B,C")]


def parse_processor_kwargs(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise InputError(f"""--processor-kwargs is {text!r}. Give a JSON object, such as '{{"fps": 1}}'.""") from None


def parse_constraint(schema: Path | None, choices: str | None) -> dict[str, Any]:
    """`schema` and `choices` as `Chat.send` takes them, checked. A label with a comma is written in double quotes."""
    from ..inference.constraints import grammar_of

    try:
        content = None if schema is None else json.loads(schema.expanduser().read_bytes()) or {}
    except (OSError, ValueError) as error:
        raise InputError(f"--schema {schema} cannot be read ({error}). Give a file with a JSON schema.") from None
    labels = (
        None if choices is None else [label.strip() for label in next(csv.reader([choices], skipinitialspace=True))]
    )
    grammar_of(content, labels)
    return {"schema": content, "choices": labels}


def sampling(temperature: float | None) -> dict[str, Any]:
    if temperature is None:
        return {}
    return {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
