"""Loading the MODEL argument of a command: a hub id, a folder or an adapter."""

from enum import StrEnum
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, BitsAndBytesConfig

from .._registry import FAMILIES
from ..configs.errors import InputError
from ..configs.files import read_json


class Precision(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Quantization(StrEnum):
    four_bit = "4bit"
    eight_bit = "8bit"


def absolute(name: str) -> str:
    """`name` in a form that means the same from any working directory."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def base_of(name: str) -> str | None:
    """The model that the adapter `name` was trained on, or None if `name` is no adapter."""
    if read_json(name, "config.json", {}):
        return None
    return read_json(name, "adapter_config.json", {}).get("base_model_name_or_path")


def check_model(name: str) -> None:
    """Refuse a `name` that is no model of ours, and no adapter for one. Only configs are read."""
    if _is_missing_folder(name):
        raise InputError(f"there is no folder {name!r}. Pass a model's folder, an adapter's folder or a hub id.")
    base = base_of(name)
    if base and _is_missing_folder(base):
        raise InputError(
            f"{name!r} is an adapter for {base!r}, and there is no such folder. Correct `base_model_name_or_path` in "
            "its adapter_config.json."
        )
    config = read_json(base or name, "config.json", {})
    if not config and (checkpoints := sorted(path.name for path in Path(name).glob("checkpoint-*"))):
        raise InputError(f"{name!r} holds no finished model. Pass one of its folders: {', '.join(checkpoints)}.")
    if not config:
        raise InputError(f"{name!r} has no config.json, and is no adapter that names a base model. Check the name.")
    supported = [family.model.config_class.model_type for family in FAMILIES]
    if config.get("model_type") not in supported:
        raise InputError(f"{name!r} is a model of type {config.get('model_type')}. Use one of: {', '.join(supported)}.")
    if type(AutoConfig.from_pretrained(base or name)) not in [family.model.config_class for family in FAMILIES]:
        raise InputError(f"{name!r} is a text-only {config['model_type']}. Use a checkpoint with a vision tower.")


def load_processor(name: str) -> Any:
    """The processor of `name`, which also shows cheaply that `name` is a model of ours."""
    check_model(name)
    return AutoProcessor.from_pretrained(
        name if read_json(name, "processor_config.json", {}) else base_of(name) or name
    )


def load_model(name: str, dtype: str, quantize: str | None = None, device_map: Any = "auto") -> Any:
    options = {"quantization_config": _quantization_config(name, dtype, quantize)} if quantize else {}
    return AutoModelForCausalLM.from_pretrained(name, dtype=str(dtype), device_map=device_map, **options)


def _quantization_config(name: str, dtype: str, quantize: str) -> BitsAndBytesConfig:
    if quantize == Quantization.eight_bit:
        return BitsAndBytesConfig(load_in_8bit=True)
    stated = AutoConfig.from_pretrained(base_of(name) or name).dtype if dtype == Precision.auto else str(dtype)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=stated or torch.float32,
    )


def _is_missing_folder(name: str) -> bool:
    """Whether `name` is no folder and cannot be a hub id."""
    return not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists())
