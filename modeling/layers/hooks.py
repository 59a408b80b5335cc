"""Telling our own hooks from a user's, for whom the optimizations step aside."""

from collections.abc import Callable
from typing import Any, TypeVar

Hook = TypeVar("Hook", bound=Callable[..., Any])


def mark_as_ours(hook: Hook) -> Hook:
    """Make `has_user_hooks` ignore `hook`."""
    vars(hook)["is_optimization"] = True
    return hook
