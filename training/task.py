"""The task of a run: the starting model's, overridden by the arguments and completed from the data."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..data.dataset import Examples
from ..data.layouts import Example, all_messages
from ..inference.constraints import grammar_of
from ..processors.core.messages import Message, media_of, parse_messages, texts_of
from ..processors.core.options import AUDIO_FLAGS, THINKING_OPTIONS, flatten_options, merge_options
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import Task
from ..utils.errors import InputError
from .replies import has_reasoning, in_key_order, learned_texts, violation
from .settings import Settings


@dataclass(frozen=True)
class Asked:
    """How one example asks the model. A system prompt or a question is None unless it is a single text."""

    system: str | None
    question: str | None
    options: dict[str, Any]
    replies: list[str]
    has_reasoning: bool
    classes: list[str] | None = None  # All labels of its dataset, if that consists of classes.


def requested_task(inherited: Task, settings: Settings, has_questions: bool = False) -> Task:
    """The starting model's task with the run's arguments. Beside a column of questions, `--prompt` is their prefix."""
    return inherited.override(
        **{"prompt_prefix" if has_questions else "prompt": settings.prompt},
        system=settings.system,
        schema=settings.schema,
        choices=settings.choices,
        fields=settings.fields,
        processor_kwargs=_requested_options(settings),
    )


def survey(examples: Examples, task: Task) -> dict[int, Asked]:
    """How each example that can be read asks a model that has `task`."""
    found = {}
    for index in range(len(examples)):
        with suppress(InputError):  # The check of the data reports it.
            found[index] = replace(_asked(examples[index], task), classes=examples.classes)
    return found


def completed_task(task: Task, examples: Collection[Asked], settings: Settings, processor: MultimodalProcessor) -> Task:
    """`task` with what all `examples` share, and without what none of them is trained with."""
    if not examples:
        return task
    system = _shared_or_used([example.system for example in examples], task.system)
    if settings.system and system != task.system:
        raise InputError(
            "--system would not be used, since every example has a system prompt of its own. Leave it out, or remove "
            "those from the data."
        )
    prompt = _shared_or_used([example.question for example in examples], task.prompt)
    prefix = None if task.fields and prompt == task.prompt_prefix else task.prompt_prefix  # No row adds a question.
    task = _with_constraint(replace(task, system=system, prompt=prompt, prompt_prefix=prefix), examples, settings)
    return replace(task, processor_kwargs=_options(task, examples, settings, processor))


def _asked(example: Example, task: Task) -> Asked:
    messages = task.complete(parse_messages(example["messages"]))
    instructions = [message for message in messages if message["role"] in ("system", "developer")]
    is_plain = instructions == messages[:1] and messages[0]["role"] == "system" and not media_of(instructions)
    return Asked(
        system=_only_text(instructions) if is_plain else None,
        question=_only_text([message for message in messages if message["role"] == "user"][:1]),
        options=flatten_options(example.get("chat_template_kwargs") or {}),
        replies=learned_texts(messages),
        has_reasoning=has_reasoning(parse_messages(all_messages(example))),
    )


def _only_text(messages: list[Message]) -> str | None:
    texts = [text for text in texts_of(messages) if text.strip()]
    return texts[0] if len(texts) == 1 else None


def _shared_or_used(texts: Iterable[str | None], default: str | None) -> str | None:
    """The text that all examples have, or else `default` if some have that."""
    distinct = set(texts)
    if len(distinct) == 1:
        return distinct.pop()
    return default if default in distinct else None


def _with_constraint(task: Task, examples: Collection[Asked], settings: Settings) -> Task:
    """An inherited schema or choices that no reply follows belong to another task, and are dropped.

    Unless the arguments ask for other replies, the labels of a dataset of classes become the choices.
    """
    replies = [reply for example in examples for reply in example.replies]
    is_inherited = settings.schema is None and settings.choices is None and settings.fields is None
    classes = next(iter(examples)).classes
    if classes and is_inherited and not (settings.method or _thinks(_requested_options(settings))):
        return task if {*classes} <= {*(task.choices or ())} else task.override(choices=classes)
    if is_inherited and replies and all(violation(reply, task) for reply in replies):
        return replace(task, schema=None, choices=None, fields=None)
    if task.schema:
        values = [json.loads(reply) for reply in replies if not violation(reply, task)]
        return replace(task, schema=in_key_order(task.schema, values))
    return task


def _options(
    task: Task, examples: Collection[Asked], settings: Settings, processor: MultimodalProcessor
) -> dict[str, Any]:
    """The processor's options. Audio and thinking are always stated, because an export's defaults for them differ."""
    first, *others = (example.options for example in examples)
    shared = {name: value for name, value in first.items() if all(options.get(name) == value for options in others)}
    options = merge_options(task.processor_kwargs, shared)
    if "audio" in processor.markers and options.keys().isdisjoint(AUDIO_FLAGS):
        options["use_audio_in_video"] = True

    is_constrained = bool(grammar_of(task.schema, task.choices))
    if (shared | _requested_options(settings)).keys() & set(THINKING_OPTIONS):
        if is_constrained and _thinks(options):
            raise InputError("a schema or choices leave no room for reasoning. Turn thinking off.")
        return options
    if not processor.takes("enable_thinking") or (settings.method == "grpo" and not is_constrained):
        return options  # GRPO learns from no given reply, so its model goes on as it did.
    thinks = not is_constrained and any(example.has_reasoning for example in examples)
    return merge_options(options, {"enable_thinking": thinks})


def _thinks(options: dict[str, Any]) -> bool:
    return any(options.get(name) in (True, "thinking") for name in THINKING_OPTIONS)


def _requested_options(settings: Settings) -> dict[str, Any]:
    return merge_options(settings.processor_kwargs, {"enable_thinking": settings.thinking})
