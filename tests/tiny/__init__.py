"""Tiny models, built in code. Every module here that has a list `MODELS` joins the property suite."""

import importlib
import pkgutil

from .base import Tiny

TINY_MODELS: dict[str, Tiny] = {
    tiny.name: tiny
    for module in pkgutil.iter_modules(__path__)
    for tiny in getattr(importlib.import_module(f"{__name__}.{module.name}"), "MODELS", ())
}
# One model of each kind. The others have the same modules as one of these.
NAMES = [name for name in TINY_MODELS if not name.endswith(("-2.5", "-2.6", "-4.0", "-thinker", "-mini", "smolvlm2"))]
