"""The optimizations by name, and the one function that applies them. None changes a result beyond rounding."""

import os
from collections.abc import Callable

from torch import nn

from ...utils.errors import InputError
from .chunked_mlp import chunk_mlp
from .cpu_attention import choose_attention
from .cpu_layers import choose_matmul
from .deduplicate_inputs import deduplicate_tower
from .trim_heap import trim_before_layer

# Each has a file of its name, and these functions to prepare a module. The last three override methods of the model.
OPTIMIZATIONS: dict[str, tuple[Callable[[nn.Module], None], ...]] = {
    "widened_matmul": (choose_matmul, choose_attention),
    "onednn_matmul": (choose_matmul,),
    "onednn_attention": (choose_attention,),
    "deduplicate_inputs": (deduplicate_tower,),
    "chunked_mlp": (chunk_mlp,),
    "trim_heap": (trim_before_layer,),
    **dict.fromkeys(("chunked_loss", "auto_packing", "shared_prefill"), ()),
}
_CPU_KERNELS = {"widened_matmul", "onednn_matmul", "onednn_attention"}
_VARIABLE = "POLYVLM_OPTIMIZATIONS"


def selected_optimizations() -> frozenset[str]:
    """The optimizations that POLYVLM_OPTIMIZATIONS lists. It may also be "none", or "all", which is the default."""
    names = set((os.environ.get(_VARIABLE) or "all").lower().replace(",", " ").split())
    if unknown := sorted(names - {"all", "none", *OPTIMIZATIONS}):
        raise InputError(f"{_VARIABLE} names {unknown[0]!r}. Use all, none, or some of: {', '.join(OPTIMIZATIONS)}.")
    return frozenset(OPTIMIZATIONS if "all" in names else names - {"none"})


def apply_optimizations(model: nn.Module) -> None:
    """Prepare every module of `model`. Call this again when modules have been added, moved or cast.

    The environment is read the first time, and the model keeps that choice as `model.optimizations`.
    """
    names = vars(model)["optimizations"] if "optimizations" in vars(model) else selected_optimizations()
    steps = {prepare for name in names for prepare in OPTIMIZATIONS[name]}
    for module in model.modules():
        vars(module)["optimizations"] = names
        for prepare in steps:
            prepare(module)


def apply_cpu_kernels(model: nn.Module) -> None:
    """For transformers' own classes: only the optimizations that need to know nothing of a model."""
    vars(model)["optimizations"] = selected_optimizations() & _CPU_KERNELS
    apply_optimizations(model)
