"""`polyvlm.export`: a folder that is ready for the hub, from a checkpoint, an adapter or a training run."""

import os
import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Literal

import torch

from ..loading.load import parse_dtype
from ..modeling.backends.choice import backend_of
from ..processors.core.processor import MultimodalProcessor
from ..processors.stock.processor import StockProcessor
from ..utils.errors import InputError, printable, require_flag, writing
from .bundle import write_bundle
from .card import Usage, write_card
from .check import UPDATE_TOLERANCE, plan_check, run_check
from .engines import instructions, write_image_settings, write_stock_files, write_template
from .gguf.export import FILES, GgufExport, outtype_for
from .gguf.llama_cpp import LlamaCpp, refuse_lacking
from .json_files import read_object
from .manifest import Manifest
from .model_files import CONFIG, EDITABLE, LOADED, find_code, matching, named_code
from .push import require_repo_id, upload
from .side_files import read_processor, scrub_configs, with_source_task, write_side_files
from .snippet import Layout, example_media
from .source import SourceModel, find_source
from .staging import REPEAT, require_free, require_room, staged
from .tensors import total_size, write_tensors
from .weights import SIXTEEN_BITS, WeightPlan

Progress = Callable[[str], object]
_MOST_NAMES_SHOWN = 8


def export(
    source: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    code: Literal["bundled", "base"] = "bundled",
    *,
    format: Literal["safetensors", "gguf"] = "safetensors",
    llama_cpp: str | PathLike[str] | None = None,
    quantize: str | None = None,
    base_model: str | PathLike[str] | None = None,
    dtype: str | torch.dtype = "auto",
    check: bool = True,
    overwrite: bool = False,
    push: str | None = None,
    private: bool = True,
    progress: Progress = lambda step: None,
) -> Path:
    """Write a model with its task and its card to a folder that is ready for the hub.

    Args:
        source: A checkpoint, a hub id, a LoRA adapter (which is merged) or a training folder.
        out: The folder to make. Without it, `source` is an earlier export, which `push` uploads as it is.
        code: With "bundled" the folder loads without polyvlm, and with "base" it has the base model's layout.
            One of transformers' own models needs no code, and gets none either way.
        format: "gguf" writes `model.gguf`, `mmproj.gguf` and a `Modelfile`, for llama.cpp and Ollama.
        llama_cpp: For "gguf", llama.cpp's folder, whose converter is run. By default it is looked for on the PATH.
        quantize: For "gguf", "8bit" stores the weights in 8 bits instead of 16.
        base_model: What `source` was trained from, where it names nothing or the wrong model.
        dtype: The type to cast the weights to. "auto" keeps an adapter's update by storing the merged weights in
            float32, and keeps the type of every other tensor.
        check: Reload the result in a new process and compare its logits with the source's. For "gguf", compare a
            reply in llama.cpp's server, if that is installed.
        overwrite: Write to an `out` that is not empty. This replaces the files of an earlier export, and no others.
        push: A repository on the hub to upload to.
        private: Keep that repository private.
        progress: A function that gets a line for each step.

    Returns:
        The folder.

    Example:
        >>> polyvlm.export("tuned", "my-model", push="me/my-model")
    """
    if code not in ("bundled", "base"):
        raise InputError(f"`code` is {code!r}. Choose 'bundled' or 'base'.")
    if format not in ("safetensors", "gguf"):
        raise InputError(f"`format` is {format!r}. Choose 'safetensors' or 'gguf'.")
    if format != "gguf" and (llama_cpp is not None or quantize is not None):
        raise InputError("`--llama-cpp` and `--quantize` apply only to a GGUF. Pass `--format gguf` with them.")
    precision = parse_dtype(dtype)
    if not isinstance(source, str | PathLike) or not isinstance(out, str | PathLike | None):
        raise InputError("`source` and `out` must be paths or names. Save a loaded model with `save_pretrained` first.")
    require_flag("private", private)
    if push is not None:
        require_repo_id(push)
    folder = Path(source if out is None else out).expanduser().resolve()
    base_name = None if base_model is None else os.fspath(base_model)
    if out is not None and format == "gguf":
        outtype = outtype_for(precision, quantize)
        model = _find_for_gguf(os.fspath(source), base_name)
        gguf = GgufExport(model, LlamaCpp.find(llama_cpp), outtype, check, progress)
        require_free(folder, overwrite, model.inputs(), FILES)
        with staged(folder, overwrite) as draft:
            gguf.write(draft, push or folder.name, os.fspath(out))
    elif out is not None:
        bundled = code == "bundled"
        # The check needs the base's weights to judge the rounding of a fully trained model.
        model = find_source(os.fspath(source), base_name, not bundled or (check and precision in SIXTEEN_BITS))
        require_free(folder, overwrite, model.inputs())
        weights = WeightPlan(model, precision, complete=not bundled)
        with staged(folder, overwrite) as draft:
            _write(model, weights, draft, push or folder.name, "stock" if weights.is_stock else code, check, progress)
    elif push is None or code != "bundled" or base_model is not None or precision is not None or quantize:
        raise InputError("name the folder to write as OUT. Without it, `--push` uploads an earlier export as it is.")
    if push is not None:
        progress(f"Uploading to {push}")
        progress(f"Uploaded to {upload(folder, push, private)}")
    return folder


def _find_for_gguf(source: str, base_model: str | None) -> SourceModel:
    model = find_source(source, base_model, True)
    refuse_lacking(read_object(model.weights / CONFIG).get("model_type", ""))
    return model


def _write(
    source: SourceModel, weights: WeightPlan, draft: Path, name: str, layout: Layout, check: bool, progress: Progress
) -> None:
    """Write the whole export to `draft`. Its card loads it as `name`."""
    require_room(draft, total_size(weights.tensors))
    with writing("the export", REPEAT):
        processor = _write_processor(source, weights, draft, layout)
    loaded = backend_of(weights.model).modalities if weights.is_stock else weights.config.loaded_modalities
    modalities = [modality for modality in loaded if modality in processor.markers]
    job = plan_check(source, weights, layout, processor.task, modalities) if check else None
    for line in filter(None, [processor.task.describe(), _describe_left_out(source, draft), weights.describe_size()]):
        progress(line)
    if source.trained_quantized:
        progress(
            f"The adapter was trained on weights quantized to {source.trained_quantized}, and is merged into the "
            "unquantized ones. Scores from training are not the export's, so score it with `polyvlm eval`."
        )
    with writing("the export", REPEAT):
        write_tensors(weights.tensors, draft, progress)
    share = None
    if job:
        progress("Checking it in a new process")
        line, share = run_check(job, draft)
        progress(line)
    if weights.rounded_to:
        _warn_of_rounding(weights.rounded_to, share)

    media = example_media(source, processor.task, modalities)
    advice = [] if layout == "bundled" else instructions(processor, name, weights.config, media)
    with writing("the export", REPEAT):
        write_card(source, weights, Usage(name, layout, processor, modalities, media, advice), share, draft)
        Manifest.of_new_export(draft, media).write(draft)
    for text, code in advice:
        progress(printable(f"{text}: {code}"))


def _write_processor(source: SourceModel, weights: WeightPlan, draft: Path, layout: Layout) -> MultimodalProcessor:
    """Write everything but the weights and the card, and return the processor with its task."""
    write_side_files(source, weights.changed_config(), draft, with_code=layout == "base")
    saved = read_processor(draft, source.files.hub_id or source.files.folder)
    processor = with_source_task(saved, source)
    processor.task.save_pretrained(draft)
    # Without `trust_remote_code`, `AutoProcessor` gives transformers' own class for SmolVLM even beside polyvlm.
    for_other_programs = layout != "bundled" or processor.stock_class is not None
    if isinstance(processor, StockProcessor):
        write_stock_files(processor, draft)
    elif for_other_programs:
        write_image_settings(processor, saved, draft)
    write_template(processor, draft, with_task=for_other_programs)
    scrub_configs(draft, with_code=layout == "base")
    if layout == "bundled":
        write_bundle(weights.model, processor, draft)
    elif missing := sorted(named_code(draft / CONFIG) - find_code(draft)):
        warnings.warn(
            f"The config names {missing[0]}, which the source lacks. Programs that run the authors' code need it: "
            "name a complete base model with `--base-model`.",
            stacklevel=4,
        )
    return processor


def _describe_left_out(source: SourceModel, draft: Path) -> str | None:
    """The line that names what the source's folder holds besides its model."""
    names = {path.name for path in source.files.folder.iterdir() if not (draft / path.name).exists()}
    left_out = sorted(name for name in names - matching(names, LOADED, EDITABLE) if not name.startswith("."))
    if not left_out:
        return None
    more = f" and {len(left_out) - _MOST_NAMES_SHOWN} more" if len(left_out) > _MOST_NAMES_SHOWN else ""
    return printable(f"Left out: {', '.join(left_out[:_MOST_NAMES_SHOWN])}{more}.")


def _warn_of_rounding(dtype: str, share: float | None) -> None:
    """`share` is the error that rounding causes, as a share of the update. It is None if it was not measured."""
    if share is None or share > UPDATE_TOLERANCE:
        effect = (
            "can undo a small update" if share is None else f"moves the logits by {share:.0%} of what training changed"
        )
        warnings.warn(
            f"Rounding the weights to {dtype} {effect}, so the export may score differently. Score it with "
            "`polyvlm eval`, or leave out `--dtype`.",
            stacklevel=4,
        )
