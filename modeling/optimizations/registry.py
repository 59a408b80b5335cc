"""The optimizations by name, and the one function that applies them. None changes a result beyond rounding."""

import os
from collections.abc import Callable

from torch import nn

from ...utils.errors import InputError
from .chunked_mlp import chunk_mlp
from .folded_query import tune_attention
from .redirect import redirect_matmul
from .trim_heap import trim_before_layer

# Each has a file of its name. Those without a function to prepare a module ask `is_on` when their case comes up.
OPTIMIZATIONS: dict[str, tuple[Callable[[nn.Module], None], ...]] = {
    "folded_query": (tune_attention,),
    "widened_matmul": (redirect_matmul, tune_attention),
    "dot_products": (redirect_matmul,),
    "onednn_matmul": (redirect_matmul,),
    "chunked_mlp": (chunk_mlp,),
    "trim_heap": (trim_before_layer,),
    **dict.fromkeys(("chunked_loss", "auto_packing", "shared_prefill", "deduplicate_inputs"), ()),
}
_VARIABLE = "POLYVLM_OPTIMIZATIONS"


def selected_optimizations() -> frozenset[str]:
    """Those that the environment names, with commas between: by default all, and none for "none"."""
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
