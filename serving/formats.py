"""What a request wants its reply to be: text, JSON, a label or a call of a tool.

A format gives the grammar, prepares the conversation, and turns the reply into the `delta`s of OpenAI's stream.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from uuid import uuid4

from transformers.utils.chat_parsing import ResponseParser

from ..inference.constraints import checked, grammar_of, json_rule
from ..inference.request import Request
from ..processors.core.messages import Message
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import Task
from ..utils.errors import InputError, located
from .request import ChatRequest, Function, NamedChoice
from .settings import Refusal
from .tools import arguments_schema, call_opening, takes_tools, with_instruction

Delta = dict[str, Any]


class ReplyFormat:
    """Text, which may have to follow a schema or be one of some labels."""

    has_called = False  # Whether the reply so far calls a tool.

    def __init__(self, schema: Mapping[str, object] | None = None, choices: Sequence[str] | None = None) -> None:
        self.schema, self.choices, self.grammar = schema, choices, grammar_of(schema, choices)

    def ask(self, messages: list[Message], processor: MultimodalProcessor) -> tuple[list[Message], dict[str, object]]:
        """The parsed `messages` as the model is to see them, and the variables of its chat template."""
        return messages, {}

    def read(self, request: Request, piece: str, tokens: int) -> list[Delta]:
        """The deltas for the next `piece` of text, with which the reply has `tokens` tokens."""
        return [{"content": piece}]

    def finish(self, request: Request) -> list[Delta]:
        """The deltas that were held back until the reply had ended."""
        return []


class ForcedCall(ReplyFormat):
    """One call of one of `functions`. The grammar ensures it, so the model need not know tools."""

    def __init__(self, functions: Sequence[Function]) -> None:
        super().__init__()
        self.functions = functions
        schemas = {function.name: arguments_schema(function) for function in functions}
        # With one function, the model writes only the arguments.
        self._openings = {name: call_opening(name) if len(schemas) > 1 else "" for name in schemas}
        with located("`tools`"):
            rules = [
                f"{json.dumps(opening, ensure_ascii=False) if opening else ''} {json_rule(schemas[name])}"
                for name, opening in self._openings.items()
            ]
            self.grammar = checked(f"({' | '.join(rules)})", schemas)
        self.schema = schemas[functions[0].name] if len(schemas) == 1 else None
        self._text = ""

    def ask(self, messages: list[Message], processor: MultimodalProcessor) -> tuple[list[Message], dict[str, object]]:
        return with_instruction(processor.task.complete(messages), self.functions), {}

    def read(self, request: Request, piece: str, tokens: int) -> list[Delta]:
        if self.has_called:
            return [{"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}]
        self._text = (self._text + piece).lstrip()
        for name, opening in self._openings.items():
            if self._text.startswith(opening):
                self.has_called = True
                return [_call(0, name, self._text.removeprefix(opening))]
        return []


class OptionalCalls(ReplyFormat):
    """Text or calls, as the model decides. Its chat template shows the tools, and `parse_response` finds the calls."""

    def __init__(self, body: ChatRequest) -> None:
        super().__init__()
        self.tools: list[Any] = [tool.model_dump(exclude_none=True) for tool in body.tools]
        self._most_calls = None if body.parallel_tool_calls else 1
        self._parser: ResponseParser | None = None
        self._is_malformed, self._tokens = False, 0
        self._texts = {"reasoning_content": "", "content": ""}
        self._sent = dict(self._texts)

    def ask(self, messages: list[Message], processor: MultimodalProcessor) -> tuple[list[Message], dict[str, object]]:
        response_template = getattr(processor.tokenizer, "response_template", None) or {}
        if not takes_tools(processor) or "tool_calls" not in response_template.get("fields", ()):
            lacks = "tokenizer has no `response_template` for" if takes_tools(processor) else "chat template has no"
            message = (
                f"`tool_choice` is auto, which is the default with `tools`, but this model's {lacks} tool calls. "
                "Name a function in `tool_choice`, or set it to required."
            )
            raise Refusal(400, message, param="tool_choice")
        return messages, {"tools": self.tools}

    def read(self, request: Request, piece: str, tokens: int) -> list[Delta]:
        self._feed(request, tokens)
        return self._new_text(request.stop_texts, held_back=max(map(len, request.stop_texts), default=0))

    def finish(self, request: Request) -> list[Delta]:
        """A call that is malformed or cut off is given as the text that the model wrote."""
        parser, calls = self._feed(request, len(request.ids)), None
        with suppress(ValueError, TypeError, LookupError):
            if not self._is_malformed:
                message, events = parser.finalize()
                self._note(events)
                functions = [call["function"] for call in message.get("tool_calls", ())][: self._most_calls]
                calls = [_call(i, call["name"], call.get("arguments", {})) for i, call in enumerate(functions)]
        if calls is None:
            self._texts["content"] = request.text[max(request.text.find(self._sent["content"]), 0) :]
        self.has_called = bool(calls)
        return self._new_text(request.stop_texts, held_back=0) + (calls or [])

    def _feed(self, request: Request, tokens: int) -> ResponseParser:
        """The parser reads ids, since the text lacks the control tokens that some models put around a call."""
        if self._parser is None:
            prompt, tokenizer = request.prompt.ids, request.decoder.tokenizer
            self._parser = tokenizer.get_response_parser(prefix=prompt, tools=self.tools, token_ids=True)
        ids, self._tokens = request.ids[self._tokens : tokens], tokens
        try:
            self._note([] if self._is_malformed else self._parser.feed(ids))
        except ValueError:
            self._is_malformed = True
        return self._parser

    def _note(self, events: Sequence[Mapping[str, Any]]) -> None:
        for event in events:
            field = "reasoning_content" if event["field"] == "thinking" else event["field"]
            if event["type"] == "region_chunk" and field in self._texts:
                self._texts[field] += event["text"]

    def _new_text(self, stop_texts: Sequence[str], held_back: int) -> list[Delta]:
        deltas = []
        for field, text in self._texts.items():
            stops = (text.index(stop) for stop in stop_texts if stop in text)
            text = text[: min(stops, default=max(len(text) - held_back, 0))].strip()
            if piece := text[len(self._sent[field]) :]:
                deltas.append({field: piece})
                self._sent[field] = text
        return deltas


def has_own_schema(body: ChatRequest) -> bool:
    """Whether `format_of` may have a schema to try, which can take seconds."""
    return bool(body.tools or body.response_format)


def format_of(body: ChatRequest, task: Task) -> ReplyFormat:
    """The task's schema or choices hold, unless the request has tools or says what it wants."""
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise InputError("two of the `tools` have the same name. Rename one.")
    if isinstance(body.tool_choice, NamedChoice):
        if (name := body.tool_choice.function.name) not in functions:
            raise Refusal(400, f"`tool_choice` names {name!r}, which is not among the `tools`.", param="tool_choice")
        return ForcedCall([functions[name]])
    if body.tool_choice == "required":
        if not functions:
            raise Refusal(400, "`tool_choice` is required, but there are no `tools`.", param="tool_choice")
        return ForcedCall(list(functions.values()))
    schema = body.response_format.reply_schema() if body.response_format else None
    choices = body.structured_outputs.choice if body.structured_outputs else None
    if functions and body.tool_choice == "auto":
        if schema is not None or choices:
            message = "`tool_choice` is auto, but a schema or choices leave no room for a call. Set it to none."
            raise Refusal(400, message, param="tool_choice")
        return OptionalCalls(body)
    return ReplyFormat(schema, choices) if body.response_format or choices else ReplyFormat(task.schema, task.choices)


def _call(index: int, name: str, arguments: object) -> Delta:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    function = {"name": name, "arguments": text}
    return {
        "tool_calls": [{"index": index, "id": f"call_{uuid4().hex[:24]}", "type": "function", "function": function}]
    }
