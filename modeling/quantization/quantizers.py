"""transformers' bitsandbytes quantizers, extended for the families here. Other models are left to them."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, WeightTransform
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer

from ...utils.errors import InputError
from ..layers.heap import trim
from ..layers.names import expert_layers
from .experts import LAYERS, SeparateExperts
from .fp8 import SCALE_SUFFIXES, method_of, with_dequantization
from .plan import is_fused_experts, modules_to_quantize, skip_list, stored_modules

_TENSORS_PER_TRIM = 16


def requantizable(config: PreTrainedConfig | None, quantization_config: object) -> PreTrainedConfig | None:
    """`config`, without its FP8 settings if bitsandbytes is to quantize. transformers would refuse the pair."""
    stored = method_of(getattr(config, "quantization_config", None))
    if config is not None and stored == "fp8" and method_of(quantization_config) == "bitsandbytes":
        config = copy.deepcopy(config)
        del config.quantization_config
    return config


@dataclass
class _TrimmingOperation:
    """A quantizing `operation` that now and then hands freed memory back to the system.

    On a CPU its scratch tensors lie between the results, where glibc keeps them: seven times the results' size.
    """

    operation: Any
    tensors: Iterator[int]

    def convert(self, *args: Any, **kwargs: Any) -> Any:
        if next(self.tensors) % _TENSORS_PER_TRIM == 0:
            trim()
        return self.operation.convert(*args, **kwargs)


class _FamilyQuantizer:
    quantization_config: Any
    pre_quantized: bool
    _is_family = False

    def _process_model_before_weight_loading(self, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        # `isinstance` would miss a model whose classes come from an export's code.
        self._is_family = hasattr(model.base_model, "never_quantized")
        if not self._is_family:
            return super()._process_model_before_weight_loading(model, *args, **kwargs)  # type: ignore[misc]
        from transformers.integrations import replace_with_bnb_linear

        keys = {key for file in kwargs.get("checkpoint_files") or () for key in _tensor_names(file)}
        self._from_fp8 = any(f"{key.rpartition('.')[0]}.weight" in keys for key in keys if key.endswith(SCALE_SUFFIXES))
        is_stored = self.pre_quantized and keys
        self._quantized = stored_modules(model, keys) if is_stored else self._choose(model, kwargs.get("device_map"))
        layers = []
        for name in self._quantized:
            if is_fused_experts(module := model.get_submodule(name)):
                model.set_submodule(name, module := SeparateExperts(module))
            layers += [path for path, inner in module.named_modules(prefix=name) if isinstance(inner, nn.Linear)]
        replaced = nn.ModuleList(map(model.get_submodule, layers))
        replace_with_bnb_linear(replaced, None, self.quantization_config, self.pre_quantized)
        for name, layer in zip(layers, replaced, strict=True):
            model.set_submodule(name, layer)
        self._tensors = count(1)
        self._dtypes = {name: weight.dtype for name, weight in model.named_parameters() if type(weight) is nn.Parameter}

    def _choose(self, model: PreTrainedModel, device_map: object) -> list[str]:
        settings = self.quantization_config = copy.copy(self.quantization_config)
        offloaded, skip = _offloaded(device_map), settings.llm_int8_skip_modules
        quantized = [name for name in modules_to_quantize(model, skip) if not _within(name, offloaded)]
        if not quantized:
            raise InputError("`llm_int8_skip_modules` and `device_map` leave nothing to quantize. Skip fewer modules.")
        settings.llm_int8_skip_modules = skip_list(model, quantized, [*(skip or ()), *offloaded])
        return quantized

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """This runs again once a `device_map` of "auto" is worked out."""
        offloaded = _offloaded(kwargs.get("device_map"))
        if self._is_family and (lost := [name for name in self._quantized if _within(name, offloaded)]):
            raise InputError(
                f"the quantized model does not fit in memory, and a quantized module such as `{lost[0]}` cannot be "
                "offloaded. Raise `max_memory`, or name the modules to offload in a `device_map` of your own, with "
                "`llm_int8_enable_fp32_cpu_offload=True`; they then stay unquantized."
            )
        super().validate_environment(*args, **kwargs)  # type: ignore[misc]

    def update_weight_conversions(self, conversions: list[WeightTransform], model: PreTrainedModel) -> list[Any]:
        if self._is_family:
            conversions = self._for_saving = _per_expert(conversions, model)
            if self._from_fp8:
                return with_dequantization(conversions, model)
        return super().update_weight_conversions(conversions, model)  # type: ignore[misc]

    def get_quantize_ops(self) -> Any:
        operation = super().get_quantize_ops()  # type: ignore[misc]
        return _TrimmingOperation(operation, self._tensors) if self._is_family else operation

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self._is_family:
            # Saving reverses the rules that loading used, but must not undo the quantizers' own.
            model._weight_conversions = [r for r in self._for_saving if r.was_used() or isinstance(r, WeightConverter)]
            for name, weight in model.named_parameters():  # A quantized checkpoint's other weights ignore `dtype`.
                if name in self._dtypes:
                    if self._dtypes[name].is_floating_point and not weight.is_floating_point():
                        raise InputError(f"`{name}` is stored quantized, but without its scales. Get a complete copy.")
                    weight.data = weight.data.to(self._dtypes[name])
            del self._for_saving, self._dtypes, self._tensors
        return super()._process_model_after_weight_loading(model, **kwargs)  # type: ignore[misc]

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """Restore an ordinary model with fused experts, in `dtype` or else in the dtype of its other weights."""
        if not self._is_family:
            return super().dequantize(model, dtype)  # type: ignore[misc]
        from transformers.integrations.bitsandbytes import dequantize_and_replace

        if any(hasattr(module, "base_layer") for module in model.modules()):
            raise InputError("the model has adapters. Merge or unload them first, or dequantize before adding them.")
        dtype = dtype or model.get_input_embeddings().weight.dtype
        dequantize_and_replace(model, self.quantization_config, dtype)
        for name, module in list(model.named_modules()):
            if isinstance(module, SeparateExperts):
                model.set_submodule(name, module.fuse())
        in_float32 = model._get_dtype_plan(dtype)
        for name, weight in model.named_parameters():
            weight.data = weight.data.to(torch.float32 if any(key in name for key in in_float32) else dtype)
        model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
        self.remove_quantization_config(model)  # type: ignore[attr-defined]
        return model.train(model.training)


def _tensor_names(file: str) -> list[str]:
    if not file.endswith(".safetensors"):
        return list(torch.load(file, map_location="meta", weights_only=True))
    with safe_open(file, "pt") as tensors:
        return tensors.keys()


def _offloaded(device_map: object) -> list[str]:
    """The modules that are on disk, or on the CPU while others are on an accelerator."""
    if not isinstance(device_map, Mapping):
        return []
    places = {name: str(device) for name, device in device_map.items()}
    offload_targets = {"disk"} if set(places.values()) <= {"cpu", "disk"} else {"cpu", "disk"}
    return [name for name, place in places.items() if place in offload_targets]


def _within(name: str, modules: list[str]) -> bool:
    """Whether the module `name` is one of `modules`, lies in one, or holds one."""
    return any(not module or f"{name}.".startswith(f"{module}.") or module.startswith(f"{name}.") for module in modules)


def _per_expert(conversions: list[WeightTransform], model: nn.Module) -> list[Any]:
    """`conversions`, plus renamings that keep the tensors of separate experts from being fused."""
    places = [name for name, module in model.named_modules() if isinstance(module, SeparateExperts)]
    if not places:
        return conversions
    # If some layers keep fused experts, each renaming must name its layer.
    steps = 4 if any(map(is_fused_experts, model.modules())) else 1
    renamings = [
        WeightRenaming(rf"\.{place}\.(\d+)\.{on_disk}\.", rf".{place}.each.\1.{in_memory}.")
        for place in sorted({".".join(name.split(".")[-steps:]) for name in places})
        for fused, layers in expert_layers(conversions).items()
        for on_disk, in_memory in zip(layers, LAYERS[fused], strict=True)
    ]
    return [*conversions, *renamings]


class FamilyQuantizer4Bit(_FamilyQuantizer, Bnb4BitHfQuantizer):
    pass


class FamilyQuantizer8Bit(_FamilyQuantizer, Bnb8BitHfQuantizer):
    pass
