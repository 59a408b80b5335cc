"""A chat template that the stock processor renders, since some processors change it or the messages first."""

from dataclasses import dataclass

from ...utils.errors import InputError
from ..core.messages import Message, Options
from ..core.template import Template, choose_template
from .check import Check

HAS_TYPED_PARTS = "_has_typed_parts"  # Marks a system message whose content was a list of dicts before parsing.


@dataclass(frozen=True)
class StockTemplate(Template):
    findings: Check

    @property
    def has_generation_blocks(self) -> bool:
        """Those of released templates also cover reasoning that the prompt opens, and text after the stop token."""
        return False

    def run(self, conversation: list[Message], variables: Options) -> tuple[str, list[range]]:
        stock = self.findings.stock
        source = None if self.source == choose_template(stock.chat_template, None) else self.source
        used = {name: value for name, value in variables.items() if self.reads(name)}
        try:
            return stock.apply_chat_template(
                list(map(self._as_written, conversation)), chat_template=source, **used
            ), []
        except ValueError as error:
            raise InputError(f"the chat template refuses these messages: {error}") from error

    def _as_written(self, message: Message) -> Message:
        """Some templates write a system prompt differently as a string, so it keeps its form if they can read that."""
        message = dict(message)
        content = message["content"]
        is_typed = message.pop(HAS_TYPED_PARTS, False) and self.findings.takes_system_as_parts
        is_one_text = isinstance(content, list) and [part["type"] for part in content] == ["text"]
        if message["role"] == "system" and is_one_text and not is_typed and self.findings.takes_system_as_text:
            message["content"] = content[0]["text"]
        return message
