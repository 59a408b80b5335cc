"""The marks with which datasets say that a reply is not to be learned."""

import re
from collections.abc import Mapping
from typing import Any

from ...utils.errors import InputError

_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
# On a message, these say whether it is learned, and can mean nothing else.
_WEIGHT = re.compile(r"weight|loss(_\w+)?|train(able|ing|_on\w*|_detail)?|learn")
# These are marks if their value is true or false. The first kind is false for a bad reply, and the second is true.
_GOOD = re.compile(rf"(is_)?({_WEIGHT.pattern}|label|kto_tag|desirable|good|correct|accepted|chosen)")
_BAD = re.compile(r"(is_)?(mask(ed)?|ignore|skip|no_loss|undesirable|bad|incorrect|wrong|rejected)")


def is_mark(key: object, value: object) -> bool:
    """Whether a field says if a reply is good or bad."""
    return bool(_GOOD.fullmatch(_text(key)) or _BAD.fullmatch(_text(key))) and _truth(value) is not None


def bad_mark(fields: Mapping[str, Any]) -> str | None:
    """The key of a message, a part or a record that marks its reply as not to be learned, if one does."""
    marks = (key for key, value in fields.items() if is_mark(key, value))
    return next((key for key in marks if _truth(fields[key]) == bool(_BAD.fullmatch(_text(key)))), None)


def is_learned(message: Mapping[str, Any]) -> bool:
    """Whether `message` is a reply that gets labels."""
    for key, value in message.items():
        name = _text(key)
        if _WEIGHT.fullmatch(name) and _truth(value) is None:
            raise InputError(f"its `{key}` is {value!r}. Use 1 to learn the reply and 0 not to.")
        if name == "mask" and _truth(value) is not None and message["role"] == "assistant":
            raise InputError(f"tools disagree on whether a reply with `{key}` is learned. Use `weight` 1 or 0 instead.")
    return message["role"] == "assistant" and bad_mark(message) is None


def _text(value: object) -> str:
    return str(value).strip().lower()


def _truth(value: object) -> bool | None:
    return _TRUTH.get(_text(value))
