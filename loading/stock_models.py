"""Loading a checkpoint of no family into transformers' own class. No code from the hub runs."""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from safetensors import SafetensorError
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from ..modeling.backends.base import Backend
from ..modeling.backends.choice import auto_class_of, backend_of, empty_model
from ..modeling.backends.parts import holds
from ..modeling.backends.stock import keep_4bit_layout
from ..modeling.core.adapters import AdapterMixin
from ..modeling.core.integrity import CheckpointError
from ..modeling.optimizations.overrides import derive
from ..modeling.optimizations.registry import apply_cpu_kernels
from ..utils.errors import InputError, located
from .registry import CONFIGS

_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_REMEDY = "Download or save the checkpoint again."
_BUILT_IN = ("eager", "sdpa")


def parse_stock_config(content: dict[str, Any], name: str) -> PreTrainedConfig:
    """transformers' config for the `content` of the config.json of the model `name`."""
    model_type = content.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        cause = "needs the code in its repository, which polyvlm never runs" if "auto_map" in content else "is unknown"
        raise InputError(
            f"{name!r} is a model of type {model_type}, which {cause}. Use a checkpoint in transformers' own format "
            f"(its name often ends in -hf), a newer transformers, or one of the types {', '.join(CONFIGS)}."
        )
    if model_type not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise InputError(
            f"{name!r} is a model of type {model_type}, which is text-only or does not write about images. Use a chat "
            "model that `AutoModelForImageTextToText` loads."
        )
    config = CONFIG_MAPPING[model_type].from_dict(_without_hub_kernels(content))
    if config.is_encoder_decoder:
        raise InputError(f"{name!r} is an encoder-decoder model of type {model_type}. Use a decoder-only chat model.")
    return config


def _without_hub_kernels(content: dict[str, Any]) -> dict[str, Any]:
    """A config can name an implementation that transformers would download and run."""
    return {
        key: _without_hub_kernels(value) if isinstance(value, dict) else deepcopy(value)
        for key, value in content.items()
        if not key.lstrip("_").startswith(_IMPLEMENTATIONS) or value in _BUILT_IN
    }


def load_stock_model(
    name: str, adapter: str | None, config: PreTrainedConfig, modalities: Sequence[str] | None = None, **options: Any
) -> PreTrainedModel:
    """The model `name` with `adapter` inside it. `options` go to `from_pretrained`."""
    with located(f"checkpoint {name!r}"):
        try:
            empty = backend_of(empty_model(config))
        except ImportError as error:  # Some towers are timm's.
            raise InputError(" ".join(str(error).split())) from error
        if modalities is not None:
            _require_all_encoders(empty, modalities)
    if quantization := options.get("quantization_config"):
        _keep_to_decoder(quantization, empty)
    options |= {"config": config, "trust_remote_code": False, "use_kernels": False, "output_loading_info": True}
    try:
        model, report = auto_class_of(config).from_pretrained(name, **options)
    except (FileNotFoundError, SafetensorError) as error:
        raise CheckpointError(f"checkpoint {name!r}: a file is missing or damaged ({error}). {_REMEDY}") from error
    if missing := sorted(report["missing_keys"]):
        cause = f"it lacks {len(missing)} weights, which would stay random, such as `{missing[0]}`"
        raise CheckpointError(f"checkpoint {name!r}: {cause}. {_REMEDY}")
    keep_4bit_layout(model)
    if all(weight.is_cpu for weight in model.parameters()):
        apply_cpu_kernels(model)
    if model.generation_config.use_cache is False:  # Training leaves this in a config. It only slows generation.
        model.generation_config.use_cache = True
    if adapter is not None:
        load_stock_adapter(model, adapter)
    return model


def load_stock_adapter(model: Any, adapter: str) -> None:
    """As for our families, weights that match nothing are refused, and `get_peft_model` continues the adapter."""
    if not isinstance(model, AdapterMixin):
        model.__class__ = derive(type(model), AdapterMixin, type(model))
    model.load_adapter(adapter)


def _require_all_encoders(backend: Backend, modalities: Sequence[str]) -> None:
    """transformers' classes build every encoder. Images and videos share one."""
    present = list(backend.modalities)
    is_known = isinstance(modalities, list | tuple | set) and all(modality in present for modality in modalities)
    if not is_known or set(map(backend.tower, modalities)) != set(map(backend.tower, present)):
        raise InputError(
            f"`modalities` is {modalities!r}, but transformers' {type(backend.model).__name__} always loads its "
            f"encoders for {present}. Leave `modalities` out."
        )


def _keep_to_decoder(settings: BitsAndBytesConfig, backend: Backend) -> None:
    """Make the quantizer skip the towers, the connector and the head: the outermost modules with nothing to take."""
    quantized = backend.quantized_modules()
    kept = {name.rsplit(".", cut)[0] for name in quantized for cut in range(name.count(".") + 1)} | {""}
    settings.llm_int8_skip_modules = [
        name
        for name, module in backend.model.named_modules()
        if name not in kept and name.rpartition(".")[0] in kept and holds(module, nn.Linear)
    ]
    if any(weight.ndim == 3 for module in backend.lora_targets("experts") for weight in module.parameters()):
        warnings.warn("transformers does not quantize this model's experts, which are most of it.", stacklevel=4)
