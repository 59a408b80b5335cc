"""Giving a processor its task: the one that a run saved or recorded, or that of another model."""

from dataclasses import replace

from ..configs.base import MultimodalConfig
from ..processors.core.options import merge_options
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import Task
from .run_record import RunRecord

_WITHOUT_AUDIO = {"use_audio_in_video": False}


def with_stored_task(processor: MultimodalProcessor, name: str, config: MultimodalConfig) -> MultimodalProcessor:
    """`processor` with the task of the model `name`. An adapter may have come with its base's processor."""
    task = Task.from_pretrained(name)
    if not task and (record := RunRecord.of_model(name)) and record.task is None:
        task = task_of_record(record, processor)
    if task and task != processor.task:
        processor = processor.with_task(task)
    return for_modalities(processor, config)


def task_of_record(record: RunRecord, processor: MultimodalProcessor) -> Task:
    """The task of a run that has no task.json. Such runs trained without a video's audio unless they asked for it."""
    settings = record.settings
    defaults = _WITHOUT_AUDIO if "audio" in processor.markers else {}
    options = merge_options(defaults, settings.get("processor_kwargs") or {})
    roles = [entry.partition("=")[0].strip().lower() for entry in ",".join(settings.get("columns") or ()).split(",")]
    prompt_field = "prompt_prefix" if {"prompt", "question"} & set(roles) else "prompt"
    return Task(processor_kwargs=options, columns=settings.get("columns")).override(
        **{prompt_field: settings.get("prompt")}
    )


def with_task_of(processor: MultimodalProcessor, source: MultimodalProcessor) -> MultimodalProcessor:
    """`processor` with the task of `source`. A model of another family gets only the options that it knows."""
    options = {name: value for name, value in source.task.processor_kwargs.items() if processor.takes(name)}
    return processor.with_task(replace(source.task, processor_kwargs=options))


def for_modalities(processor: MultimodalProcessor, config: MultimodalConfig) -> MultimodalProcessor:
    """A model that was loaded without its audio encoder gets no video's audio."""
    if "audio" in processor.markers and "audio" not in config.loaded_modalities:
        return processor.with_task(processor.task.override(processor_kwargs=_WITHOUT_AUDIO))
    return processor
