"""Multimodal model families as ordinary transformers models. Importing this registers them with the Auto classes.

The names in `__all__`, `DPOTrainer` and `GRPOTrainer` are the public interface. The subpackages are private.
"""

import importlib as _importlib
import os as _os
import typing as _typing

_TRAINERS = {"DPOTrainer": ".training.trl_trainers.dpo", "GRPOTrainer": ".training.trl_trainers.grpo"}

if _typing.TYPE_CHECKING or "POLYVLM_DEFER_IMPORT" not in _os.environ:  # polyvlm_command.py sets it.
    from ._interface import *  # noqa: F403
    from ._interface import __all__ as __all__


def __getattr__(name: str) -> _typing.Any:
    """The trainers need the extra `trl`, so they are imported on first use. After a deferred import, all names are."""
    module = _importlib.import_module(_TRAINERS.get(name, "._interface"), __name__)
    if name not in (*_TRAINERS, "__all__") and name not in module.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(module, name)
