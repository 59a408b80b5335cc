"""Tiny models, built in code. Every module here that has a list `MODELS` joins the property suite."""

import importlib
import pkgutil

from .base import Tiny

TINY_MODELS: dict[str, Tiny] = {
    tiny.name: tiny
    for module in pkgutil.iter_modules(__path__)
    for tiny in getattr(importlib.import_module(f"{__name__}.{module.name}"), "MODELS", ())
}
