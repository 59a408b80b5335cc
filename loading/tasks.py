"""Giving a processor its task: the one that a run saved or recorded, or that of another model."""

from dataclasses import replace
from pathlib import Path

from ..processors.core.options import merge_options
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import Task
from ..utils.checkpoint_files import read_optional_json
from .run_record import RECORD, RunRecord

WITHOUT_AUDIO = {"use_audio_in_video": False}


def with_stored_task(processor: MultimodalProcessor, name: str) -> MultimodalProcessor:
    """`processor` with the task of the model `name`. An adapter may have come with its base's processor."""
    task = Task.from_pretrained(name)
    if not task and (Path(name).is_dir() or read_optional_json(name, RECORD, {})):
        record = RunRecord.of_model(name)
        task = task_of_record(record, processor) if record and record.task is None else task
    return processor.with_task(task) if task and task != processor.task else processor


def task_of_record(record: RunRecord, processor: MultimodalProcessor) -> Task:
    """The task of a run that has no task.json. Such runs trained without a video's audio unless they asked for it."""
    settings = record.settings
    defaults = WITHOUT_AUDIO if "audio" in processor.markers else {}
    options = merge_options(defaults, settings.get("processor_kwargs") or {})
    roles = [entry.partition("=")[0].strip().lower() for entry in ",".join(settings.get("columns") or ()).split(",")]
    prompt_field = "prompt_prefix" if {"prompt", "question"} & set(roles) else "prompt"
    return Task(processor_kwargs=options, columns=settings.get("columns")).override(
        **{prompt_field: settings.get("prompt")}
    )


def with_task_of(processor: MultimodalProcessor, source: MultimodalProcessor) -> MultimodalProcessor:
    """`processor` with the task of `source`, which may be of another family."""
    return with_known_options(processor, source.task)


def with_known_options(processor: MultimodalProcessor, task: Task) -> MultimodalProcessor:
    """`processor` with `task`, less the options that it does not know."""
    options = {name: value for name, value in task.processor_kwargs.items() if processor.takes(name)}
    return processor.with_task(replace(task, processor_kwargs=options))
