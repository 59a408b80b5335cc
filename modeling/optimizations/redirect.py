"""Sending a layer's matmul to a kernel of ours. It keeps its class, by which PEFT knows it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .dot_products import MOST_ROWS, dotted_linear, takes_dot_products
from .onednn_matmul import OneDnnLinear, takes_onednn
from .switches import set_pre_hook
from .widened_matmul import FEWEST_ROWS, WidenedLinear, in_float32, widens

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)


def _kernel_for(module: nn.Module, inputs: torch.Tensor, weight: torch.Tensor) -> Kernel | None:
    """Our kernel for a matmul of `inputs`, if one is faster than torch's. The compiler makes its own choice."""
    if torch.compiler.is_compiling() or type(inputs) is not torch.Tensor or not inputs.is_cpu:
        return None
    size, width = inputs.numel(), inputs.shape[-1]
    if widens(module, inputs.dtype) and (inputs.requires_grad or size >= FEWEST_ROWS * width):
        return WidenedLinear.linear
    if size == 0 or torch.is_autocast_enabled("cpu"):
        return None
    if size > MOST_ROWS.get(inputs.dtype, 0) * width:
        return OneDnnLinear.linear if takes_onednn(module, weight) else None
    return dotted_linear if not torch.is_grad_enabled() and takes_dot_products(module, weight) else None


def _run(kernel: Kernel | None, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    plain = type(weight) in (torch.Tensor, nn.Parameter) and weight.is_cpu
    # What does not fit goes to torch, for its error: the dot products check no width.
    fits = plain and inputs.dtype == weight.dtype and inputs.shape[-1:] == weight.shape[1:]
    return (kernel if kernel and fits else functional.linear)(inputs, weight, bias)


def linear(module: nn.Module, inputs: torch.Tensor, weight: torch.Tensor, *bias: torch.Tensor) -> torch.Tensor:
    """torch's `linear` by the fastest way, for a weight of `module` that is in no layer."""
    return _run(_kernel_for(module, inputs, weight), inputs, weight, *bias)


class _Redirected(torch.Tensor):
    """A layer's input, which takes over the matmul that it is passed to."""

    linear: Callable[..., torch.Tensor]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is functional.linear and args and type(args[0]) is cls:
            return args[0].linear(*args[1:], **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            if func in _CONVOLUTIONS and args[0].dtype == args[1].dtype:
                func = partial(in_float32, func)
            return func(*args, **kwargs or {})


def _redirect(layer: nn.Linear, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor] | None:
    if len(args) != 1 or (kernel := _kernel_for(layer, args[0], layer.weight)) is None:
        return None
    marked = args[0].as_subclass(_Redirected)
    marked.linear = partial(_run, kernel, args[0])
    return (marked,)


def redirect_matmul(layer: nn.Module) -> None:
    """Redirect the matmul of a layer that gains from it where it now is. An offloaded one may come to the CPU."""
    if isinstance(layer, _LAYERS) and type(layer) in _LAYERS:
        gains = widens(layer, layer.weight.dtype) or takes_dot_products(layer, layer.weight)
        gains = gains or takes_onednn(layer, layer.weight)
        set_pre_hook(layer, _redirect, gains and layer.weight.device.type in ("cpu", "meta"))
