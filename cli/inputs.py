"""The arguments that `predict` and `eval` share: which data they read, and how they ask the model about it."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING

from . import options

if TYPE_CHECKING:
    from ..data.dataset import Examples
    from ..data.roles import Purpose
    from ..processors.core.processor import MultimodalProcessor


@dataclasses.dataclass(frozen=True)
class Inputs:
    model: options.Model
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

    def load_processor(self) -> "MultimodalProcessor":
        """The model's processor, with the task that the flags ask for."""
        from .tasks import task_processor

        return task_processor(
            self.model,
            self.task,
            self.system,
            self.processor_kwargs,
            self.thinking,
            self.schema,
            self.choices,
            self.prompt,
            self.fields,
            self.image_tokens,
        )

    def read_examples(self, processor: "MultimodalProcessor", purpose: "Purpose") -> "Examples":
        """Read the data, and print what it was taken to mean."""
        from ..data.dataset import Examples
        from ..inference.summary import describe_input
        from ..utils.distributed import say

        examples = Examples(
            self.data,
            self.media_root,
            self.columns,
            self.prompt,
            self.split,
            purpose,
            task=processor.task,
            encoding=self.encoding,
            sheet=self.sheet,
            answer_format=self.answer_format,
            pages=self.pages,
        )
        say(describe_input(examples, processor), sys.stderr)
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
