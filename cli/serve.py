"""`polyvlm serve`: OpenAI's chat API and a web page."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from ..serving.settings import BASE, ServerSettings
from ..utils.defaults import Precision
from ..utils.errors import InputError
from . import options
from .options import option

_ACCESS, _LIMITS = "Access", "Limits"
_EXTRA = ("fastapi", "uvicorn")


def serve(
    model: options.Model,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = ServerSettings.port,
    host: Annotated[str, option(_ACCESS, "0.0.0.0 lets other machines in.")] = ServerSettings.host,
    api_key: Annotated[str | None, option(_ACCESS, "Guards the API and the page.", envvar="POLYVLM_API_KEY")] = None,
    allow_folder: Annotated[
        list[Path] | None,
        option(
            _ACCESS, "Requests may name files in it.", metavar="DIR", exists=True, file_okay=False, resolve_path=True
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, option(_ACCESS, "Requests may name URLs on it.", metavar="HOST[:PORT]")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, option(_ACCESS, "A web application on it may use the API.", metavar="https://HOST[:PORT]")
    ] = None,
    max_request_mb: Annotated[
        float, option(_LIMITS, "The largest request, in MiB.", min=0.001, max=4096)
    ] = ServerSettings.max_request_mb,
    max_tokens: Annotated[int, option(_LIMITS, "The longest reply to ask for.", min=1)] = ServerSettings.max_tokens,
    max_queue: Annotated[int, option(_LIMITS, "The most requests that wait.", min=1)] = ServerSettings.max_queue,
    batch_size: Annotated[int, option(_LIMITS, "The most requests in a batch.", min=1)] = ServerSettings.batch_size,
    cache_mb: Annotated[
        int, option(_LIMITS, "The memory for earlier media and conversations, in MiB. 0 keeps none.", min=0)
    ] = ServerSettings.cache_mb,
    task: options.Task = None,
    prompt: Annotated[str | None, option(options.TASK, "The question for a message with media and no text.")] = None,
    system: options.System = None,
    processor_kwargs: options.ProcessorKwargs = "{}",
    image_tokens: options.ImageTokens = None,
    schema: options.Schema = None,
    choices: options.Choices = None,
    thinking: options.Thinking = None,
    dtype: options.Dtype = Precision.auto,
    quantize: options.Quantize = None,
    compile: options.Compile = None,
) -> None:
    """Serve a model through OpenAI's chat API and on a web page."""
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise InputError(f'serving needs {", ".join(missing)}. Install polyvlm with its extra: pip install ".[serve]".')
    if api_key is not None and not api_key.strip():
        raise InputError("--api-key is empty, and would guard nothing. Give a key, or leave it out.")
    if wrong := next((name for name in allow_host or () if not name or set(name) & set("/@*, ")), None):
        raise InputError(f"--allow-host is {wrong!r}. Give one host's name, such as images.example.com.")
    from ..serving import run
    from .tasks import task_processor

    settings = ServerSettings(
        name=f"./{model}" if model == BASE else model,
        host=host,
        port=port,
        api_key=api_key and api_key.strip(),
        allow_folder=tuple(allow_folder or ()),
        allow_host=tuple(allow_host or ()),
        allow_origin=tuple(map(_parse_origin, allow_origin or ())),
        max_request_mb=max_request_mb,
        max_tokens=max_tokens,
        max_queue=max_queue,
        batch_size=batch_size,
        cache_mb=cache_mb,
    )
    processor = task_processor(
        model, task, system, processor_kwargs, thinking, schema, choices, prompt, image_tokens=image_tokens
    )
    if processor.task:
        print(processor.task.describe(), file=sys.stderr)
    run.serve(model, processor, dtype, quantize, compile, settings)


def _parse_origin(text: str) -> str:
    """The origin as a browser writes it, which is in lower case and without the scheme's usual port."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^\s/?#@*,]+", origin):
        raise InputError(f"--allow-origin is {text!r}. Give a site without a path, such as http://localhost:3000.")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)
