"""Tools, their calls and their results in a conversation, also for a model whose chat template knows none of them."""

import json
from collections.abc import Sequence
from contextlib import suppress

from ..processors.core.messages import Message
from ..processors.core.processor import MultimodalProcessor
from .request import Function

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def takes_tools(processor: MultimodalProcessor) -> bool:
    template = processor.sort_arguments()[0]
    return template.reads("tools") and "tool_calls" in template.source


def arguments_schema(function: Function) -> dict[str, object]:
    """A function takes no arguments besides those that it lists, and a small model would go on inventing some."""
    schema = {"type": "object"} | (function.parameters or {"properties": {}})
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return schema
    if schema.keys() <= _PLAIN_KEYWORDS and all(str(name) in properties for name in required):
        return schema | {"additionalProperties": False}
    return schema


def call_opening(name: str) -> str:
    """How a call begins in plain text. Its arguments follow."""
    return f'{{"name": {_json(name)}, "arguments": '


def with_instruction(messages: Sequence[Message], functions: Sequence[Function]) -> list[Message]:
    """Parsed `messages`, whose last question ends with the request to call one of `functions`."""
    listed = "\n".join(_json(function.model_dump(exclude_none=True)) for function in functions)
    if len(functions) == 1:
        instruction = f"Reply with the arguments for this function, as JSON:\n{listed}"
    else:
        instruction = f"Reply with the name of one of these functions and its arguments, as JSON:\n{listed}"
    return _with_user_content(messages, [instruction])


def with_tool_history(messages: Sequence[Message], processor: MultimodalProcessor) -> list[Message]:
    """Parsed `messages` with their calls and results as the chat template takes them, or else as plain text."""
    converted: list[Message] = []
    names: dict[str | None, str] = {}
    is_native = takes_tools(processor)
    for message in map(dict, messages):
        calls = message.pop("tool_calls", [])
        names |= {call["id"]: call["function"]["name"] for call in calls}
        name = names.get(message.get("tool_call_id"), "the function")
        if calls and is_native:
            converted.append(message | {"tool_calls": [_with_parsed_arguments(call) for call in calls]})
        elif calls:
            lines = [f"{call_opening(call['function']['name'])}{call['function']['arguments']}}}" for call in calls]
            converted.append(message | {"content": _joined(message["content"], ["\n".join(lines)])})
        elif message["role"] == "tool" and is_native:
            converted.append(message | {"name": name})
        elif message["role"] == "tool":
            converted = _with_user_content(converted, _joined([f"The result of {name}:"], message["content"]))
        elif message["role"] == "user" and names and not is_native:
            converted = _with_user_content(converted, message["content"])
        else:
            converted.append(message)
    return converted


def _with_user_content(messages: Sequence[Message], parts: list[object]) -> list[Message]:
    """Some templates refuse two turns of the user in a row, so `parts` join the last message if it is the user's."""
    if messages and messages[-1]["role"] == "user":
        return [*messages[:-1], messages[-1] | {"content": _joined(messages[-1]["content"], parts)}]
    return [*messages, {"role": "user", "content": parts}]


def _joined(first: list[object], second: list[object]) -> list[object]:
    """The parts of both, with a line break between two texts. Templates differ in how they join parts."""
    if isinstance(first[-1], str) and isinstance(second[0], str):
        return [*first[:-1], f"{first[-1]}\n{second[0]}" if first[-1] else second[0], *second[1:]]
    return first + second


def _with_parsed_arguments(call: Message) -> Message:
    """OpenAI's API has the arguments as text, and transformers' templates take a dict."""
    with suppress(ValueError, RecursionError):
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    return call


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
