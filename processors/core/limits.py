"""The limits on the size of inputs.

The values live in environment variables. So they hold for the commands, for data loaders' workers however those are
started, and for the copy of this file in an exported repository.
"""

import math
import os
from numbers import Real

from ...utils.errors import InputError


class Limit:
    """One attribute of `limits`. `unit` follows an amount in an error message."""

    def __init__(self, default: int, unit: str) -> None:
        self.default, self.unit = default, unit

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.variable = name, f"POLYVLM_LIMIT_{name.upper()}"

    def __get__(self, instance: object, owner: type | None = None) -> float:
        text = os.environ.get(self.variable) or str(self.default)
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not value > 0:
            raise InputError(f"{self.variable} is {text!r}. Set it to a number above 0, or to inf for no limit.")
        return int(value) if value.is_integer() else value

    def __set__(self, instance: object, value: float) -> None:
        if isinstance(value, bool) or not isinstance(value, Real) or not value > 0:
            raise InputError(f"`limits.{self.name}` must be a number above 0, or math.inf for no limit, not {value!r}.")
        os.environ[self.variable] = str(float(value))

    def __delete__(self, instance: object) -> None:
        os.environ.pop(self.variable, None)


class Limits:
    """The limits on inputs. Assign to change one for this process and those it starts; `del` restores its default.

    Example:
        >>> polyvlm.limits.audio_seconds = 8 * 3600
    """

    __slots__ = ()

    pixels = Limit(210_000_000, "pixels")
    file_bytes = Limit(2 * 2**30, "bytes")
    decoded_bytes = Limit(4 * 2**30, "bytes once decoded")
    video_seconds = Limit(24 * 3600, "seconds")
    audio_seconds = Limit(4 * 3600, "seconds")
    document_pages = Limit(100, "pages")
    download_timeout = Limit(60, "seconds")
    media_per_prompt = Limit(2048, "images, videos and audio clips")
    prompt_tokens = Limit(2**18, "tokens")

    def __repr__(self) -> str:
        names = [name for name, value in vars(Limits).items() if isinstance(value, Limit)]
        return f"limits({', '.join(f'{name}={getattr(self, name)}' for name in names)})"


limits = Limits()


def is_set(name: str) -> bool:
    return bool(os.environ.get(vars(Limits)[name].variable))


def how_to_raise(name: str) -> str:
    return f"raise `polyvlm.limits.{name}` ({vars(Limits)[name].variable} in the environment)"


def enforce(name: str, amount: float, subject: str, remedy: str, allowed: float | None = None) -> None:
    """Refuse an `amount` above the limit `name`, or above `allowed`. `subject` starts the message, as in "it has"."""
    allowed = getattr(limits, name) if allowed is None else allowed
    if amount > allowed:
        raise InputError(
            f"{subject} {math.ceil(amount):,} {vars(Limits)[name].unit}, and the limit is {allowed:,}. "
            f"{remedy}, or {how_to_raise(name)}.",
            limit=name,
        )
