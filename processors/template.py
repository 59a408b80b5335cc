"""A chat template with its variables, rendered as plain text or with marks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from ..configs.errors import InputError
from .marks import PROBE, protect
from .messages import Media, Message
from .replies import mark_replies
from .text import TextEncoder

_RENDER_ARGUMENTS = ("add_generation_prompt", "continue_final_message")
_USUAL_ROLES = ("system", "user", "assistant")
_FEATURES = ("documents", "enable_thinking", "load_audio_from_video", "tools")  # Any model can do without these.


@dataclass(frozen=True)
class Template:
    """`defaults` are the model's own variables, such as `bos_token`; `variables` come from the caller."""

    source: str
    content: Callable[[list[str | Media]], Any]  # A message's parts in the form that `source` takes.
    defaults: Mapping[str, Any]
    variables: Mapping[str, Any]

    def check(self) -> None:
        """Refuse a variable that would be ignored, be it a typing error or a feature that the model lacks."""
        for name, value in self.variables.items():
            if (value or name not in _FEATURES) and name not in _RENDER_ARGUMENTS and name not in self.source:
                raise InputError(f"`{name}` is neither an option of this processor nor used by its chat template.")
        if self.variables.get("add_generation_prompt") and self.variables.get("continue_final_message"):
            raise InputError(
                "`add_generation_prompt` starts a message and `continue_final_message` extends one. Pick one."
            )

    def render(self, messages: Sequence[Message]) -> str:
        if "tool_calls" not in self.source and any(message.get("tool_calls") for message in messages):
            raise InputError("the chat template would drop `tool_calls`. Write the calls into the message's text.")
        conversation = [message | {"content": self.content(message["content"])} for message in messages]
        variables = {**self.defaults, **self.variables}
        try:
            return render_jinja_template([conversation], chat_template=self.source, **variables)[0][0]
        except (TemplateError, TypeError) as error:  # The second comes from a field of the wrong type.
            raise InputError(f"the chat template refuses these messages: {error}. Correct them.") from error

    def check_roles(self, messages: Sequence[Message]) -> None:
        """Refuse a role whose messages the template leaves out, as some do with one that they do not know."""
        for role, index in {message["role"]: index for index, message in enumerate(messages)}.items():
            if role in _USUAL_ROLES or f"'{role}'" in self.source or f'"{role}"' in self.source:
                continue
            probed = [*messages[:index], messages[index] | {"content": [PROBE]}, *messages[index + 1 :]]
            if PROBE not in self.render(probed):
                raise InputError(
                    f"message {index}: the chat template drops the role {role!r}. Use {', '.join(_USUAL_ROLES)}."
                )

    def render_marked(self, messages: Sequence[Message], text: TextEncoder, sanitize: bool, with_replies: bool) -> str:
        """The prompt with the caller's control tokens escaped and, if asked, the replies marked."""
        anywhere, in_reply = (text.control, text.control_in_reply) if sanitize else (None, None)
        safe = [protect(message, in_reply if message["role"] == "assistant" else anywhere) for message in messages]
        template = replace(self, variables=protect(self.variables, anywhere))
        prompt = template.render(safe)
        template.check_roles(safe)
        return mark_replies(prompt, safe, template.render, text.control) if with_replies else prompt


def choose_template(stored: str | Mapping[str, str] | None, asked: str | None) -> str:
    """The Jinja source for `asked`, which is a source, the name of a stored template, or None for the default."""
    source = stored.get(asked or "default", asked) if isinstance(stored, Mapping) else asked or stored
    if source is None:
        raise InputError("the checkpoint has no default chat template. Pass one as `chat_template`.")
    return source
