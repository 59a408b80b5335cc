"""The task for programs that do not read task.json, such as vLLM and transformers' own processors.

It is written into the chat template and the image processor's settings as far as these can hold it, and is also
spelled out as those programs' arguments.
"""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from inspect import get_annotations
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from transformers import PreTrainedConfig

from ..processors.core.messages import Media
from ..processors.core.options import AUDIO_FLAGS, BUDGET_OPTIONS, TEXT_OPTIONS, VIDEO_OPTIONS
from ..processors.core.processor import MAX_FRAMES, MultimodalProcessor
from ..processors.core.task import Task
from ..processors.stock.options import replaced_settings
from ..processors.stock.processor import StockProcessor
from ..utils.checkpoint_files import without_nones
from .json_files import read_object, write_object
from .model_files import GENERATION_CONFIG, SETTINGS, TEMPLATES, find_files

# polyvlm's processors apply the task themselves and define this variable, so that an argument can override the task.
_TASK_LINE_START = "{% if task_applied is not defined %}"
_TASK_LINE = re.compile(rf"\A{re.escape(_TASK_LINE_START)}.*\n")
_COMMON_SIZES = [(side, side // aspect) for side in (24, 200, 640, 1280, 4000) for aspect in (1, 2, 3, 4)]


class Instruction(NamedTuple):
    """A sentence, and the code that it introduces."""

    text: str
    code: str


def write_template(processor: MultimodalProcessor, out: Path, with_task: bool) -> None:
    """Put a line that applies the task before the chat template in `out`, in the place of an earlier export's line."""
    source = processor.sort_arguments()[0].source
    template = with_task_line(processor) if with_task else _TASK_LINE.sub("", source)
    if template == source and not (with_task and "chat_template" in processor.task.processor_kwargs):
        return
    if (out / "chat_template.json").exists():
        write_object(out / "chat_template.json", {"chat_template": template})
    if (out / "chat_template.jinja").exists() or not (out / "chat_template.json").exists():
        (out / "chat_template.jinja").write_text(template, encoding="utf-8", newline="\n")


def with_task_line(processor: MultimodalProcessor, literal: Callable[[object], str] = repr) -> str:
    """The chat template after a line that applies the task. Jinja reads Python's literals, each on one line."""
    statements = [
        f"{{% if {name} is not defined %}}{{% set {name} = {literal(value)} %}}{{% endif %}}"
        for name, value in template_variables(processor).items()
    ]
    if system := processor.task.system:
        message = {"role": "system", "content": processor.system_content(system)}
        statements.append(
            "{% if not messages | selectattr('role', 'in', ['system', 'developer']) | list %}"
            f"{{% set messages = [{literal(message)}] + messages %}}{{% endif %}}"
        )
    line = f"{_TASK_LINE_START}{''.join(statements)}{{% endif %}}\n" if statements else ""
    return line + _TASK_LINE.sub("", processor.sort_arguments()[0].source)


def template_variables(processor: MultimodalProcessor) -> dict[str, Any]:
    """The task's variables, and the family's defaults that the template does not have itself."""
    if not processor.task:
        return {}
    template = processor.sort_arguments()[0]
    variables = {**processor.template_defaults(), **template.variables}
    return {name: value for name, value in variables.items() if template.reads(name)}


def write_image_settings(processor: MultimodalProcessor, saved: MultimodalProcessor, out: Path) -> None:
    """Make the task's image options the defaults of the files in `out`, from which `saved` was read without them."""
    options = _image_options(processor)
    before = saved.to_dict()  # SmolVLM's tokens per tile and SmolVLM2's video settings follow from the options.
    derived = {key: value for key, value in processor.to_dict().items() if key in before and value != before[key]}
    derived.pop("image_processor", None)
    if options and (settings := read_object(out / "preprocessor_config.json")):
        write_object(out / "preprocessor_config.json", settings | options)
    if (options or derived) and (settings := read_object(out / "processor_config.json")):
        if "image_processor" in settings:
            derived["image_processor"] = settings["image_processor"] | options
        write_object(out / "processor_config.json", settings | derived)


def write_stock_files(processor: StockProcessor, out: Path) -> None:
    """Make transformers' own classes ask the model in `out`, and stop its replies, as `processor` does."""
    # A stock processor does not look for its template in the tokenizer's config.
    if replaced_settings(processor.stock, processor.configured()) or not find_files(out, TEMPLATES):
        for name in find_files(out, SETTINGS, TEMPLATES):
            (out / name).unlink()
        processor.save_pretrained(out)
    settings = read_object(out / GENERATION_CONFIG)
    stated = settings.get("eos_token_id")
    if processor.stop_ids != (stated if isinstance(stated, list) else [stated]):
        padding = {"pad_token_id": processor.padding_id}
        write_object(out / GENERATION_CONFIG, padding | settings | {"eos_token_id": processor.stop_ids})


def stock_keywords(processor: StockProcessor, media: list[str]) -> dict[str, Any]:
    """The arguments of `apply_chat_template` for the part of the task that no file of transformers holds."""
    task, keywords = processor.task, {}
    if "video" in media and any(map(task.processor_kwargs.get, AUDIO_FLAGS)):
        keywords["load_audio_from_video"] = True
    control = processor.text_encoder().control
    if any(control.search(text) for text in (task.system, task.prompt, task.prompt_prefix) if text):
        keywords["sanitize_control_tokens"] = True
    return keywords | ({"processor_kwargs": options} if (options := text_options(task)) else {})


def text_options(task: Task) -> dict[str, Any]:
    return {name: value for name, value in task.processor_kwargs.items() if name in TEXT_OPTIONS}


def _image_options(processor: MultimodalProcessor) -> dict[str, Any]:
    """The task's options that the image processor has as settings."""
    options = processor.fixed_image_options()
    return {name: value for name, value in options.items() if name in _image_settings(processor)}


def _image_settings(processor: MultimodalProcessor) -> set[str]:
    images = processor.image_processor
    return {*images.to_dict(), *get_annotations(getattr(images, "valid_kwargs", dict))}


def depends_on_image(processor: MultimodalProcessor) -> bool:
    """Whether the task tiles some images otherwise than any fixed settings of the image processor would."""
    options, fixed = processor.image_options(), _image_options(processor)
    if isinstance(processor, StockProcessor) or options.keys().isdisjoint(BUDGET_OPTIONS):
        return False
    for size in _COMMON_SIZES:
        image = Media("image", None, loaded=Image.new("1", size))
        own = processor.item_options(image, options)
        has_no_setting = own.keys() - options.keys() - _image_settings(processor) or own.keys() & set(BUDGET_OPTIONS)
        if has_no_setting or processor.count_tokens(image, own) != processor.count_tokens(image, fixed):
            return True
    return False


def instructions(
    processor: MultimodalProcessor, model: str, config: PreTrainedConfig, media: list[str]
) -> list[Instruction]:
    """How to ask `model` in vLLM and in transformers as its task says. `media` are the modalities of its examples."""
    task, (template, _, options) = processor.task, processor.sort_arguments()
    images, variables = _image_options(processor), template_variables(processor)
    frames = {name: options[name] for name in VIDEO_OPTIONS if name in options}
    hears = any(map(options.get, AUDIO_FLAGS))
    is_stock = isinstance(processor, StockProcessor)
    if isinstance(processor, StockProcessor):  # Its files hold the options for images and videos.
        keywords, others = stock_keywords(processor, media), {}
    else:
        keywords = images | frames | text_options(task) | variables
        keywords |= {"load_audio_from_video": True} if hears else {}
        carried = (*images, *VIDEO_OPTIONS, *AUDIO_FLAGS, *(() if depends_on_image(processor) else BUDGET_OPTIONS))
        others = {name: value for name, value in processor.image_options().items() if name not in carried}
        grouped = options.get("videos_kwargs", {})
        if for_videos := {name: value for name, value in grouped.items() if value != images.get(name)}:
            others["videos_kwargs"] = for_videos

    if template.reads("thinking_mode"):  # vLLM writes DeepSeek's prompt itself, and thinks unless it is told not to.
        thinks = variables.get("thinking_mode") == "thinking" or bool(variables.get("thinking"))
        variables = {"enable_thinking": thinks} | variables
    if not frames.pop("do_sample_frames", True):
        frames = {"num_frames": -1}
    flags: dict[str, Mapping[str, object]] = {
        "--mm-processor-kwargs": images | ({"use_audio_in_video": True} if hears else {}),
        "--media-io-kwargs": {"video": frames} if frames else {},
        "--default-chat-template-kwargs": variables,
    }
    command = ["vllm", "serve", model]
    if hasattr(config, "auto_map") and not is_stock:
        command.append("--trust-remote-code")
    if config.dtype == torch.float32:  # By default vLLM would round the weights to 16 bits.
        command += ["--dtype", "float32"]
    command += [part for flag, value in flags.items() if value for part in (flag, _json(value))]

    found = [Instruction("Serve it in vLLM with", shlex.join(command))]
    if constraint := without_nones({"json": task.schema, "choice": task.choices}):
        found.append(
            Instruction("To constrain its replies, add to each request", _json({"structured_outputs": constraint}))
        )
    if keywords:
        whose = "transformers'" if is_stock else "transformers' or the authors'"
        found.append(Instruction(f"With {whose} processor, pass `apply_chat_template`", as_arguments(keywords)))
    if is_stock and "video" in media and not frames and not processor.video_processor.do_sample_frames:
        text = f"transformers would take all frames of a video. For one with over {MAX_FRAMES}, as in training, pass it"
        found.append(Instruction(text, as_arguments({"processor_kwargs": {"num_frames": MAX_FRAMES}})))
    if others:
        found.append(
            Instruction("Neither has a counterpart of these options, so inputs can differ there", _json(others))
        )
    return found


def as_arguments(keywords: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in keywords.items())


def _json(value: Mapping[str, object]) -> str:
    return json.dumps(value, ensure_ascii=False)
