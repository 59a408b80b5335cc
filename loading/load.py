"""`polyvlm.load`: a model and its processor from a hub id, a folder, an adapter or a training run."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from ..configs.base import MultimodalConfig
from ..modeling.backends.choice import backend_of
from ..modeling.compiled.choice import compile_decoding, compile_if_possible
from ..modeling.quantization.w8a8 import W8A8Linear, has_int8_instructions, quantize_blocks
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import Task
from ..processors.stock.processor import StockProcessor
from ..utils.checkpoint_files import read_json
from ..utils.defaults import NO_TASK, InferenceQuantization, Precision, Quantization
from ..utils.errors import InputError, located, require_flag
from .devices import default_dtype
from .registry import CONFIGS, FAMILIES
from .stock_models import load_stock_model, parse_stock_config
from .tasks import with_stored_task, with_task_of

DeviceMap = str | int | torch.device | Mapping[str, str | int | torch.device] | None


def load(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    dtype: str | torch.dtype = "auto",
    device_map: DeviceMap = "auto",
    modalities: Sequence[str] | None = None,
    compile: bool = False,
    task: str | os.PathLike[str] | None = None,
) -> tuple[PreTrainedModel, MultimodalProcessor]:
    """Load a model with its processor: one of polyvlm's families, or any multimodal chat model that transformers has.

    Args:
        source: A hub id, a checkpoint's folder, an adapter, or the folder of a finished `polyvlm train`. An adapter
            is loaded on the base model that it names.
        quantize: "4bit" (NF4) or "8bit" to quantize the decoder with bitsandbytes as it loads. "w8a8" makes the
            encoders multiply in 8 bits instead, which is faster on a CPU with AVX512-VNNI and refused elsewhere.
        dtype: "float32", "bfloat16", "float16" or their `torch.dtype`. "auto" is the checkpoint's, or float16 on
            a GPU that only emulates bfloat16.
        device_map: Where the weights go, as in `from_pretrained`. "auto" uses the GPUs if there are any.
        modalities: The media to load encoders for, such as `["image"]`, or `[]` for text only. The default is all,
            and transformers' own classes can leave none out.
        compile: Decode with code that is compiled for this machine, and kept for later runs. Without a C++ compiler,
            or for one of transformers' own classes, it says so, and the model decodes as usual.
        task: A run or an export whose task replaces the model's own, or "none" to drop that.

    Returns:
        The model, in evaluation mode, and the processor, which holds the task of a tuned model.

    Example:
        >>> model, processor = polyvlm.load("HuggingFaceTB/SmolVLM-256M-Instruct")
        >>> polyvlm.Chat(model, processor).send([{"type": "image", "path": "photo.jpg"}, "What is this?"])
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"`source` is a {type(source).__name__}. Pass a hub id or the path of a folder.")
    require_flag("compile", compile)
    name = os.path.expanduser(source)
    processor = load_processor(name, task)
    return load_model(name, dtype, quantize, device_map, modalities, compile), processor


def load_processor(name: str, task: str | os.PathLike[str] | None = None) -> MultimodalProcessor:
    """The processor that `load` returns. Commands load it first, since it shows quickly whether `name` is a model."""
    config = load_config(name)
    families = [family for family in FAMILIES if family.model.config_class is type(config)]
    base = base_of(name)
    files = base if base and not read_json(name, "processor_config.json", {}) else name
    processor = families[0].load_processor(files) if families else StockProcessor.from_pretrained(files)
    if files != name and read_json(name, "tokenizer_config.json", {}):  # It may have tokens that the base's lacks.
        processor.tokenizer = type(processor.tokenizer).from_pretrained(name)
    if task is None:
        return with_stored_task(processor, name)
    if task == NO_TASK:
        return processor.with_task(Task())
    with located(f"the task {os.fspath(task)!r}"):
        return with_task_of(processor, load_processor(os.path.expanduser(task)))


def load_base_processor(base: str, model: str, processor: MultimodalProcessor) -> MultimodalProcessor:
    """The processor that asks `base` as `processor` asks `model`. If `base` can take the same input, it is that one."""
    base_processor = load_processor(base)
    if isinstance(processor, StockProcessor):  # Its class says nothing of the model that it is for.
        has_same_geometry = base_of(model) == base
    else:
        has_same_geometry = type(base_processor) is type(processor) and (
            processor.read_settings(load_config(base)) == processor.read_settings(load_config(model))
        )
    if has_same_geometry and base_processor.tokenizer.get_vocab() == processor.tokenizer.get_vocab():
        return processor
    return with_task_of(base_processor, processor)


def load_model(
    name: str,
    dtype: str | torch.dtype = "auto",
    quantize: str | None = None,
    device_map: DeviceMap = "auto",
    modalities: Sequence[str] | None = None,
    compile: bool | None = False,
) -> PreTrainedModel:
    """The model that `load` returns. `compile=None` is the commands' default: the C++ step wherever it can run."""
    config = load_config(name)
    is_stock = not isinstance(config, MultimodalConfig)
    if compile and is_stock:
        print(f"The model decodes without compiling: {config.model_type} runs in transformers' class.", file=sys.stderr)
    elif compile is not False and not is_stock:
        plain = load_model(name, dtype, quantize, device_map, modalities)
        (compile_decoding if compile else compile_if_possible)(plain)
        return plain
    if quantize == InferenceQuantization.w8a8:
        return _load_in_w8a8(name, dtype, device_map, modalities)
    if (base := base_of(name)) and read_json(name, "adapter_config.json", {}).get("num_virtual_tokens"):
        from peft import PeftModel  # Only its wrapper adds virtual tokens.

        wrapped: Any = PeftModel.from_pretrained(load_model(base, dtype, quantize, device_map, modalities), name)
        return wrapped
    precision = parse_dtype(dtype)
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    if precision is None and any(str(place) not in ("None", "cpu", "disk") for place in places):
        precision = default_dtype(config.dtype)
    options: dict[str, Any] = {} if modalities is None else {"modalities": modalities}
    if quantize is not None:
        options["quantization_config"] = _quantization_config(quantize, precision or config.dtype)
    options |= {"dtype": precision or "auto", "device_map": device_map}
    if is_stock:
        return load_stock_model(base or name, name if base else None, config, **options)
    model: Any = AutoModelForCausalLM.from_pretrained(name, **options)
    return model


def _load_in_w8a8(
    name: str, dtype: str | torch.dtype, device_map: DeviceMap, modalities: Sequence[str] | None
) -> PreTrainedModel:
    if not has_int8_instructions():
        raise InputError("w8a8 needs a CPU with AVX512-VNNI, and this one has none. Do not quantize, or choose 8bit.")
    model = load_model(name, dtype, None, device_map, modalities)
    if not all(weight.is_cpu for weight in model.parameters()):
        raise InputError("w8a8 runs only on the CPU, and the model is not wholly there. Do not quantize, or use 8bit.")
    quantize_blocks(backend_of(model).encoder_modules().values())
    if not any(isinstance(module, W8A8Linear) for module in model.modules()):
        raise InputError("w8a8 is for an encoder's transformer blocks, and this model has none. Do not quantize.")
    return model


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """None stands for "auto"."""
    if (name := str(dtype).removeprefix("torch.")) not in list(Precision):
        raise InputError(f"`dtype` is {dtype!r}. Choose one of {', '.join(Precision)}.")
    return None if name == Precision.auto else getattr(torch, name)


def absolute(name: str) -> str:
    """`name` in a form that means the same from any working directory."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def base_of(name: str) -> str | None:
    """The model that the adapter `name` was trained on, or None if `name` is no adapter."""
    if read_json(name, "config.json", {}):
        return None
    return read_json(name, "adapter_config.json", {}).get("base_model_name_or_path")


def load_config(name: str) -> PreTrainedConfig:
    """The config of the model `name`, or of its base if it is an adapter. Only a family's is a `MultimodalConfig`."""
    if re.match(r"(?i)https?://|([^/]*@)?[\w.-]+:\d+/", name) and not Path(name).is_dir():  # It may hold a key.
        raise InputError(
            "the model is a server's address. Only `polyvlm predict` and `polyvlm eval` take one, written like "
            "http://127.0.0.1:8000/v1."
        )
    if _is_missing_folder(name):
        raise InputError(f"there is no folder {name!r}. Pass a model's folder, an adapter's folder or a hub id.")
    base = base_of(name)
    if base and _is_missing_folder(base):
        raise InputError(
            f"{name!r} is an adapter for {base!r}, and there is no such folder. Correct `base_model_name_or_path` in "
            "its adapter_config.json."
        )
    content = read_json(base or name, "config.json", {})
    if not content and (checkpoints := sorted(path.name for path in Path(name).glob("checkpoint-*"))):
        raise InputError(f"{name!r} holds no finished model. Pass one of its folders: {', '.join(checkpoints)}.")
    if not content:
        raise InputError(f"{name!r} has no config.json, and is no adapter that names a base model. Check the name.")
    return parse_config(content, name)


def parse_config(content: dict[str, Any], name: str) -> PreTrainedConfig:
    """The config for the `content` of the config.json of the model `name`."""
    if (model_type := content.get("model_type")) not in CONFIGS:
        return parse_stock_config(content, name)
    config = CONFIGS[model_type].from_dict(content)
    if not isinstance(config, MultimodalConfig):
        raise InputError(f"{name!r} is a text-only {model_type}. Use a checkpoint with a vision tower.")
    return config


def _quantization_config(quantize: str, dtype: torch.dtype | str | None) -> BitsAndBytesConfig:
    if quantize not in list(Quantization):
        raise InputError(f"`quantize` is {quantize!r}. Choose one of {', '.join(InferenceQuantization)}, or pass None.")
    if quantize == Quantization.eight_bit:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype or torch.float32,
    )


def _is_missing_folder(name: str) -> bool:
    """Whether `name` is no folder and cannot be a hub id."""
    return not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists())
