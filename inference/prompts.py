"""From messages to a prompt, as the task and the caller's arguments say. All inference goes through here."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..loading.tasks import WITHOUT_AUDIO
from ..modeling.core.causal_lm import MultimodalForCausalLM
from ..processors.conversion import as_multimodal
from ..processors.core.options import flatten_options
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.sequences import TokenSequence
from ..utils.errors import InputError
from .constraints import Schema, grammar_of, schema_dict


def override_task(
    processor: MultimodalProcessor,
    *,
    prompt: str | None = None,
    system: str | None = None,
    schema: Schema | None = None,
    choices: Sequence[str] | None = None,
    processor_kwargs: Mapping[str, object] | None = None,
) -> MultimodalProcessor:
    """`processor` with the arguments that are not None in its task. They are checked here, before any example."""
    processor = as_multimodal(processor)
    task = processor.task.override(
        prompt=prompt, system=system, schema=schema_dict(schema), choices=choices, processor_kwargs=processor_kwargs
    )
    if grammar_of(task.schema, task.choices):
        _refuse_thinking(processor_kwargs or {})
    return processor if task == processor.task else processor.with_task(task)


def for_model(processor: MultimodalProcessor, model: MultimodalForCausalLM) -> MultimodalProcessor:
    """A model that was loaded without its audio encoder gets no video's audio."""
    if "audio" in processor.markers and "audio" not in model.config.loaded_modalities:
        return processor.with_task(processor.task.override(processor_kwargs=WITHOUT_AUDIO))
    return processor


def prompt_options(grammar: str | None, options: Mapping[str, object]) -> dict[str, Any]:
    """The keywords of `apply_chat_template` that ask for a reply. A constrained reply has no room for reasoning."""
    if grammar:
        _refuse_thinking(options)
    return {**options, "add_generation_prompt": True} | ({"enable_thinking": False} if grammar else {})


def encode_prompt(
    processor: MultimodalProcessor,
    messages: Sequence[Mapping[str, object]],
    grammar: str | None,
    options: Mapping[str, object],
) -> TokenSequence:
    return processor.encode_conversation(messages, **prompt_options(grammar, options))


def _refuse_thinking(options: Mapping[str, object]) -> None:
    if flatten_options(options).get("enable_thinking"):
        raise InputError("a schema or choices leave no room for reasoning. Turn thinking off.")
