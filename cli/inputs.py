"""The arguments that `predict` and `eval` share: which data they read, and how they ask the model about it."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from . import options
from .options import option

if TYPE_CHECKING:
    from ..data.dataset import Examples
    from ..data.roles import Purpose
    from ..inference.run import Run

SERVER = "A server as MODEL"


@dataclasses.dataclass(frozen=True)
class Inputs:
    model: Annotated[
        str, Argument(metavar="MODEL", help="A hub id, a folder, an adapter, or an OpenAI-compatible server's URL.")
    ]
    data: options.Data
    media_root: options.MediaRoot = None
    columns: options.Columns = None
    split: options.Split = None
    encoding: options.Encoding = None
    sheet: options.Sheet = None
    answer_format: options.AnswerFormat = None
    pages: options.Pages = None
    task: options.Task = None
    prompt: options.Prompt = None
    system: options.System = None
    processor_kwargs: options.ProcessorKwargs = "{}"
    image_tokens: options.ImageTokens = None
    schema: options.Schema = None
    choices: options.Choices = None
    fields: options.Fields = None
    thinking: options.Thinking = None
    model_name: Annotated[str | None, option(SERVER, "The model to ask for, if the server has several.")] = None
    api_key: Annotated[str | None, option(SERVER, "The server's key. It goes to no other server.")] = None
    timeout: Annotated[float, option(SERVER, "How long one request may take.", metavar="SECONDS")] = 600

    def task_flags(self) -> dict[str, Any]:
        from .tasks import task_flags

        return task_flags(
            self.system,
            self.processor_kwargs,
            self.thinking,
            self.schema,
            self.choices,
            self.prompt,
            self.fields,
            self.image_tokens,
        )

    def read_examples(self, run: "Run", purpose: "Purpose") -> "Examples":
        """Read the data, and print what it was taken to mean."""
        from ..data.dataset import Examples
        from ..utils.distributed import say

        examples = Examples(
            self.data,
            self.media_root,
            self.columns,
            self.prompt,
            self.split,
            purpose,
            task=run.task,
            encoding=self.encoding,
            sheet=self.sheet,
            answer_format=self.answer_format,
            pages=self.pages,
        )
        say(run.describe(examples), sys.stderr)
        return examples


def with_inputs(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of `Inputs` in the place of the command's first parameter, which then gets them."""
    shared = inspect.signature(Inputs).parameters
    _, *others = inspect.signature(command).parameters.values()

    @wraps(command)
    def run(**arguments: object) -> None:
        command(Inputs(**{name: arguments.pop(name) for name in shared}), **arguments)  # type: ignore[arg-type]

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*shared.values(), *others)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run
