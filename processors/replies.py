"""Finding the assistant's replies in a rendered prompt, with any chat template."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from ..configs.errors import InputError
from .marks import PROBE, REPLY_END, REPLY_START
from .messages import Message


def common_length(first: Iterable[object], second: Iterable[object]) -> int:
    """How many elements at the start of both are equal."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def mark_replies(
    prompt: str, messages: Sequence[Message], render: Callable[[list[Message]], str], end_tokens: re.Pattern[str]
) -> str:
    """`prompt` with marks around each reply and the end token after it, unless the reply has `weight` 0.

    Templates trim replies, drop reasoning and add tool calls, so a reply cannot be searched for. It is the stretch
    that changes when the message is swapped for a probe.
    """
    pieces, done = [], 0
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight", 1) == 0:
            continue
        probed = render([*messages[:index], {"role": "assistant", "content": [PROBE]}, *messages[index + 1 :]])
        before, found, after = probed.partition(PROBE)
        start = common_length(prompt, before)
        end = len(prompt) - common_length(reversed(prompt[start:]), reversed(after))
        if not found or start < done:
            raise InputError(f"message {index}: the chat template does not show this reply. Give it `weight` 0.")
        gap = len(prompt) - len(prompt[end:].lstrip())
        if closing := end_tokens.match(prompt, gap):
            end = closing.end()
        pieces += [prompt[done:start], REPLY_START, prompt[start:end], REPLY_END]
        done = end
    return "".join(pieces) + prompt[done:]
