"""The models that `predict` and `eval` ask: local ones, and those behind a server's URL."""

import sys
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import expanduser
from typing import TYPE_CHECKING

from ..inference.prompts import check_task, override_task
from ..inference.run import PredictionRun, Run
from ..loading.load import base_of, load_base_processor, load_processor
from ..loading.tasks import with_known_options
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import Task
from ..utils.checkpoint_files import read_optional_json
from ..utils.defaults import NO_TASK, Precision
from ..utils.distributed import say
from ..utils.errors import InputError, located
from . import options
from .inputs import Inputs

if TYPE_CHECKING:
    from ..inference.remote.server import Server


@dataclass(frozen=True)
class Models:
    """The other attributes are the values of the flags with their names. Both models get the same task."""

    inputs: Inputs
    max_new_tokens: int
    temperature: float
    batch_size: int
    dtype: str
    quantize: str | None
    compile: bool | None
    base: str | None = None
    base_model_name: str | None = None
    base_api_key: str | None = None

    def __post_init__(self) -> None:
        inputs = self.inputs
        if is_url(inputs.task):
            raise InputError("--task is a URL. Give the folder of a run or an export, or its id on the hub.")
        if not is_url(self.base) and (self.base_model_name or self.base_api_key):
            raise InputError("--base-model-name and --base-api-key need the URL of a server as `--base`.")
        if not is_url(inputs.model) and not is_url(self.base) and (inputs.model_name or inputs.api_key):
            raise InputError("--model-name and --api-key need a server's URL, such as http://127.0.0.1:8000/v1.")

    @cached_property
    def run(self) -> Run:
        inputs, flags = self.inputs, self.inputs.task_flags()
        if not is_url(inputs.model):
            return self._local_run(inputs.model, override_task(load_processor(inputs.model, inputs.task), **flags))
        server = self._connect(inputs.model, inputs.model_name, inputs.api_key)
        source, task = self._task_source(), Task()
        if source:
            with located(f"the task {source!r}"):
                task = Task.from_pretrained(source) or load_processor(source).task
        if not task and inputs.task is None:
            task = server.task or task
        check_task(task := task.override(**flags), flags["processor_kwargs"])
        has_local_flags = self.dtype != Precision.auto or self.quantize or self.compile is not None
        if has_local_flags and (self.base is None or is_url(self.base)):
            say(
                "--dtype, --quantize and --compile do not reach a server, which runs its model its own way.", sys.stderr
            )
        return self._remote_run(server, task, source)

    def base_run(self) -> Run | None:
        """The model to compare with, which for a local adapter is its base unless `--base` says otherwise."""
        run = self.run
        if self.base and is_url(self.base):
            return self._remote_run(self._base_server(self.base), run.task, self._task_source())
        if isinstance(run, PredictionRun):
            base = self.base or base_of(run.model)
            return (
                replace(run, model=base, processor=load_base_processor(base, run.model, run.processor))
                if base
                else None
            )
        return (
            self._local_run(self.base, with_known_options(load_processor(self.base), run.task)) if self.base else None
        )

    def _task_source(self) -> str | None:
        """The run whose task and repetition penalty a server gets."""
        if self.inputs.task is not None:
            return None if self.inputs.task == NO_TASK else expanduser(self.inputs.task)
        return next((name for name in (self.inputs.model, self.base) if name and not is_url(name)), None)

    def _base_server(self, url: str) -> "Server":
        """`--api-key` and `--model-name` are MODEL's if that is a server. Its key then goes to no other server."""
        from ..inference.remote.endpoint import Address

        inputs, name, key = self.inputs, self.base_model_name, self.base_api_key
        if not is_url(inputs.model):
            return self._connect(url, name or inputs.model_name, key or inputs.api_key)
        if key is None and Address(url).origin == Address(inputs.model).origin:
            key = inputs.api_key
        try:
            return self._connect(url, name, key)
        except InputError as error:
            raise InputError(f"--base: {str(error).replace('`--', '`--base-')}") from None

    def _connect(self, url: str, model_name: str | None, api_key: str | None) -> "Server":
        from ..inference.remote.endpoint import Address
        from ..inference.remote.server import Server

        if not self.inputs.timeout > 0:
            raise InputError(f"--timeout is {self.inputs.timeout}. Give a number of seconds above 0.")
        return Server.connect(Address(url, api_key and api_key.strip()), model_name, self.inputs.timeout)

    def _local_run(self, model: str, processor: MultimodalProcessor) -> PredictionRun:
        generate_kwargs = {"max_new_tokens": self.max_new_tokens, **options.sampling(self.temperature)}
        return PredictionRun(
            model, processor, self.dtype, self.quantize, self.compile, self.batch_size, generate_kwargs
        )

    def _remote_run(self, server: "Server", task: Task, source: str | None) -> Run:
        from ..inference.remote.fields import RequestFields
        from ..inference.remote.run import RemoteRun

        penalty = None
        if source:
            generation = read_optional_json(base_of(source) or source, "generation_config.json", {})
            penalty = generation.get("repetition_penalty") or 1.0
        return RemoteRun(RequestFields(server, task, self.max_new_tokens, self.temperature, penalty), self.batch_size)


def is_url(model: str | None) -> bool:
    return (model or "").lower().startswith(("http://", "https://"))
