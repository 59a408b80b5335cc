"""Training the last reply on the very prompt that inference gives.

Some templates open a finished reply differently from one that is to be generated, such as without the empty reasoning
block. A model that is tuned on the one form is then asked with the other.
"""

from dataclasses import replace

from .marks import REPLY_START
from .messages import Message
from .template import Template
from .text import TextEncoder


def open_as_in_inference(prompt: str, messages: list[Message], template: Template, text: TextEncoder) -> str:
    """The marked `prompt` of `messages`, with the generation prompt in front of its last reply where that fits."""
    *history, last = messages
    if not history or last["role"] != "assistant" or last.get("weight") == 0:
        return prompt
    asking = replace(template, variables={**template.variables, "add_generation_prompt": True})
    asked = asking.render_marked(history, text, sanitize=True, with_replies=True)
    opening, _, reply = prompt.rpartition(REPLY_START)
    if asked.rstrip().endswith("<think>"):
        # The model must also learn to close the block, even if the reply has no reasoning.
        whole = opening + reply
        return asked + REPLY_START + whole.removeprefix(asked) if whole.startswith(asked) else prompt
    return prompt if "</think>" in reply else asked + REPLY_START + reply
