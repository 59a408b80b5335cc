"""`quantize="w8a8"`: the encoders' blocks multiply 8-bit activations by 8-bit weights, on a CPU with AVX512-VNNI.

A few channels of the activations are far larger than the rest, and would leave those only a few of the 255 steps. So
both factors are first rotated by a Hadamard matrix, as in QuaRot, which spreads each outlier over its block of
channels and keeps the product. Each token and each row of the weights has its own scale. That needs no calibration
data, and a token's result does not depend on the rest of the batch.
"""

from collections.abc import Iterable
from functools import cache, reduce

import torch
import xxhash
from torch import nn
from transformers.activations import GELUTanh
from transformers.modeling_layers import GradientCheckpointingLayer

_BLOCK = 32
_LIMIT = 126  # In bfloat16 the largest quotient can round up by one, and 128 would wrap around.
_TINY = 1e-30  # The scale of a row of zeros.


def has_int8_instructions() -> bool:
    """Without them, `torch._int_mm` is far slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()


class W8A8Linear(nn.Linear):
    """It keeps its weights as they are, for saving, merging and gradients, and multiplies by an 8-bit copy."""

    _copy: tuple[bytes, torch.Tensor, torch.Tensor] | None = None  # The weights' checksum, their rows and the scales.

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        needs_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (input, *self.parameters()))
        if needs_graph or not input.is_cpu or not input.numel():
            return super().forward(input)
        is_native = input.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        dtype = torch.bfloat16 if is_native else torch.float32
        with torch.autocast("cpu", enabled=False):
            weight, weight_scales = self._quantized_weight()
            rows, scales = _quantize(input.reshape(-1, self.in_features).to(dtype))
            output = torch._int_mm(rows, weight.T).to(dtype).mul_(scales)
            if self.bias is None:
                output.mul_(weight_scales.to(dtype))
            else:
                torch.addcmul(self.bias.to(dtype), output, weight_scales.to(dtype), out=output)
        return output.to(input.dtype).view(*input.shape[:-1], -1)

    def _quantized_weight(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A merge of adapters leaves no trace on a tensor, so only a checksum shows whether the copy is current."""
        weight = self.weight.data
        checksum = xxhash.xxh3_128(weight.contiguous().view(torch.uint8).numpy().data).digest()
        if self._copy is None or self._copy[0] != checksum:
            rows, scales = _quantize(weight.float())
            self._copy = checksum, rows, scales.flatten() / _BLOCK  # Each rotation enlarges by the root of that.
        return self._copy[1:]


def quantize_blocks(modules: Iterable[nn.Module]) -> None:
    """Convert the transformer blocks among `modules`. The embeddings and the connector are little of the work."""
    for block in [module for module in modules if isinstance(module, GradientCheckpointingLayer)]:
        for name, layer in list(block.named_modules()):
            if getattr(layer, "stock_class", type(layer)) is nn.Linear and ".lora_" not in name:
                layer.__class__ = W8A8Linear
            elif isinstance(layer, GELUTanh):  # They differ by 0.0005 at most, and torch's exact one is far quicker.
                block.set_submodule(name, nn.GELU())


def _quantize(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rotated `rows` in 8 bits, and their scales as a column."""
    if excess := -rows.shape[1] % _BLOCK:
        rows = nn.functional.pad(rows, (0, excess))
    rotated = (rows.reshape(-1, _BLOCK) @ _hadamard(rows.dtype)).view(rows.shape)
    scales = rotated.abs().amax(1, keepdim=True).clamp_(min=_TINY) / _LIMIT
    return rotated.div_(scales).round_().to(torch.int8), scales


@cache
def _hadamard(dtype: torch.dtype) -> torch.Tensor:
    pair = torch.tensor([[1, 1], [1, -1]], dtype=dtype, device="cpu")
    return reduce(torch.kron, [pair] * (_BLOCK.bit_length() - 1))
