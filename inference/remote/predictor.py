"""Asking a server about many examples at once. Each gets one prediction or one error, in order."""

import asyncio
import json
import sys
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jsonschema
from anyio.from_thread import start_blocking_portal

from ...data.layouts import Example, question_of
from ...utils.distributed import say
from ...utils.errors import InputError
from ..confidence import Confidence
from ..predict import Prediction
from .endpoint import Endpoint, Failed, Refused, ServerError
from .fields import LABEL, RequestFields
from .messages import openai_messages
from .replies import Reply, read_reply
from .server import Engine

_AHEAD = 8  # While one example is tried again, this many times the concurrency may be answered after it.
_FIRST_FAILURES = 8  # A server that answers none of this many examples will answer none at all.
_LATER_FAILURES = 100  # In a row, and not counting refusals.
# A server may refuse these by name, as OpenAI's reasoning models do. The run then goes on without, and says so.
_OPTIONAL = {
    "max_completion_tokens": "",
    "top_logprobs": "The server takes no `top_logprobs`, which makes a field's confidence less exact.",
    "logprobs": "The server takes no `logprobs`.",
    "temperature": "The server takes no `temperature`, so its replies may differ from run to run.",
}

_Outcome = Reply | InputError


class RemotePredictor:
    """`has_answered` says whether the server has answered some of the examples in an earlier run."""

    def __init__(self, fields: RequestFields, concurrency: int, has_answered: bool) -> None:
        self.fields, self.server, self.task = fields, fields.server, fields.task
        self._concurrency, self._has_answered, self._failures = concurrency, has_answered, 0
        self._endpoint = Endpoint(self.server.address, self.server.timeout)
        self._slots = asyncio.Semaphore(concurrency)
        self._refused_fields: set[str] = set()
        self._said: set[str] = set()

    def predict(self, examples: Iterable[tuple[str, Example | InputError]]) -> Generator[Prediction, None, None]:
        """`examples` come with their places, as from `each_example`. Closing the iterator ends the open requests."""
        window: deque[tuple[str, Future[_Outcome]]] = deque()
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(self._endpoint):
            try:
                for place, example in examples:
                    place = "" if isinstance(example, InputError) else f"{place}: "  # Such an error names its place.
                    window.append((place, portal.start_task_soon(self._answer, example)))
                    while window and (window[0][1].done() or len(window) >= _AHEAD * self._concurrency):
                        yield self._next(window)
                while window:
                    yield self._next(window)
            finally:
                for _, future in window:
                    future.cancel()

    def _next(self, window: deque[tuple[str, Future[_Outcome]]]) -> Prediction:
        place, outcome = window[0][0], window[0][1].result()
        window.popleft()
        if isinstance(outcome, Reply):
            self._has_answered, self._failures = True, 0
            self._check(outcome)
            return Prediction(outcome.text, finish_reason=outcome.finish_reason, **outcome.confidence)
        if isinstance(outcome, ServerError):
            raise ServerError(f"{outcome} The same command resumes the run." if self._has_answered else str(outcome))
        if not isinstance(outcome, Failed | Refused):
            return Prediction(error=f"{place}{outcome}")
        error = f"{place}{self.server.address.without_secrets(str(outcome))}"
        self._failures += isinstance(outcome, Failed) or not self._has_answered
        if self._failures >= (_LATER_FAILURES if self._has_answered else _FIRST_FAILURES):
            name = self.server.address.name
            raise ServerError(f"{name} has answered none of {self._failures} examples in a row. The last is {error}")
        return Prediction(error=error)

    async def _answer(self, example: Example | InputError) -> _Outcome:
        if isinstance(example, InputError):
            return example
        try:
            async with self._slots:
                body = await asyncio.to_thread(self._body, example)
                return await (self._ask_for_label(body) if self.fields.wraps_choices else self._ask(body))
        except InputError as error:
            return error

    def _body(self, example: Example) -> dict[str, Any]:
        if example.get("tools"):
            raise InputError("it has `tools`, which are not sent to a server. Ask a local model.")
        messages = openai_messages(question_of(example), self.task, self.server.engine == Engine.polyvlm)
        return self.fields.for_example(example.get("chat_template_kwargs") or {}) | {"messages": messages}

    async def _ask_for_label(self, body: dict[str, Any]) -> Reply:
        """A tuned model has learned to write the bare label, so where requests are free, it is first asked for that."""
        labels = self.task.choices or []
        if self.server.engine == Engine.ollama:
            free = {name: value for name, value in body.items() if name not in ("response_format", "top_logprobs")}
            most_tokens = max(len(label.encode()) for label in labels) + 2
            reply = await self._ask(free | {"max_tokens": min(most_tokens, body["max_tokens"])})
            if reply.text.strip() in labels:
                return replace(reply, text=reply.text.strip())
        reply = await self._ask(body)
        confidence = reply.confidence.get("confidence")
        reply = replace(reply, confidence=Confidence() if confidence is None else Confidence(confidence=confidence))
        with suppress(ValueError, TypeError, KeyError):
            return replace(reply, text=str(json.loads(reply.text)[LABEL]))
        return reply

    async def _ask(self, body: dict[str, Any]) -> Reply:
        schema = self.fields.schema if "response_format" in body else self.task.schema
        read = partial(read_reply, schema=schema, engine=self.server.engine)
        while True:
            refused = set(self._refused_fields)
            sent = {name: value for name, value in body.items() if name not in refused}
            if "max_completion_tokens" in refused:  # The server has asked for this name.
                sent["max_completion_tokens"] = sent.pop("max_tokens")
            try:
                return await self._endpoint.request("/chat/completions", sent, read)
            except Refused as error:
                if error.status in (404, 405, 501):
                    raise ServerError(
                        f"{self.server.address.name} has no chat API for the model {self.server.model!r}: {error} "
                        "Check `--model-name`, and that the URL ends as the API's does, usually with /v1."
                    ) from None
                if not self._leaves_out_field(error, refused, sent):
                    raise

    def _leaves_out_field(self, error: Refused, refused: set[str], sent: dict[str, Any]) -> bool:
        """Whether `error` names a field that later requests can do without."""
        open_names = (sent.keys() | {"max_completion_tokens"}) - refused
        name = next((name for name in _OPTIONAL if name in open_names and name in str(error)), None)
        if name is None or error.status not in (400, 403, 422) or self.server.engine != Engine.other:
            return False
        self._refused_fields |= {name, "top_logprobs"} if name == "logprobs" else {name}
        self._say_once(_OPTIONAL[name])
        return True

    def _check(self, reply: Reply) -> None:
        """A reply that breaks the schema stays a prediction, since leaving it out would flatter the score."""
        if not reply.confidence:
            self._say_once("The server gives no log-probabilities for some replies, so those have no confidence.")
        if reply.finish_reason == "length":
            return
        if self.task.choices and reply.text not in self.task.choices:
            self._say_once("The server does not keep to the choices: a reply is none of them.")
        if self.task.schema is not None:
            try:
                jsonschema.validate(json.loads(reply.text), self.task.schema)
            except (ValueError, jsonschema.ValidationError):
                self._say_once("The server does not enforce the schema: a reply does not follow it.")
            except jsonschema.SchemaError:  # llguidance takes some schemas that break the standard.
                pass

    def _say_once(self, note: str) -> None:
        if note and note not in self._said:
            self._said.add(note)
            say(note, sys.stderr)
