"""A chat template with its variables, rendered as plain text or with marks."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, TemplateError, meta
from transformers.utils.chat_template_utils import render_jinja_template

from ...utils.errors import InputError
from ..media.download import hide_credentials
from .marks import ESCAPE, PROBE, REPLY_END, REPLY_START, protect
from .messages import Media, Message, Options, texts_of
from .replies import is_learned, mark_replies
from .text import TextEncoder

Content = str | list[dict[str, str]]  # A message's content as a template gets it.

_RENDER_ARGUMENTS = ("add_generation_prompt", "continue_final_message")
_GENERATION_TAG = re.compile(r"\{%[-+\s]*(end)?generation[-+\s]*%\}")  # Only transformers' Jinja knows these tags.
_USUAL_ROLES = ("system", "user", "assistant")
# A template that lacks one of these features still takes the variable, if it is empty or False.
_FEATURES = ("documents", "enable_thinking", "load_audio_from_video", "tools")


@dataclass(frozen=True)
class Template:
    """`defaults` are the model's own variables, such as `bos_token`; `variables` come from the caller."""

    source: str
    content: Callable[[list[str | Media]], Content]  # A message's parts in the form that `source` takes.
    defaults: Options
    variables: Options

    def check(self) -> None:
        """Refuse a variable that would be ignored, such as a typing error or a feature that the model lacks."""
        for name, value in self.variables.items():
            if name == "load_audio_from_video" and value:  # `transformers serve` asks every model for it.
                warnings.warn("This model does not hear, so it gets no video's audio.", stacklevel=2)
            elif (value or name not in _FEATURES) and not self.reads(name):
                raise InputError(f"`{name}` is neither an option of this processor nor used by its chat template.")
        if self.variables.get("add_generation_prompt") and self.variables.get("continue_final_message"):
            raise InputError("`add_generation_prompt` does not go with `continue_final_message`. Pick one.")

    def reads(self, name: str) -> bool:
        return name in _RENDER_ARGUMENTS or name in _variables_of(self.source)

    def with_readable_content(self, markers: Mapping[str, str]) -> "Template":
        """This template with content as parts or as text, whichever it can read. A user's template may need either."""
        for content in (self.content, as_typed_parts, partial(as_text, markers=markers)):
            plain = replace(self, content=content, variables={**self.variables, "continue_final_message": False})
            with suppress(InputError):
                if PROBE in plain.render([{"role": "user", "content": [PROBE]}]):
                    return replace(self, content=content)
        return self

    def render(self, messages: Sequence[Message]) -> str:
        return self._render(messages)[0]

    def _render(self, messages: Sequence[Message]) -> tuple[str, list[range]]:
        """The prompt, and where the template's `{% generation %}` blocks are in it."""
        if "tool_calls" not in self.source and any(message.get("tool_calls") for message in messages):
            raise InputError("the chat template would drop `tool_calls`. Write the calls into the message's text.")
        conversation = [message | {"content": self.content(message["content"])} for message in messages]
        try:
            return self.run(conversation, self.defaults | self.variables)
        except (TemplateError, TypeError) as error:  # A field of the wrong type causes a `TypeError`.
            raise InputError(f"the chat template refuses these messages: {error}. Correct them.") from error

    def run(self, conversation: list[Message], variables: Options) -> tuple[str, list[range]]:
        """`_render` for messages whose content has the form that the template takes."""
        variables = variables | {"return_assistant_tokens_mask": self.has_generation_blocks}
        rendered: Any = render_jinja_template([conversation], chat_template=self.source, **variables)
        [prompt], blocks = rendered  # transformers annotates it as a string.
        return prompt, [range(start, end) for sequence in blocks for start, end in sequence]

    @property
    def has_generation_blocks(self) -> bool:
        return _GENERATION_TAG.search(self.source) is not None

    def check_roles(self, messages: Sequence[Message]) -> None:
        """Refuse messages that the template leaves out, as some do with an unknown role or a second system prompt."""
        for role in dict.fromkeys(message["role"] for message in messages):
            is_known = role in _USUAL_ROLES or f"'{role}'" in self.source or f'"{role}"' in self.source
            if is_known and role != "system":
                continue
            indices = [index for index, message in enumerate(messages) if message["role"] == role]
            probed = [message | {"content": [PROBE]} if message["role"] == role else message for message in messages]
            plain = replace(self, variables={**self.variables, "continue_final_message": False})
            if plain.render(probed).count(PROBE) < len(indices):
                index = indices[-1]
                if role == "system":
                    raise InputError(
                        f"message {index}: the chat template drops a system message in this place. Write all "
                        "instructions into one, at the start of the conversation."
                    )
                usual = ", ".join(_USUAL_ROLES)
                raise InputError(f"message {index}: the chat template drops the role {role!r}. Use {usual}.")

    def render_marked(self, messages: Sequence[Message], text: TextEncoder, sanitize: bool, with_replies: bool) -> str:
        """The prompt with the caller's control tokens escaped and, if asked, the replies marked."""
        anywhere, in_reply = (text.control, text.control_in_reply) if sanitize else (None, None)
        safe = [_protected(message, in_reply if message["role"] == "assistant" else anywhere) for message in messages]
        template = replace(self, variables=protect(self.variables, anywhere))
        prompt, blocks = template._render(safe)
        template.check_roles(safe)
        if not with_replies:
            return prompt
        return mark_replies(prompt, safe, template.render, text, blocks if self.has_generation_blocks else None)

    def open_as_in_inference(self, prompt: str, messages: list[Message], text: TextEncoder) -> str:
        """The marked `prompt` of `messages`, with the generation prompt in front of its last reply where that fits.

        Some templates open a finished reply differently, so a model would be tuned on one form and asked with another.
        """
        *history, last = messages
        if not history or not is_learned(last):
            return prompt
        asking = replace(self, variables={**self.variables, "add_generation_prompt": True})
        generation_prompt = asking.render_marked(history, text, sanitize=True, with_replies=True)
        opening, _, reply = prompt.rpartition(REPLY_START)
        whole, has_reasoning = opening + reply, bool(text.reasoning_end.search(reply))
        thinks = generation_prompt.rstrip().endswith("<think>")
        if whole.startswith(generation_prompt) and (thinks or has_reasoning or len(opening) < len(generation_prompt)):
            reply = whole.removeprefix(generation_prompt)
        elif thinks:  # The model must also learn to close the block, even if the reply has no reasoning.
            reply = reply.removeprefix("<think>").lstrip("\n") if has_reasoning else "\n</think>\n\n" + reply
        elif has_reasoning and (generation_prompt.rstrip().endswith("</think>") or not reply.startswith("<think>")):
            return prompt  # The generation prompt has closed the block, or nothing would open it.
        if (opened := generation_prompt + REPLY_START + reply) == prompt:
            return prompt
        return "".join(opened.rpartition(REPLY_END)[:2]) or opened  # It also ends where a generated reply ends.


def _protected(message: Message, tokens: re.Pattern[str] | None) -> Message:
    """Templates join a message's texts, so a token that is spread over several is escaped too."""
    safe: Message = protect(message, tokens)
    if tokens and tokens.search("".join(map(str.strip, texts_of([safe])))):
        safe["content"] = [_separated(part) if isinstance(part, str) else part for part in safe["content"]]
    return safe


def _separated(text: str) -> str:
    """The mark goes after any space at the start, which a template may trim."""
    start = len(text) - len(text.lstrip())
    return text[:start] + ESCAPE + text[start:]


def as_typed_parts(parts: list[str | Media]) -> list[dict[str, str]]:
    return [{"type": "text", "text": part} if isinstance(part, str) else _media_part(part) for part in parts]


def _media_part(media: Media) -> dict[str, str]:
    """A template may show a URL. Escaped, it cannot hold a control token."""
    is_url = isinstance(media.source, str) and media.source.startswith(("http://", "https://"))
    return {"type": media.modality} | ({"url": quote(hide_credentials(media.source), ":/%?")} if is_url else {})


def as_text(parts: list[str | Media], markers: Mapping[str, str]) -> str:
    return "\n".join(part if isinstance(part, str) else markers[part.modality] for part in parts)


@lru_cache
def _variables_of(source: str) -> frozenset[str]:
    """The names that a template takes from its caller."""
    plain = _GENERATION_TAG.sub("", source)
    try:
        return frozenset(
            meta.find_undeclared_variables(Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain))
        )
    except TemplateError as error:
        raise InputError(f"the chat template is not valid Jinja ({error}). Correct it.") from error


def choose_template(stored: str | Mapping[str, str] | None, name: str | None) -> str:
    """The Jinja source for `name`, which is a source, the name of a stored template, or None for the default."""
    source = stored.get(name or "default", name) if isinstance(stored, Mapping) else name or stored
    if source is None:
        raise InputError("the checkpoint has no default chat template. Pass one as `chat_template`.")
    return source
