"""The exception for bad input, and helpers that word its message."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with the characters that a terminal would act on spelled out. Tabs and line feeds stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class InputError(ValueError):
    """Bad input. The message names the item, the cause and the remedy, as in "image 'a.png': the file is empty".

    `limit` names the attribute of `polyvlm.limits` that the input exceeds, if that is the cause.
    """

    def __init__(self, *args: object, limit: str | None = None) -> None:
        super().__init__(*args)
        self.limit = limit

    def __str__(self) -> str:
        return printable(super().__str__())  # It quotes the input.


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place`, such as "sequence 2", in front of any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}", limit=error.limit) from error.__cause__


@contextmanager
def writing(path: object, then: str, errors: type[Exception] | tuple[type[Exception], ...] = OSError) -> Iterator[None]:
    """Name `path` in a failure to write it, which torch, safetensors and Python's files all leave out."""
    try:
        yield
    except InputError:
        raise
    except errors as error:
        cause = next((raised for raised in (error, error.__context__) if isinstance(raised, OSError)), error)
        failure = OSError(f"{path} could not be written ({cause}). Check the disk's space and permissions; {then}.")
        failure.errno = getattr(cause, "errno", None)
        raise failure from error


def require_integer(name: str, value: object, least: int = 1) -> None:
    """Refuse an option that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"`{name}` is {value!r}. Pass True or False.")
