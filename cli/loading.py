"""Loading the MODEL argument of a command: a hub id, a folder or an adapter."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoProcessor

from .._registry import FAMILIES
from ..configs.errors import InputError
from ..configs.files import read_json


def load_processor(name: str) -> Any:
    """The processor of `name`, which also shows cheaply that `name` is a model of ours."""
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists()):
        raise InputError(f"there is no folder {name!r}. Pass a model's folder, an adapter's folder or a hub id.")
    checkpoint = name
    config = read_json(name, "config.json", {})
    if not config and (base := read_json(name, "adapter_config.json", {}).get("base_model_name_or_path")):
        config = read_json(base, "config.json", {})
        checkpoint = name if read_json(name, "processor_config.json", {}) else base
    if not config:
        raise InputError(f"{name!r} has no config.json, and is no adapter that names a base model. Check the name.")
    supported = [family.model.config_class.model_type for family in FAMILIES]
    if config.get("model_type") not in supported:
        raise InputError(f"{name!r} is a model of type {config.get('model_type')}. Use one of: {', '.join(supported)}.")
    return AutoProcessor.from_pretrained(checkpoint)


def load_model(name: str, dtype: str) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map="auto", output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name!r} lacks {len(missing)} weights, such as `{missing[0]}`. Get a complete copy.")
    return model
