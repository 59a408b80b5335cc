"""Noticing that a model would now compute something else from the same input, without reading all of its weights."""

import torch
from torch import nn

from ..modeling.core.streaming import autocast_dtypes

_SAMPLES = 64
_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def model_state(model: nn.Module) -> list[object]:
    """A value that differs after a change of the weights, of the adapters in use, or of torch's modes."""
    state: list[object] = [autocast_dtypes(), torch.is_inference_mode_enabled()]
    for module in model.modules():
        state += [module.training, *(repr(vars(module)[name]) for name in _ADAPTER_STATE if name in vars(module))]
    samples: dict[torch.device, list[torch.Tensor]] = {}
    for parameter in model.parameters():
        weight = getattr(parameter, "_local_tensor", parameter).data
        state += [weight.dtype, weight.shape, parameter.is_inference() or parameter._version]
        # torch does not count a change that goes through `.data`, as a merge of adapters does.
        if type(weight) is torch.Tensor and not weight.is_meta and weight.is_contiguous():
            values = weight.view(-1)[:: (weight.numel() // _SAMPLES) | 1]
            samples.setdefault(weight.device, []).append(values.clone(memory_format=torch.contiguous_format))
    return state + [
        torch.cat([one.view(torch.uint8) for one in group]).cpu().numpy().tobytes() for group in samples.values()
    ]
