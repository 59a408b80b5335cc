"""The arguments that several commands have, and reading their values."""

import csv
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..utils.defaults import InferenceQuantization, Precision
from ..utils.errors import InputError

DATA, TASK, REPLIES = "Data", "Task", "Replies"


def option(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **limits)


Model = Annotated[str, Argument(metavar="MODEL", help="A hub id, a folder or an adapter.")]
Dtype = Annotated[Precision, Option(help="The type of the weights. 'auto' keeps the checkpoint's.")]
Quantize = Annotated[
    InferenceQuantization | None,
    Option(help="4bit and 8bit make the decoder smaller. w8a8 makes the encoders faster on a CPU with AVX512-VNNI."),
]
Compile = Annotated[
    bool | None,
    Option(help="Decode with code that is compiled once for this machine. Default: on a CPU, if the model allows it."),
]
BatchSize = Annotated[int, Option(min=1, help="The largest number of examples in a batch, in each process.")]

Data = Annotated[
    list[str],
    Argument(metavar="DATA", help="CSV, TSV, xlsx, Parquet, JSON or JSONL files, folders, or datasets on the hub."),
]
MediaRoot = Annotated[Path | None, option(DATA, "The folder where media paths start. Default: the file's folder.")]
Columns = Annotated[
    list[str] | None, option(DATA, "The roles of columns, such as prompt=q,response=a,image=file.", metavar="ROLE=NAME")
]
Split = Annotated[str | None, option(DATA, "The split to read, if DATA is a folder or on the hub.")]
Encoding = Annotated[str | None, option(DATA, "The encoding of a table that is not Unicode, such as cp1252.")]
Sheet = Annotated[str | None, option(DATA, "The sheet to read, if a workbook has several.")]
AnswerFormat = Annotated[
    str | None, option(DATA, "What the answers to multiple-choice questions are: text, letter, index0 or index1.")
]
Pages = Annotated[str | None, option(DATA, "The pages to read of each PDF or TIFF, such as 1-3,5. Default: all.")]

Task = Annotated[
    str | None,
    option(TASK, "Use the task of this run instead of the model's own. 'none' uses no task.", metavar="RUN"),
]
Prompt = Annotated[str | None, option(TASK, "One question for all rows.")]
System = Annotated[str | None, option(TASK, "The system prompt for conversations that have none.")]
ProcessorKwargs = Annotated[str, option(TASK, 'Options of the processor, such as {"fps": 1}.', metavar="JSON")]
ImageTokens = Annotated[
    int | None, option(TASK, "The most tokens that one image or page may take. Fewer are faster.", metavar="N")
]
Thinking = Annotated[bool | None, option(TASK, "Reason before answering. Default: as the task or the checkpoint says.")]
Schema = Annotated[Path | None, option(TASK, "A JSON schema that each reply must follow.", metavar="FILE")]
Choices = Annotated[str | None, option(TASK, "The labels that a reply may be.", metavar="A,B,C")]
Fields = Annotated[str | None, option(TASK, "The columns whose cells are the reply, as JSON.", metavar="A,B,C")]

MaxNewTokens = Annotated[int, option(REPLIES, "The largest number of tokens in a reply.", min=1)]


def parse_processor_kwargs(text: str, image_tokens: int | None = None) -> dict[str, object]:
    try:
        return dict(json.loads(text)) | ({} if image_tokens is None else {"image_tokens": image_tokens})
    except (ValueError, TypeError):
        raise InputError(f"""--processor-kwargs is {text!r}. Give a JSON object, such as '{{"fps": 1}}'.""") from None


def parse_constraint(schema: Path | None, choices: str | None, fields: str | None = None) -> dict[str, Any]:
    """`schema`, `choices` and `fields` as a task takes them, checked."""
    from ..inference.constraints import grammar_of

    try:
        content = None if schema is None else json.loads(schema.expanduser().read_bytes()) or {}
    except (OSError, ValueError) as error:
        raise InputError(f"--schema {schema} cannot be read ({error}). Give a file with a JSON schema.") from None
    grammar_of(content, labels := _parse_names(choices))
    return {"schema": content, "choices": labels, "fields": _parse_names(fields)}


def _parse_names(text: str | None) -> list[str] | None:
    """A name that holds a comma is written in double quotes."""
    return None if text is None else [name.strip() for name in next(csv.reader([text], skipinitialspace=True))]


def sampling(temperature: float | None) -> dict[str, float]:
    """The keywords of `generate` for `--temperature`."""
    if temperature is None:
        return {}
    return {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
