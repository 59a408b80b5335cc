"""A task and its decoding as the fields of a request, in the form that the server's engine takes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...processors.core.task import Task
from ...utils.checkpoint_files import without_nones
from ...utils.errors import InputError
from ..confidence import ALTERNATIVES
from .server import Engine, Server

LABEL = "label"  # Where a server takes only schemas, a choice is this field of an object.
_PENALTY_NAMES = {Engine.vllm: "repetition_penalty", Engine.llama_cpp: "repeat_penalty"}
_GBNF_VALUE = r'''value ::= "null" | "\"" ([^"\\\x00-\x1f\x7f] | "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4}))+ "\""'''
_TAKES_CHOICES = (Engine.polyvlm, Engine.vllm, Engine.llama_cpp)


@dataclass(frozen=True)
class RequestFields:
    server: Server
    task: Task
    max_new_tokens: int
    temperature: float
    repetition_penalty: float | None  # That of the run whose task this is, if there is one.

    def for_example(self, template_variables: Mapping[str, object]) -> dict[str, Any]:
        """Every field but the messages. The variables are the example's `chat_template_kwargs`."""
        engine = self.server.engine
        fields: dict[str, Any] = {"model": self.server.model, "max_tokens": self.max_new_tokens}
        fields |= {"temperature": self.temperature} | self._constraint() | self._template(template_variables)
        if engine == Engine.polyvlm:  # It gives the confidence itself.
            options = {name: value for name, value in self.task.processor_kwargs.items() if name != "enable_thinking"}
            return fields | ({} if self.task == self.server.task else {"task": "none", "mm_processor_kwargs": options})
        fields |= {"logprobs": True} | ({"top_logprobs": ALTERNATIVES} if self.schema else {})
        if engine != Engine.other:
            fields |= {"presence_penalty": 0, "frequency_penalty": 0}
        if engine in _PENALTY_NAMES and self.repetition_penalty:
            fields[_PENALTY_NAMES[engine]] = self.repetition_penalty
        return fields

    @property
    def wraps_choices(self) -> bool:
        return bool(self.task.choices) and self.server.engine not in _TAKES_CHOICES

    @property
    def schema(self) -> dict[str, Any] | None:
        """The one that the server is given."""
        if not self.wraps_choices:
            return self.task.schema
        properties = {LABEL: {"type": "string", "enum": self.task.choices}}
        return {"type": "object", "properties": properties, "required": [LABEL], "additionalProperties": False}

    def notes(self) -> list[str]:
        """What this server cannot do as a local model would."""
        engine, notes = self.server.engine, []
        options = {name for name, value in self.task.processor_kwargs.items() if value != {}}
        unsent = options - ({"enable_thinking"} if engine != Engine.other else set())
        if unsent and engine != Engine.polyvlm:
            notes.append(
                f"These options cannot be sent to it, so its own settings hold: {', '.join(sorted(unsent))}. "
                "`polyvlm export` writes a run's options into the files that a server reads."
            )
        if engine == Engine.ollama:
            notes.append("It takes `repeat_penalty` only from the Modelfile. Without one there, it may penalize.")
        if self.wraps_choices:
            when = "where a reply is none of them, " if engine == Engine.ollama else ""
            notes.append(f"It takes no choices, so {when}the model is asked for the label in JSON.")
        return notes

    def _constraint(self) -> dict[str, object]:
        engine, choices = self.server.engine, self.task.choices
        if engine == Engine.llama_cpp and (choices or self.task.fields):
            return {"grammar": _gbnf(self.task)}
        if (schema := self.schema) is not None:
            if engine != Engine.polyvlm:
                schema = {key: value for key, value in schema.items() if key != "x-guidance"}
            # OpenAI enforces only a strict schema, and refuses as strict most that were not written for that.
            wrapper = {"name": "reply", "schema": schema, "strict": bool(self.task.fields or choices)}
            return {"response_format": {"type": "json_schema", "json_schema": wrapper}}
        if choices and engine == Engine.vllm:  # Some models begin each reply with a space.
            choices = [*choices, *(f" {label}" for label in choices)]
        return {"structured_outputs": {"choice": choices}} if choices else {}

    def _template(self, variables: Mapping[str, object]) -> dict[str, object]:
        """As with a local model, a constrained reply has no room for reasoning."""
        engine, is_constrained = self.server.engine, self.task.schema is not None or self.task.choices
        if engine in (Engine.ollama, Engine.other) and variables:
            raise InputError("this server takes no `chat_template_kwargs`. Leave them out.")
        merged = without_nones({"enable_thinking": self.task.processor_kwargs.get("enable_thinking"), **variables})
        merged |= {"enable_thinking": False} if is_constrained else {}
        if engine == Engine.other or not merged:
            return {}
        if engine == Engine.ollama:
            return {"reasoning_effort": "medium" if merged["enable_thinking"] else "none"}
        return {"chat_template_kwargs": merged}


def _gbnf(task: Task) -> str:
    """llama.cpp's grammar for the choices or the fields. From a schema it would also allow other white space.

    Some models begin each reply with a space, and forbidding that would change their answer.
    """
    quoted = partial(json.dumps, ensure_ascii=False)
    if task.choices:
        return f'root ::= " "? ({" | ".join(map(quoted, task.choices))})'
    members = ' ", " '.join(f"{quoted(quoted(name) + ': ')} value" for name in task.fields or ())
    return f'root ::= " "? "{{" {members} "}}"\n{_GBNF_VALUE}'
