"""The base of the matmul kernels, which define their own backward pass."""

from typing import Any

import torch


class LinearFunction(torch.autograd.Function):
    """A subclass writes `forward(rows, weight, bias)` for a matrix of rows, and its `backward`."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        rows, weight, _ = inputs
        context.save_for_backward(rows if weight.requires_grad else None, weight)

    @classmethod
    def linear(cls, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return cls.apply(inputs.reshape(-1, weight.shape[1]), weight, bias).view(*inputs.shape[:-1], len(weight))
