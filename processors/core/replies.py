"""Finding the assistant's replies in a rendered prompt, with any chat template."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from ...utils.errors import InputError, located
from .marks import PROBE, REPLY_END, REPLY_START
from .messages import Message, as_flag, find_loss_mark
from .text import TextEncoder

_SPACE = re.compile(r"\s*")


def common_length(first: Iterable[object], second: Iterable[object]) -> int:
    """How many elements at the start of both are equal."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def is_learned(message: Message) -> bool:
    """Whether `message` is a reply that gets labels, which it is unless its `weight` is 0."""
    if message["role"] != "assistant":
        return False
    if (weight := as_flag(message.get("weight", 1))) is None:
        raise InputError(f"its `weight` is {message['weight']!r}. Use 1 to learn the reply and 0 not to.")
    if weight and (mark := find_loss_mark(message)):
        raise InputError(f"its `{mark}` would be ignored. Use `weight` 1 to learn the reply and 0 not to.")
    return weight


def learned_replies(messages: Sequence[Message]) -> list[int]:
    """The indices of the messages that get labels."""
    indices = []
    for index, message in enumerate(messages):
        with located(f"message {index}"):
            indices += [index] * is_learned(message)
    return indices


def mark_replies(
    prompt: str,
    messages: Sequence[Message],
    render: Callable[[list[Message]], str],
    text: TextEncoder,
    blocks: Sequence[range] | None = None,
) -> str:
    """`prompt` with marks around each reply that is learned, and the end token after it.

    Templates trim replies, drop reasoning and add tool calls, so a reply cannot be searched for. It is the text
    that changes when the message is replaced by a probe. One rendering usually finds all replies. If the
    template has `{% generation %}` blocks, those of the `blocks` that touch a reply say what is learned of it.
    """

    def find(indices: set[int]) -> list[range]:
        probe = {"role": "assistant", "content": [PROBE]}
        around = render([probe if index in indices else message for index, message in enumerate(messages)]).split(PROBE)
        return _between(prompt, around, text) if len(around) > len(indices) else []

    learned = learned_replies(messages)
    together = find(set(learned)) if len(learned) > 1 else []
    pieces, done = [], 0
    for number, index in enumerate(learned):
        found = [together[number]] if len(together) == len(learned) else find({index})
        if not found or found[0].start < done:
            raise InputError(f"message {index}: the chat template does not show this reply. Give it `weight` 0.")
        start, end = found[0].start, found[-1].stop
        if blocks is not None:
            closed = _with_end_token(prompt, end, text)
            touching = [block for block in blocks if start <= block.stop and done <= block.start <= closed]
            if not touching:
                continue
            # LLaVA-OneVision's blocks begin with the line break that ends its generation prompt.
            start = start if set(prompt[touching[0].start : start]) == {"\n"} else touching[0].start
            end = closed if touching[-1].stop == end else touching[-1].stop
        else:
            end = _with_end_token(prompt, end, text)
        pieces += [prompt[done:start], REPLY_START, prompt[start:end], REPLY_END]
        done = end
    return "".join(pieces) + prompt[done:]


def _with_end_token(prompt: str, end: int, text: TextEncoder) -> int:
    """`end`, moved past the control token that follows it, if one does."""
    closing = (gap := _SPACE.match(prompt, end)) and text.control.match(prompt, gap.end())
    return closing.end() if closing else end


def _between(prompt: str, around: Sequence[str], text: TextEncoder) -> list[range]:
    """The ranges of `prompt` between the texts `around` the probes. The list is empty if a text is not found."""
    first, *inner, last = around
    start, found = common_length(prompt, first.removesuffix(text.reply_prefix)), []
    for piece in (piece.removesuffix(text.reply_prefix) for piece in inner):
        # What follows the last turn marker, such as an empty reasoning block, may depend on the next reply.
        fixed = max((marker.end() for marker in text.control_in_reply.finditer(piece)), default=len(piece))
        if not fixed or (end := prompt.find(piece[:fixed], start)) < 0:
            return []
        found.append(range(start, end))
        start = end + common_length(prompt[end : end + len(piece)], piece)
    return [*found, range(start, len(prompt) - common_length(reversed(prompt[start:]), reversed(last)))]
