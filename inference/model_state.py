"""The state besides its input that decides what a model computes: its weights, its adapters and torch's modes."""

import json
from importlib.metadata import version

import torch
import xxhash
from torch import nn

from ..modeling.backends.base import Backend

_SAMPLES = 64
_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
# The endings of those keys of a config that say how a model was loaded or decodes. `Trainer` changes some of them.
_NOT_OF_ENCODERS = ("text_config", "_token_id", "use_cache", "dtype", "_name_or_path", "auto_map", "architectures")


def model_state(model: nn.Module) -> list[object]:
    """A value that differs after that state has changed. It reads only a sample of each weight."""
    state: list[object] = [autocast_dtypes(), torch.is_inference_mode_enabled()]
    for module in model.modules():
        state += [module.training, *_adapter_state(module)]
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


def encoder_checksum(backend: Backend) -> str | None:
    """A hash of all that decides an item's features, or None if some of the weights are offloaded or sharded.

    It is the same for a model and for its adapter, unless that changes an encoder.
    """
    model = backend.model
    config = {name: value for name, value in model.config.to_dict().items() if not name.endswith(_NOT_OF_ENCODERS)}
    versions = [version(name) for name in ("polyvlm", "transformers", "torch")]
    state = [config, versions, model.config._attn_implementation, backend.device.type, autocast_dtypes()]
    state.append(sorted(getattr(model, "optimizations", ())))  # They change the rounding.
    digest = xxhash.xxh3_128(json.dumps(state, sort_keys=True, default=str).encode())
    for path, module in backend.encoder_modules().items():
        digest.update(f"{path} {type(module).__name__} {_adapter_state(module)}".encode())
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.is_meta or type(tensor.data) is not torch.Tensor:
                return None
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor_bytes(tensor.data))
    return digest.hexdigest()


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data


def _adapter_state(module: nn.Module) -> list[str]:
    return [repr(vars(module)[name]) for name in _ADAPTER_STATE if name in vars(module)]


def autocast_dtypes() -> dict[str, torch.dtype]:
    """The dtype for each kind of device on which this thread is under `torch.autocast`."""
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu", accelerator.type] if accelerator else ["cpu"]
    return {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}
