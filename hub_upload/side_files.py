"""The configs, the processor's files and the licence of an export."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin

from ..loading.registry import auto_processor
from ..loading.tasks import with_stored_task
from ..processors.conversion import as_multimodal
from ..processors.core.options import merge_options
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import TASK_FILE, Task
from ..processors.stock.processor import StockProcessor
from ..utils.errors import InputError
from .json_files import read_object, without_auto_maps, write_object
from .model_files import (
    CONFIG,
    GENERATION_CONFIG,
    LICENCES,
    SETTINGS,
    SPEECH,
    TEMPLATES,
    TOKENIZER,
    find_code,
    find_files,
)
from .privacy import scrub
from .source import SourceModel


def write_side_files(source: SourceModel, config: Mapping[str, object] | None, out: Path, with_code: bool) -> None:
    """Copy the base's files, and the source's where training changed them. `config` replaces the source's config."""
    folder, layout = source.files.folder, source.layout
    _copy(layout, out, find_files(layout, SETTINGS, TEMPLATES, TOKENIZER))
    if with_code:
        _copy(layout, out, find_code(layout) | find_files(layout, SPEECH))
    for origin in (folder, source.base.folder) if source.base else (folder,):
        _copy(origin, out, find_files(origin, LICENCES))
    for origin in (layout, folder):
        _copy(origin, out, find_files(origin, re.escape(GENERATION_CONFIG)))
    _copy(source.weights, out, [CONFIG])
    if config is not None:
        write_object(out / CONFIG, config)
    for group in _changed_groups(folder, layout) if folder != layout else ():
        for name in find_files(out, group):
            (out / name).unlink()
        _copy(folder, out, find_files(folder, group))
    settings_folder, _ = processor_folders(source)
    _copy(settings_folder, out, find_files(settings_folder, re.escape(TASK_FILE)))


def scrub_configs(out: Path, with_code: bool) -> None:
    """Remove local paths and secrets, and the names of the authors' code unless that is exported."""
    for path in out.glob("*config.json"):
        content = read_object(path)
        if (public := scrub(content if with_code else without_auto_maps(content))) != content:
            write_object(path, public)


def processor_folders(source: SourceModel) -> tuple[Path, Path | None]:
    """The folder of the processor that `source` was trained with, and that of its tokenizer if it was saved alone."""
    folder = source.files.folder
    if folder == source.layout or not find_files(folder, TOKENIZER):
        return source.layout, None
    return (folder, None) if find_files(folder, SETTINGS) else (source.layout, folder)


def read_processor(folder: Path, name: object) -> MultimodalProcessor:
    """The processor in `folder`. Errors call the model `name`."""
    remedy = "Save the processor there, or name the model that it was trained from with `--base-model`."
    if not find_files(folder, TOKENIZER):
        raise InputError(f"{name} has no tokenizer. {remedy}")
    try:
        processor = auto_processor(folder)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"the processor of {name} does not load ({error}). {remedy}") from error
    if not isinstance(processor, ProcessorMixin):
        raise InputError(f"{name} has no processor. {remedy}")
    return as_multimodal(processor)


def with_source_task(processor: MultimodalProcessor, source: SourceModel) -> MultimodalProcessor:
    """`processor` with the task of `source`.

    Training and scoring give a model that hears a video's audio by default, and `apply_chat_template` does not. So the
    task of a tuned model states that default.
    """
    processor = with_stored_task(processor, str(source.files.folder))
    options = processor.task.processor_kwargs
    if {"audio", "video"} <= processor.markers.keys() and (source.is_tuned or processor.task):
        options = merge_options({"use_audio_in_video": True}, options)
    return processor.with_task(processor.task.override(processor_kwargs=options))


def _changed_groups(folder: Path, base: Path) -> list[str]:
    """The patterns of those processor files in `folder` that behave differently from the ones in `base`.

    The others are taken from the base, since `save_pretrained` writes them in a form that older programs cannot read.
    """
    if not find_files(folder, TOKENIZER):
        return []
    before = read_processor(base, base)
    after = read_processor(folder, folder) if find_files(folder, SETTINGS) else None
    if after and isinstance(before, StockProcessor) and Task.from_pretrained(base).checkpoint_options:
        return [TOKENIZER, SETTINGS, TEMPLATES]  # Those of the base hold the options of an earlier task.
    tokenizer = after.tokenizer if after else AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    groups = []
    if _vocabulary(tokenizer) != _vocabulary(before.tokenizer):
        groups.append(TOKENIZER)
    if after and _settings(after.with_task(Task())) != _settings(before):  # The task's options are written later.
        groups.append(SETTINGS)
    template_is_in_tokenizer = not find_files(base, TEMPLATES)
    if after:
        template_changed = after.chat_template != before.chat_template
    else:
        template_changed = template_is_in_tokenizer and tokenizer.chat_template != before.tokenizer.chat_template
    if template_changed or (template_is_in_tokenizer and TOKENIZER in groups):
        groups.append(TEMPLATES)
    return groups


def _vocabulary(tokenizer: PreTrainedTokenizerBase) -> tuple[object, ...]:
    return tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.model_max_length


def _settings(processor: MultimodalProcessor) -> str:
    def without_class_names(value: object) -> object:
        if not isinstance(value, dict):
            return value
        kept = value.keys() - {"auto_map", "processor_class"}
        return {key: without_class_names(value[key]) for key in kept}

    images = getattr(processor, "image_processor", None)
    settings = processor.to_dict() | {"images": images and images.to_dict()}
    return json.dumps(without_class_names(settings), sort_keys=True, default=str)


def _copy(folder: Path, out: Path, names: Iterable[str]) -> None:
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, out / name)
