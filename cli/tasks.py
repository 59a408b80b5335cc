"""The task that a command asks with: the model's own or that of `--task`, overridden by the other flags."""

from pathlib import Path
from typing import Any

from ..inference.prompts import override_task
from ..loading.load import load_processor
from ..processors.core.processor import MultimodalProcessor
from ..utils.checkpoint_files import without_nones
from . import options


def task_processor(
    model: str,
    task: str | None,
    system: str | None,
    processor_kwargs: str,
    thinking: bool | None,
    schema: Path | None,
    choices: str | None,
    prompt: str | None = None,
    fields: str | None = None,
    image_tokens: int | None = None,
) -> MultimodalProcessor:
    """The processor of `model`. The other arguments are the values of the flags with their names."""
    flags = task_flags(system, processor_kwargs, thinking, schema, choices, prompt, fields, image_tokens)
    return override_task(load_processor(model, task), **flags)


def task_flags(
    system: str | None,
    processor_kwargs: str,
    thinking: bool | None,
    schema: Path | None,
    choices: str | None,
    prompt: str | None,
    fields: str | None,
    image_tokens: int | None,
) -> dict[str, Any]:
    """The values of these flags as the keywords of `Task.override`."""
    kwargs = options.parse_processor_kwargs(processor_kwargs, image_tokens)
    kwargs |= without_nones({"enable_thinking": thinking})
    constraint = options.parse_constraint(schema, choices, fields)
    return {"prompt": prompt, "system": system, "processor_kwargs": kwargs, **constraint}
