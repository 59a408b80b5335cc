"""What an optimization asks of a module before it acts."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module


def is_on(module: nn.Module, optimization: str) -> bool:
    return optimization in getattr(module, "optimizations", ())


def is_watched(roots: Iterable[nn.Module], but: str = "") -> bool:
    """Whether someone else's hook is on or under `roots`. It expects one call, with all of the tokens.

    The hooks that the Python module `but` defines do not count.
    """
    hooks = [*every_module._global_forward_pre_hooks.values(), *every_module._global_forward_hooks.values()]
    for module in (module for root in roots for module in root.modules()):
        tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
        hooks += [hook for table in tables for hook in table.values()]
    return not all(
        getattr(hook, "is_optimization", False) or getattr(hook, "__module__", None) == but for hook in hooks
    )


def set_pre_hook(module: nn.Module, hook: Callable[..., Any], wanted: bool) -> None:
    """Add or remove a forward pre-hook that `is_watched` passes over."""
    vars(hook)["is_optimization"] = True
    keys = [key for key, present in module._forward_pre_hooks.items() if present is hook]
    if wanted and not keys:
        module.register_forward_pre_hook(hook)
    elif keys and not wanted:
        del module._forward_pre_hooks[keys[0]]
