"""The replies that a run learns: whether they reason, and whether they follow the task's schema or choices."""

import json
import unicodedata
from collections.abc import Sequence
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for

from ..processors.core.messages import Message, texts_of
from ..processors.core.replies import learned_replies
from ..processors.core.task import Task
from ..utils.errors import InputError

_LONGEST_QUOTED = 200  # Characters of a reply or of a cause in an error.


def learned_texts(messages: Sequence[Message]) -> list[str]:
    """The text of each reply that gets labels. A turn that only calls tools has none."""
    texts = ("".join(texts_of([messages[index]])).strip() for index in learned_replies(messages))
    return [text for text in texts if text]


def has_reasoning(messages: Sequence[Message]) -> bool:
    """Whether a learned reply has reasoning, in `reasoning_content` or in a `<think>` block that is not empty."""
    fields = [str(messages[index].get("reasoning_content") or "") for index in learned_replies(messages)]
    blocks = [text.partition("</think>")[0] for text in learned_texts(messages) if "</think>" in text]
    return any(text.removeprefix("<think>").strip() for text in (*fields, *blocks))


def check_replies(messages: Sequence[Message], task: Task) -> None:
    """Refuse a reply that the tuned model would not be allowed to give."""
    if task.schema is None and task.choices is None:
        return
    flag = "--fields" if task.fields else "--schema" if task.choices is None else "--choices"
    remedy = f"Correct it, pass another `{flag}`, or drop the starting model's task with `--task none`."
    if has_reasoning(messages):
        raise InputError(f"its reply has reasoning, for which a schema or choices leave no room. {remedy}")
    for reply in learned_texts(messages):
        if cause := violation(reply, task):
            raise InputError(f"its reply {cause}. {remedy}")


def violation(reply: str, task: Task) -> str | None:
    """How `reply` breaks the schema or the choices of `task`, or None if it does not."""
    if task.choices is not None:
        is_listed = any(reply == unicodedata.normalize("NFC", choice) for choice in task.choices)
        return None if is_listed else f"{reply[:_LONGEST_QUOTED]!r} is none of the choices"
    if task.schema is None:
        return None
    try:
        value = json.loads(reply, parse_constant=_refuse_constant)
    except ValueError as error:
        return f"is not JSON ({error})"
    validator = validator_for(task.schema, Draft202012Validator)(task.schema, format_checker=FormatChecker())
    problem = best_match(validator.iter_errors(value))
    return (
        None if problem is None else f"breaks the schema at {problem.json_path} ({problem.message[:_LONGEST_QUOTED]})"
    )


def in_key_order(schema: Any, values: Sequence[object]) -> Any:
    """`schema` with its properties in the order that all `values` have, since constrained decoding keeps to that."""
    if not isinstance(schema, dict):
        return schema
    ordered = dict(schema)
    if "items" in schema:
        entries = [entry for value in values if isinstance(value, list) for entry in value]
        ordered["items"] = in_key_order(schema["items"], entries)
    if properties := schema.get("properties"):
        objects = [value for value in values if isinstance(value, dict)]
        orders = {tuple(key for key in value if key in properties) for value in objects}
        longest = max(sorted(orders), key=len, default=())
        is_shared = all(order == tuple(key for key in longest if key in order) for order in orders)
        moved = iter(longest)
        keys = [next(moved) if is_shared and key in longest else key for key in properties]
        ordered["properties"] = {
            key: in_key_order(properties[key], [item.get(key) for item in objects]) for key in keys
        }
    return ordered


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no JSON value")
