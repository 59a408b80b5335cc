"""The state besides its input that decides what a model computes: its weights, its adapters and torch's modes."""

import torch
from torch import nn

_SAMPLES = 64
_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


def model_state(model: nn.Module) -> list[object]:
    """A value that differs after that state has changed. It reads only a sample of each weight."""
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
        torch.cat([sample.view(torch.uint8) for sample in group]).cpu().numpy().tobytes() for group in samples.values()
    ]


def autocast_dtypes() -> dict[str, torch.dtype]:
    """The dtype for each kind of device on which this thread is under `torch.autocast`."""
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu", accelerator.type] if accelerator else ["cpu"]
    return {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}
