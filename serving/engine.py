"""The queue of a server: one thread prepares prompts, and another answers those that wait, a batch at a time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from math import inf
from threading import Condition, Thread
from typing import Any

from transformers import PreTrainedModel

from ..inference.prompts import for_model
from ..inference.runner import Runner
from ..modeling.backends.choice import backend_of
from ..processors.core.processor import MultimodalProcessor
from .job import Job, as_refusal
from .prepare import Preparer
from .request import ChatRequest
from .settings import BASE, Refusal, ServerSettings

# A batch waits this many seconds for requests that were sent with its first, and longer while any is being prepared.
_GATHER, _GATHER_PREPARING = 0.03, 0.5


class Engine:
    """`processors` has one under the model's name, and for an adapter another under `BASE`."""

    def __init__(
        self, model: PreTrainedModel, processors: dict[str, MultimodalProcessor], settings: ServerSettings
    ) -> None:
        self.model, self.settings = model, settings
        self.processors = {name: for_model(processor, model) for name, processor in processors.items()}
        self.task, backend = self.processors[settings.name].task, backend_of(model)
        # A stock model may take a video as images, which only its processor knows.
        self.modalities = tuple(self.processors[settings.name].markers) if backend.is_stock else backend.modalities
        # The runners get copies, because a tokenizer is not safe to share between threads.
        self._runners = {
            name: Runner(model, deepcopy(processor), settings.batch_size, {"num_beams": 1, "num_return_sequences": 1})
            for name, processor in self.processors.items()
        }
        self._preparer = Preparer(self.processors, self._runners, settings)
        self.default_max_tokens = self._preparer.default_max_tokens
        self._changed = Condition()
        self._waiting: dict[Job, bool] = {}  # In the order of arrival, with whether each is prepared.
        self._running: list[Job] = []
        self._closed = False
        self._thread = Thread(target=self._work, daemon=True)
        self._thread.start()

    def counts(self) -> dict[str, int]:
        with self._changed:
            self._waiting = {job: is_ready for job, is_ready in self._waiting.items() if not job.done}
            return {"waiting": len(self._waiting), "running": sum(not job.done for job in self._running)}

    @contextmanager
    def admit(self) -> Iterator[Job]:
        """A place in the queue, which is taken before a request is read, and is freed if anything inside fails."""
        with self._changed:
            if self._closed:
                raise Refusal(503, "the server is shutting down.")
            if self.counts()["waiting"] >= self.settings.max_queue:
                message = f"the server is busy: {self.settings.max_queue:,} requests are waiting. Try again shortly."
                raise Refusal(429, message, "queue_full")
            self._waiting[job := Job()] = False
        try:
            yield job
        except BaseException as error:
            job.cancel()
            if isinstance(error, Exception):
                raise as_refusal(error) from None
            raise

    async def start(self, job: Job, request: ChatRequest) -> None:
        """Check and prepare `request`, after which `job.pieces()` gives its reply."""
        await self._preparer.prepare(job, request)
        with self._changed:
            self._waiting[job] = True
            self._changed.notify()

    def close(self) -> None:
        """Refuse all requests, and stop the model at its next layer."""
        with self._changed:
            self._closed = True
            for job in (*self._waiting, *self._running):
                job.refuse(Refusal(503, "the server is shutting down."))
            self._changed.notify()

    def join(self) -> None:
        self._preparer.shutdown()
        self._thread.join()

    def _work(self) -> None:
        while self._take_batch():
            runner, requests = self._runners[self._running[0].model], [job.request for job in self._running]
            with _base_only(self.model) if self._running[0].model == BASE else nullcontext():
                for request in requests:
                    runner.complete(request, requests)
            runner.most_tokens = inf  # One large request must not shrink all later batches.
            self._running = []

    def _take_batch(self) -> bool:
        """The request that has waited longest, and those for the same model whose prompts are of similar length."""
        with self._changed:
            ready: list[Job] = []
            while not ready:
                self._changed.wait_for(lambda: self._closed or any(self._waiting.values()))
                if self._closed:
                    return False
                longest = time.monotonic() + _GATHER_PREPARING
                self._changed.wait_for(lambda: self._closed, _GATHER)
                while self.counts()["waiting"] and not all(self._waiting.values()) and time.monotonic() < longest:
                    self._changed.wait(_GATHER)
                ready = [job for job, is_ready in self._waiting.items() if is_ready]
            jobs = {job.request: job for job in ready if job.model == ready[0].model}
            batch = self._runners[ready[0].model].batch_of(ready[0].request, list(jobs))
            self._running = [jobs[request] for request in batch]
            for job in self._running:
                del self._waiting[job]
        return True


@contextmanager
def _base_only(model: Any) -> Iterator[None]:
    if hasattr(model, "get_base_model"):
        with model.disable_adapter():
            yield
        return
    model.disable_adapters()
    try:
        yield
    finally:
        model.enable_adapters()
