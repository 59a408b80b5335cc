"""Finding the backend for a model, or for a config whose weights are not loaded."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from ...configs.base import MultimodalConfig
from ..core.base import MultimodalPreTrainedModel
from .base import Backend, inner_model
from .native import NativeBackend
from .stock import StockBackend


def backend_of(model: nn.Module) -> Backend:
    """The backend for `model`, which may be wrapped or on the meta device. Other models are refused."""
    return NativeBackend(model) if isinstance(inner_model(model), MultimodalPreTrainedModel) else StockBackend(model)


def auto_class_of(config: PreTrainedConfig) -> Any:
    """The Auto class that gives the model for a config from `load_config`."""
    return AutoModelForCausalLM if isinstance(config, MultimodalConfig) else AutoModelForImageTextToText


def empty_model(config: PreTrainedConfig, **options: object) -> PreTrainedModel:
    """The model for `config` on the meta device. `options`, such as `dtype`, go to `from_config`."""
    with torch.device("meta"):
        return auto_class_of(config).from_config(deepcopy(config), trust_remote_code=False, **options)
