"""The error for faults in what a user passed in."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A fault in a user's input. The message names the item, the cause and the remedy."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place`, such as "row 2", in front of any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error.__cause__


def require_integer(name: str, value: object, least: int = 1) -> None:
    """Refuse an option that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
