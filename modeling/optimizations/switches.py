"""What an optimization checks before it acts on a module."""

from collections.abc import Iterable

from torch import nn
from torch.nn.modules import module as every_module

# The Python module of transformers' hooks that stay in place after a call has asked for hidden states.
RECORDING_HOOKS = "transformers.utils.output_capturing"


def is_on(module: nn.Module, optimization: str) -> bool:
    return optimization in getattr(module, "optimizations", ())


def has_user_hooks(roots: Iterable[nn.Module], but: str = "") -> bool:
    """Whether a hook that is not ours is on or under `roots`. Such a hook expects one call with all of the tokens.

    Hooks that are defined in the Python module `but` do not count.
    """
    hooks = [*every_module._global_forward_pre_hooks.values(), *every_module._global_forward_hooks.values()]
    for module in (module for root in roots for module in root.modules()):
        tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
        hooks += [hook for table in tables for hook in table.values()]
    return not all(
        getattr(hook, "is_optimization", False) or getattr(hook, "__module__", None) == but for hook in hooks
    )
