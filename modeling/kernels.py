"""Half-precision layers on a CPU that has no instructions for them.

There torch multiplies bfloat16 matrices seven times slower than float32 ones, and their gradients seventy times. So
the weights stay as they are, and each product widens a block of them at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_FEWEST_ROWS = 4  # With fewer, widening the weights costs more than it saves.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**18, 2**22  # In weights. A few rows gain from a block that stays in the cache.


@cache
def _emulated_dtypes() -> frozenset[torch.dtype]:
    if not torch.backends.mkldnn.is_available():
        return frozenset()
    checks = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    return frozenset(dtype for dtype, name in checks.items() if not getattr(torch.ops.mkldnn, name)())


def is_emulated(tensor: torch.Tensor) -> bool:
    """Whether products of `tensor` are faster in float32. The compiler makes its own choice."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and tensor.dtype in _emulated_dtypes()


def in_float32(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """`function` of the widened tensors, in the precision of the first."""

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    with torch.autocast("cpu", enabled=False):
        return function(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()}).to(args[0].dtype)


def _blocks(rows: int, weight: torch.Tensor) -> Iterator[slice]:
    size = min(max(rows * 2**13, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    step = max(size // weight.shape[1], 64)
    return (slice(start, start + step) for start in range(0, len(weight), step))


class _WideLinear(torch.autograd.Function):
    """Keeps no widened copy for the backward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        wide = rows.float()
        with torch.autocast("cpu", enabled=False):
            parts = [
                functional.linear(wide, weight[block].float(), None if bias is None else bias[block].float()).to(rows)
                for block in _blocks(len(rows), weight)
            ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        rows, weight, _ = inputs
        context.save_for_backward(rows if weight.requires_grad else None, weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weight = context.saved_tensors
        wide, blocks = gradient.float(), list(_blocks(len(gradient), weight))
        for_rows, for_weight, for_bias = context.needs_input_grad
        results: list[Any] = [None] * 3
        with torch.autocast("cpu", enabled=False):
            if for_rows:
                results[0] = sum(wide[:, block] @ weight[block].float() for block in blocks)
            if for_weight:
                rows = rows.float()
                results[1] = torch.cat([(wide[:, block].T @ rows).to(weight) for block in blocks])
            if for_bias:
                results[2] = wide.sum(0)
        return tuple(result if result is None else result.to(gradient) for result in results)


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """torch's `linear`, by the fastest way on this device."""
    if type(weight) not in (torch.Tensor, nn.Parameter) or inputs.dtype != weight.dtype or not _gains(inputs):
        return functional.linear(inputs, weight, bias)
    return _WideLinear.apply(inputs.reshape(-1, weight.shape[1]), weight, bias).view(*inputs.shape[:-1], len(weight))


def _gains(inputs: torch.Tensor) -> bool:
    return is_emulated(inputs) and (inputs.requires_grad or inputs.numel() >= _FEWEST_ROWS * inputs.shape[-1])


class _Widening(torch.Tensor):
    """A layer's input that redirects its product. The layer keeps its class, by which quantizers and PEFT know it."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.linear:
                func = linear
            elif func in _CONVOLUTIONS and args[0].dtype == args[1].dtype:
                func = partial(in_float32, func)
            else:
                return func(*args, **kwargs or {})
        return func(*(arg.plain if isinstance(arg, cls) else arg for arg in args), **kwargs or {})

    plain: torch.Tensor


def _redirect(layer: nn.Module, args: tuple[Any, ...]) -> tuple[torch.Tensor] | None:
    if len(args) != 1 or type(args[0]) is not torch.Tensor or not _gains(args[0]):
        return None
    marked = args[0].as_subclass(_Widening)
    marked.plain = args[0]
    return (marked,)


def choose_kernels(model: nn.Module) -> None:
    """Redirect the products of the layers that gain from it where they now are, and of no others."""
    for layer in model.modules():
        if type(layer) in _LAYERS:
            weight: Any = layer.weight
            hooks = [key for key, hook in layer._forward_pre_hooks.items() if hook is _redirect]
            if weight.device.type not in ("cpu", "meta") or weight.dtype not in _emulated_dtypes():
                for key in hooks:
                    del layer._forward_pre_hooks[key]
            elif not hooks:
                layer.register_forward_pre_hook(_redirect)
