"""The modules whose computation `step.cpp` repeats. It calls none of them, so it must refuse any that was changed."""

import sys
from collections.abc import Collection
from functools import cache
from types import FunctionType

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..optimizations.overrides import stock_type
from .build import Unavailable


def _in_each_family(role: str) -> set[str]:
    families = ("Llama", "Qwen2", "Qwen3", "Granite")
    return {f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}{role}" for name in families}


# Classes are listed by name, since libraries such as Liger put their own classes into transformers' modules.
DECODERS = _in_each_family("Model") | {"polyvlm.modeling.qwen2_5_omni.decoder.OmniDecoder"}
LAYERS, ATTENTIONS, MLPS, NORMS = map(_in_each_family, ("DecoderLayer", "Attention", "MLP", "RMSNorm"))
ACTIVATIONS = {"transformers.activations.SiLUActivation", "torch.nn.modules.activation.SiLU"}
LINEAR = "torch.nn.modules.linear.Linear"
LINEAR_8BIT, LINEAR_4BIT = "bitsandbytes.nn.modules.Linear8bitLt", "bitsandbytes.nn.modules.Linear4bit"
LORA_LAYERS = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear8bitLt", "peft.tuners.lora.bnb.Linear4bit"}
DROPOUTS = {"torch.nn.modules.linear.Identity", "torch.nn.modules.dropout.Dropout"}

_LIBRARIES = {"torch", "transformers", "kernels", "peft", "bitsandbytes", "polyvlm"}
_ATTENTION_HELPERS = ("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward")


def class_name(value: nn.Module | torch.Tensor) -> str:
    """The full name of the class, apart from polyvlm's own overrides, which change no result."""
    kind = stock_type(value) if isinstance(value, nn.Module) else type(value)
    return f"{kind.__module__}.{kind.__qualname__}"


def require_class(module: nn.Module, allowed: Collection[str]) -> None:
    """Refuse a module of another class, be it a subclass, a wrapper or a parametrized one, and a replaced `forward`."""
    if class_name(module) not in allowed:
        raise Unavailable(f"its decoder has an unknown module, {class_name(module)}")
    require_original(module, "forward")


def require_original(module: nn.Module, *methods: str) -> None:
    """Refuse a module in which one of these methods, or `__call__`, was replaced on the instance or on a class."""
    classes = type(module).__mro__
    for name in (*methods, "__call__"):
        bound = getattr(module, name)
        is_inherited = getattr(bound, "__self__", None) is module and bound.__func__ is getattr(type(module), name)
        definitions = (vars(base)[name] for base in classes if name in vars(base))
        if not (is_inherited and all(_is_defined_in(method, classes) for method in definitions)):
            raise Unavailable(f"`{name}` of a {type(module).__name__} was replaced")


def require_original_attention(attention: nn.Module, implementation: str) -> None:
    """Refuse the functions that an attention layer looks up when it runs, if they were replaced."""
    source = sys.modules[type(attention).__module__]
    functions = {name: getattr(source, name) for name in _ATTENTION_HELPERS if hasattr(source, name)}
    if implementation != "eager":
        functions[implementation] = ALL_ATTENTION_FUNCTIONS.get(implementation)
    for name, function in functions.items():
        if not all(map(_is_from_library, _with_wrapped(function))):
            raise Unavailable(f"its attention uses a custom `{name}`")


def _is_defined_in(method: object, classes: tuple[type, ...]) -> bool:
    return isinstance(method, FunctionType) and _is_function_of(method, classes)


@cache
def _is_function_of(method: FunctionType, classes: tuple[type, ...]) -> bool:
    """Whether one of `classes` has `method` in its source, and only the libraries' own decorators wrap it."""
    *_, innermost = chain = _with_wrapped(method)
    owner = innermost.__code__.co_qualname.rpartition(".")[0] if isinstance(innermost, FunctionType) else None
    is_owned = method is nn.Module.forward or owner in {base.__qualname__ for base in classes}
    return is_owned and all(map(_is_from_library, chain))


def _with_wrapped(function: object) -> list[object]:
    return [function, *(_with_wrapped(function.__wrapped__) if hasattr(function, "__wrapped__") else ())]


def _is_from_library(function: object) -> bool:
    """`functools.wraps` copies a function's `__module__`, but not its globals."""
    source = (
        function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else type(function).__module__
    )
    return source.partition(".")[0] in _LIBRARIES
