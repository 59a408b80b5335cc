"""Everything in a repository besides the weights, the bundled code and the card."""

import fnmatch
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer, PreTrainedTokenizerBase, ProcessorMixin

from ..loading.run_record import RECORD
from ..processors.core.processor import MultimodalProcessor, as_multimodal
from ..utils.errors import InputError
from .json_files import read_object, scrub, write_object
from .source import ADAPTER_CONFIG, CARD, CONFIG, LICENCE_FILES, OTHER_WEIGHTS, STATE, SourceModel

SETTINGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
TEMPLATES = ("chat_template.j*", "additional_chat_templates/*")
TOKENIZER = ("tokenizer*", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")
_TRAINING = (
    *(RECORD, STATE, "training_args.*", "skipped-rows.json", "complete.json", "loss.png", "*_results.json"),
    *("optimizer*", "scheduler.*", "scaler.*", "rng_state*", "*.log", "*events.out.*", "global_step*", "latest"),
    *("training.yaml", "media-checksums.json", "zero_to_fp32.py", "checkpoint-*", "runs/*", "logs/*", "wandb/*"),
)
_LEFT_OUT = (CARD, "adapter_*", "model*.safetensors*", "*.pyc", *OTHER_WEIGHTS, *_TRAINING)


def write_side_files(source: SourceModel, config: dict[str, Any] | None, out: Path, with_code: bool) -> None:
    """The base's files, replaced by the source's where training changed what they say."""
    folder, layout = source.files.folder, source.layout
    _copy(layout, out, [name for name in _files(layout) if with_code or not name.endswith(".py")])
    if source.base:
        _copy(source.base.folder, out, _files(source.base.folder, LICENCE_FILES))
    _copy(source.weights, out, [CONFIG])
    if config is not None:
        write_object(out / CONFIG, config)
    if folder != layout:
        _copy(folder, out, _files(folder, ["generation_config.json"]))
        for group in _changed_groups(folder, layout):
            for name in _files(out, group):
                (out / name).unlink()
            _copy(folder, out, _files(folder, group))
    for path in out.glob("*config.json"):
        content = read_object(path)
        if (public := scrub(content)) != content:
            write_object(path, public)


def trained_with(source: SourceModel) -> tuple[Path, Path | None]:
    """The folder of the source's processor, and that of its tokenizer if it was saved alone."""
    folder = source.files.folder
    if folder == source.layout or not _files(folder, TOKENIZER):
        return source.layout, None
    return (folder, None) if _files(folder, SETTINGS) else (source.layout, folder)


def load_processor(folder: Path, name: object) -> MultimodalProcessor:
    """The processor in `folder`, which has the files of the model `name`."""
    remedy = "Save the processor there, or name the model that it was trained from with `--base-model`."
    if not _files(folder, TOKENIZER):
        raise InputError(f"{name} has no tokenizer. {remedy}")
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"the processor of {name} does not load ({error}). {remedy}") from error
    if not isinstance(processor, ProcessorMixin):
        raise InputError(f"{name} has no processor. {remedy}")
    return as_multimodal(processor)


def _changed_groups(folder: Path, base: Path) -> list[tuple[str, ...]]:
    """Saving respells a processor's files in a way that older programs cannot read, so only real changes count."""
    if not _files(folder, TOKENIZER):
        return []
    before = load_processor(base, base)
    after = load_processor(folder, folder) if _files(folder, SETTINGS) else None
    tokenizer = after.tokenizer if after else AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    groups: list[tuple[str, ...]] = []
    if _vocabulary(tokenizer) != _vocabulary(before.tokenizer):
        groups.append(TOKENIZER)
    if after and _settings(after) != _settings(before):
        groups.append(SETTINGS)
    # Without a file of its own, the template goes with the tokenizer.
    rides_along = not _files(base, TEMPLATES)
    if after:
        changed = after.chat_template != before.chat_template
    else:
        changed = rides_along and tokenizer.chat_template != before.tokenizer.chat_template
    return [*groups, TEMPLATES] if changed or (rides_along and TOKENIZER in groups) else groups


def _vocabulary(tokenizer: PreTrainedTokenizerBase) -> Any:
    return tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.model_max_length


def _settings(processor: MultimodalProcessor) -> str:
    def plain(value: object) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: plain(inner) for key, inner in value.items() if key not in ("auto_map", "processor_class")}

    images = getattr(processor, "image_processor", None)
    return json.dumps(plain(processor.to_dict() | {"images": images and images.to_dict()}), sort_keys=True, default=str)


def _files(folder: Path, patterns: Iterable[str] = ("*",)) -> list[str]:
    """The files that belong to the model in `folder`: none that is hidden, of a training run, or of another model."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and not _holds_model(Path(parent, name))]
        found += [Path(parent, name).relative_to(folder).as_posix() for name in files if not name.startswith(".")]
    return sorted(name for name in found if matches(name, patterns) and not matches(name, _LEFT_OUT))


def _holds_model(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() or any(folder.glob("model*.safetensors"))


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _copy(folder: Path, out: Path, names: Iterable[str]) -> None:
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, out / name)
