"""From messages to a prompt, as the task and the caller's arguments say. All inference goes through here."""

from collections.abc import Mapping, Sequence
from typing import Any

import transformers
from transformers import PreTrainedModel, ProcessorMixin

from ..loading.tasks import WITHOUT_AUDIO, with_task_of
from ..modeling.backends.choice import backend_of
from ..processors.conversion import as_multimodal
from ..processors.core.options import flatten_options
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.sequences import TokenSequence
from ..processors.core.task import Task
from ..processors.stock.processor import StockProcessor
from ..utils.errors import InputError
from .constraints import Schema, grammar_of, schema_dict


def override_task(
    processor: MultimodalProcessor,
    *,
    prompt: str | None = None,
    system: str | None = None,
    schema: Schema | None = None,
    choices: Sequence[str] | None = None,
    fields: Sequence[str] | None = None,
    processor_kwargs: Mapping[str, object] | None = None,
) -> MultimodalProcessor:
    """`processor` with the arguments that are not None in its task. They are checked here, before any example."""
    task = processor.task.override(
        prompt=prompt,
        system=system,
        schema=schema_dict(schema),
        choices=choices,
        fields=fields,
        processor_kwargs=processor_kwargs,
    )
    check_task(task, processor_kwargs or {})
    return processor if task == processor.task else processor.with_task(task)


def check_task(task: Task, processor_kwargs: Mapping[str, object]) -> None:
    """Refuse a schema or choices that cannot be enforced, or that the caller's `processor_kwargs` contradict."""
    if grammar_of(task.schema, task.choices):
        _refuse_thinking(processor_kwargs)


def matching_processor(processor: ProcessorMixin, model: PreTrainedModel) -> MultimodalProcessor:
    """`processor` as one of polyvlm's whose batches `model` takes. Some checkpoints load in both libraries' classes."""
    if not backend_of(model).is_stock:
        if isinstance(converted := as_multimodal(processor), StockProcessor):
            name = type(converted.stock).__name__
            raise InputError(f"transformers' {name} is not this model's processor. Get one from `polyvlm.load`.")
        return converted
    if isinstance(processor, StockProcessor):
        return processor
    checkpoint = getattr(getattr(processor, "tokenizer", None), "name_or_path", "")
    if not isinstance(processor, MultimodalProcessor):
        return StockProcessor.from_stock(processor, checkpoint)
    if not (checkpoint and (stock_class := getattr(transformers, type(processor).__name__, None))):
        raise InputError(f"polyvlm's {type(processor).__name__} is not this model's processor. Use `polyvlm.load`.")
    stock = stock_class.from_pretrained(checkpoint, trust_remote_code=False)
    return with_task_of(StockProcessor.from_stock(stock, checkpoint), processor)


def for_model(processor: ProcessorMixin, model: PreTrainedModel) -> MultimodalProcessor:
    """The `matching_processor`. A model that was loaded without its audio encoder gets no video's audio."""
    processor = matching_processor(processor, model)
    if "audio" in processor.markers and "audio" not in backend_of(model).modalities:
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
    if flatten_options(dict(options)).get("enable_thinking"):
        raise InputError("a schema or choices leave no room for reasoning. Turn thinking off.")
