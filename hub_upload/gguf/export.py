"""Writing a GGUF export: its steps, and the commands that run the result."""

import json
import shlex
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...processors.core.processor import MultimodalProcessor
from ...processors.core.task import TASK_FILE
from ...utils.errors import InputError, printable, writing
from ..card import Usage, write_card
from ..check import dtype_that_fits
from ..engines import Instruction
from ..json_files import read_object
from ..manifest import Manifest
from ..model_files import CONFIG, LICENCES, MODELFILE, find_files
from ..snippet import example_media
from ..source import SourceModel
from ..staging import REPEAT, require_room
from ..tensors import total_size, write_tensors
from ..weights import WeightPlan
from . import add_keys
from .check import check_in_llama_cpp
from .checkpoint import write_processor, write_task
from .images import ImagePlan, plan_images
from .llama_cpp import SERVER, LlamaCpp
from .prompts import MODEL, PROJECTOR

FILES = (MODEL, PROJECTOR, MODELFILE)
# float16 is the default, since it keeps more of a small update than bfloat16 does.
_OUTTYPES = {None: "f16", torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 1.1}


def outtype_for(dtype: torch.dtype | None, quantize: str | None) -> str:
    """The converter's name for the type of the weights."""
    if quantize is None:
        return _OUTTYPES[dtype]
    if quantize != "8bit":
        raise InputError(
            f"`quantize` is {quantize!r}, and the converter has only '8bit'. For fewer bits, export in 16 and run "
            f"llama.cpp's `llama-quantize` on {MODEL}."
        )
    if dtype is not None:
        raise InputError("`dtype` and `quantize` both set the type of the weights. Keep one.")
    return "q8_0"


@dataclass
class GgufExport:
    source: SourceModel
    llama_cpp: LlamaCpp
    outtype: str
    check: bool
    progress: Callable[[str], object]

    def write(self, draft: Path, name: str, folder: str) -> None:
        """Write the whole export to `draft`. Its card calls it `name`, and its commands find it in `folder`."""
        weights = WeightPlan(self.source, None, complete=True)
        if weights.quantization:
            weights = WeightPlan(self.source, torch.float32, complete=True)
        parameters = sum(weight.numel() for weight in weights.model.parameters())
        require_room(draft, total_size(weights.tensors) + int(parameters * _BYTES[self.outtype]))
        check_dtype = dtype_that_fits(weights) if self.check and self.llama_cpp.server else None
        (merged := draft / "merged").mkdir()
        with writing("the export", REPEAT):
            processor = write_processor(self.source, weights, merged)
        if "image" not in processor.markers or "image" not in getattr(weights.config, "loaded_modalities", ["image"]):
            raise InputError("the model has no tower, so there is no projector to write. Export one that sees images.")
        self.llama_cpp.require_support(read_object(merged / CONFIG))

        images = plan_images(processor, weights.config.model_type)
        differences = [*images.differences, *_other_differences(self.source, processor)]
        self.progress(processor.task.describe())
        for difference in differences:
            warnings.warn(difference, stacklevel=3)
        with writing("the export", REPEAT):
            write_task(processor, weights, images, merged, draft)
            write_tensors(weights.tensors, merged, lambda line: None)
        self._convert(processor, merged, draft, images, Path(name).name)
        for file in find_files(merged, LICENCES, TASK_FILE):
            (merged / file).rename(draft / file)
        shutil.rmtree(merged)

        flags = ["--jinja", *images.flags]
        if self.llama_cpp.server and check_dtype:
            self.progress("Checking it in llama.cpp")
            result = check_in_llama_cpp(self.llama_cpp.server, flags, draft, self.source, processor, check_dtype)
        else:
            result = "It was not checked in llama.cpp" + (f", since no {SERVER} was found." if self.check else ".")
        self.progress(result)
        limits = [f"The weights are stored as {self.outtype.upper()}, and were not scored so.", result, *differences]
        usage = Usage(name, "gguf", processor, ["image"], ["image"], _instructions(processor, ".", flags), limits)
        with writing("the export", REPEAT):
            write_card(self.source, weights, usage, None, draft)
            Manifest.of_new_export(draft, usage.media).write(draft)
        for text, code in _instructions(processor, folder, flags):
            self.progress(printable(f"{text}: {code}"))

    def _convert(self, processor: MultimodalProcessor, merged: Path, draft: Path, images: ImagePlan, name: str) -> None:
        convert = partial(self.llama_cpp.run, self.llama_cpp.converter, merged)
        options = ("--outtype", self.outtype, f"--model-name={name}")
        # Where transformers lacks the tokenizer, the converter gets polyvlm's in place of the repository's code.
        has_own_tokenizer = not type(processor.tokenizer).__module__.startswith("transformers.")
        self.progress(f"Writing {MODEL}")
        convert("--outfile", draft / MODEL, *options, with_polyvlm=has_own_tokenizer)
        self.progress(f"Writing {PROJECTOR}")
        convert("--outfile", draft / PROJECTOR, *options, "--mmproj")
        if images.keys:
            converted = (draft / PROJECTOR).rename(merged / PROJECTOR)
            entries = (f"{key}={value}" for key, value in images.keys.items())
            self.llama_cpp.run(Path(add_keys.__file__), converted, draft / PROJECTOR, *entries)


def _other_differences(source: SourceModel, processor: MultimodalProcessor) -> list[str]:
    media = example_media(source, processor.task, processor.markers)
    if {"video", "audio"}.isdisjoint(media):
        return []
    return [
        "The model was tuned on videos or audio, and only the options for images go along. llama.cpp reads such files "
        "by its own rules, and Ollama takes none. Training on images would carry over."
    ]


def _instructions(processor: MultimodalProcessor, folder: str, flags: list[str]) -> list[Instruction]:
    task, files = processor.task, [Path(folder, name).as_posix() for name in FILES]
    found = [
        Instruction("Serve it in llama.cpp with", shlex.join([SERVER, "-m", files[0], "--mmproj", files[1], *flags])),
        Instruction("Add it to Ollama with", shlex.join(["ollama", "create", "my-model", "-f", files[2]])),
    ]
    if prompt := task.prompt or task.prompt_prefix:
        found.append(Instruction("After the image, send the text", json.dumps(prompt, ensure_ascii=False)))
    if task.schema or task.choices:
        schema = {name: value for name, value in (task.schema or {}).items() if not name.startswith("x-")}
        constraint: dict[str, Any] = {
            "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        }
        if task.choices:
            constraint = {
                "grammar": 'root ::= " "? (' + " | ".join(json.dumps(c, ensure_ascii=False) for c in task.choices) + ")"
            }
        found.append(
            Instruction(
                "To constrain its replies in llama.cpp, add to each request", json.dumps(constraint, ensure_ascii=False)
            )
        )
    return found
