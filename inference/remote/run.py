"""One run of `polyvlm predict` against a server."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from ...data.dataset import Examples
from ...data.layouts import Example
from ...processors.core.task import Task
from ...utils.distributed import processes
from ...utils.errors import InputError
from ..checksums import example_checksum
from ..run import Predictions, Run
from .fields import RequestFields
from .predictor import RemotePredictor
from .server import Engine


@dataclass(frozen=True)
class _Checksums:
    fields: RequestFields
    config: str = "server"

    def of(self, example: Example) -> str:
        fields, server, task = self.fields, self.fields.server, self.fields.task
        settings = [server.address.name, server.model, server.identity, fields.max_new_tokens, fields.temperature]
        settings += [fields.repetition_penalty, task.schema, task.choices, task.processor_kwargs]
        return example_checksum(settings, task, example)

    def matches(self, example: Example, checksum: str, config: str | None, written: int) -> bool:
        return (checksum, config) == (self.of(example), self.config)


@dataclass(frozen=True)
class RemoteRun(Run):
    fields: RequestFields
    concurrency: int

    @property
    def task(self) -> Task:
        return self.fields.task

    @property
    def name(self) -> str:
        return f"{self.fields.server.model} at {self.fields.server.address.name}"

    @property
    def may_hide_new_weights(self) -> bool:
        return self.fields.server.engine in (Engine.llama_cpp, Engine.vllm)  # Both name a model by its path.

    def describe(self, examples: Examples | None = None) -> str:
        server = " ".join([f"Asking {self.name} ({self.fields.server.engine}).", *self.fields.notes()])
        lines = [self.task.describe() if self.task else "", examples.describe() if examples is not None else "", server]
        return "\n".join(filter(None, lines))

    def checksums(self) -> _Checksums:
        return _Checksums(self.fields)

    def start(self, examples: Examples, indices: Sequence[int]) -> Predictions:
        if processes().num_processes > 1:
            raise InputError("one process asks a server, with `--batch-size` requests at once. Start only one.")
        predictor = RemotePredictor(self.fields, self.concurrency, has_answered=len(indices) < len(examples))
        with closing(predictor.predict(examples.each(indices))) as predictions:
            yield from zip(indices, predictions, strict=True)
