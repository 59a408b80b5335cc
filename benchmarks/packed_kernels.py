"""How fast torch's own matmuls read one row's weights, beside a plain sum: `python -m benchmarks.packed_kernels`.

torchao's weight-only layers are timed too if it is installed.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

ROWS, COLUMNS, MATRICES, GROUP = 4864, 896, 48, 64  # OneVision 0.5B's MLP. Together they exceed any cache.


def kernels() -> Iterator[tuple[str, Callable[[Any], object], Callable[[], Any]]]:
    """Each with its name, and with what makes one matrix for it."""
    row, scales = torch.randn(1, COLUMNS).bfloat16(), torch.ones(ROWS).bfloat16()
    groups = torch.ones(COLUMNS // GROUP, ROWS, 2).bfloat16()
    weights, codes = torch.randn(ROWS, COLUMNS).bfloat16(), torch.randint(16, (ROWS, COLUMNS), dtype=torch.int32)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    yield "A sum of the bfloat16 bytes", lambda one: one.view(torch.float32).sum(), weights.clone
    yield "bfloat16 `linear`", lambda one: torch.nn.functional.linear(row, one), weights.clone
    yield "`_weight_int8pack_mm`", lambda one: torch._weight_int8pack_mm(row, one, scales), codes.char().clone
    yield "`_weight_int4pack_mm`", lambda one: torch._weight_int4pack_mm_for_cpu(row, one, GROUP, groups), packed.clone
    with suppress(ImportError):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        def layer() -> torch.Tensor:
            model = torch.nn.Sequential(torch.nn.Linear(COLUMNS, ROWS, bias=False, dtype=torch.bfloat16))
            quantize_(model, Int8WeightOnlyConfig())
            return model[0].weight

        yield "torchao, 8 bits, compiled", torch.compile(lambda one: torch.nn.functional.linear(row, one)), layer


@torch.no_grad()
def main() -> None:
    for name, kernel, make in kernels():
        matrices, times = [make() for _ in range(MATRICES)], []
        for _ in range(5):
            start = time.perf_counter()
            for matrix in matrices:
                kernel(matrix)
            times.append(time.perf_counter() - start)
        print(f"| {name} | {MATRICES * ROWS * COLUMNS / min(times) / 1e9:.1f} billion weights/s |", flush=True)


if __name__ == "__main__":
    main()
