"""Reading a checkpoint in FP8, with or without FP4 experts, for bitsandbytes to quantize anew."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from transformers import FineGrainedFP8Config, PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightTransform
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

SCALE_SUFFIXES = (".scale", ".weight_scale_inv")
_FP4_BYTES_PER_SCALE = 16


def method_of(settings: object) -> str | None:
    """The `quant_method` of a `quantization_config`, which may be a dict or None."""
    if isinstance(settings, Mapping):
        flagged = settings.get("load_in_4bit") or settings.get("load_in_8bit")
        return "bitsandbytes" if flagged else settings.get("quant_method")
    return getattr(settings, "quant_method", None)


class _Dequantize(Fp8Dequantize):
    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """transformers casts each tensor to floats before it quantizes. Cast the packed FP4 pairs back to bytes."""
        for name, weights in input_dict.items():
            for index, scales in enumerate(input_dict.get(f"{name}_scale_inv", ())):
                if weights[index].shape == (len(scales), scales.shape[-1] * _FP4_BYTES_PER_SCALE):
                    weights[index] = weights[index].to(torch.int8)
        return super().convert(input_dict, *args, **kwargs)


class _Reader(FineGrainedFP8HfQuantizer):
    def get_load_operations(self) -> dict[str, type]:
        return {"dequantize": _Dequantize}


def with_dequantization(conversions: list[WeightTransform], model: PreTrainedModel) -> list[Any]:
    """`conversions`, with each weight first multiplied by its scales."""
    # transformers edits the patterns of the converters that it extends.
    conversions = [deepcopy(rule) if isinstance(rule, WeightConverter) else rule for rule in conversions]
    return _Reader(FineGrainedFP8Config(dequantize=True)).update_weight_conversions(conversions, model)
