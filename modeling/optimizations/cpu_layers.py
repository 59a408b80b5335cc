"""Overrides of `forward` that send a layer's matmul to `widened_matmul` or `onednn_matmul`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..minicpm_v.resampler import BareWeights
from .onednn_matmul import onednn_linear, takes_onednn
from .overrides import set_override, stock_type
from .widened_matmul import FEWEST_ROWS, in_float32, widened_linear, widens

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


class _Product(torch.autograd.Function):
    """A `linear` whose gradients come from the same kernel. It saves the weights as they are stored."""

    generate_vmap_rule = True

    @staticmethod
    def forward(kernel: Kernel, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return kernel(rows, weight, bias)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        context.kernel, rows, weight, _ = inputs
        context.save_for_backward(rows if weight.requires_grad else None, weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weight = context.saved_tensors
        _, for_rows, for_weight, for_bias = context.needs_input_grad
        return (
            None,
            _multiply(context.kernel, gradient, weight.T, None) if for_rows else None,
            _multiply(context.kernel, gradient.T, rows.T, None) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _multiply(kernel: Kernel, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return _Product.apply(kernel, inputs.reshape(-1, weight.shape[1]), weight, bias).view(*inputs.shape[:-1], -1)


def _is_plain(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether these are ordinary CPU tensors of one dtype. The compiler makes its own choice of kernels."""
    if torch.compiler.is_compiling() or not {type(inputs), type(weight)} <= {torch.Tensor, nn.Parameter}:
        return False
    return inputs.is_cpu and weight.is_cpu and inputs.dtype == weight.dtype and inputs.numel() > 0


def linear(
    module: nn.Module, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """torch's `linear` by the fastest kernel that `module` may use."""
    if _is_plain(inputs, weight) and inputs.shape[-1:] == weight.shape[1:]:
        has_many_rows = inputs.shape[:-1].numel() >= FEWEST_ROWS
        if widens(module, inputs.dtype) and (has_many_rows or inputs.requires_grad):
            return _multiply(widened_linear, inputs, weight, bias)
        if has_many_rows and takes_onednn(module, weight) and not torch.is_autocast_enabled("cpu"):
            return _multiply(onednn_linear, inputs, weight, bias)
    return nn.functional.linear(inputs, weight, bias)


class _Linear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(self, input, self.weight, self.bias)


class _BareWeights(BareWeights):
    project = linear


class _Convolution(nn.modules.conv._ConvNd):
    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        convolve = super()._conv_forward
        if _is_plain(input, weight) and widens(self, input.dtype):
            return in_float32(convolve, input, weight, bias)
        return convolve(input, weight, bias)


def choose_matmul(layer: nn.Module) -> None:
    """Override a layer only while that gains something, since other libraries may ask for its exact class."""
    if isinstance(layer, BareWeights):
        set_override(layer, _BareWeights)
    elif stock_type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d):
        weight = layer.weight
        assert isinstance(weight, torch.Tensor)
        gains = weight.is_cpu and (widens(layer, weight.dtype) or takes_onednn(layer, weight))
        set_override(layer, _Linear if isinstance(layer, nn.Linear) else _Convolution, gains)
