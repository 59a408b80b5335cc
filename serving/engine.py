"""The queue of a server: one thread prepares prompts, and another runs the model for the requests in turn."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition, Thread

from transformers import PreTrainedModel

from ..inference.prompts import for_model
from ..modeling.backends.choice import backend_of
from ..processors.core.processor import MultimodalProcessor
from .conversations import ConversationCache, ConversationKeys
from .job import Job, as_refusal
from .models import ServedModels
from .prepare import Preparer
from .request import ChatRequest
from .scheduler import Entry, Scheduler
from .settings import Refusal, ServerSettings

# An idle model waits this long for requests that are being prepared, to start them as one batch. Media takes longer.
_GATHER_SECONDS, _GATHER_MEDIA_SECONDS = 0.05, 0.5
_FEATURE_SHARE = 0.25  # Of the cache. An item's features are far smaller than its keys and values in all layers.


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
        cache_bytes = settings.cache_mb * 2**20
        feature_bytes = int(cache_bytes * _FEATURE_SHARE)
        models = ServedModels(model, self.processors, settings.batch_size, feature_bytes)
        if backend.is_stock:
            print("Checking how this model can be batched and cached.", file=sys.stderr)
            models.check_shortcuts(self.modalities)
        self._scheduler = Scheduler(models, ConversationCache(cache_bytes - feature_bytes), settings.batch_size)
        self._preparer = Preparer(self.processors, models.runners, settings)
        self.default_max_tokens = self._preparer.default_max_tokens
        self._changed = Condition()
        self._jobs: dict[Job, Entry | None] = {}  # A job has an entry once it is prepared.
        self._closed = False
        self._thread = Thread(target=self._work, daemon=True)
        self._thread.start()

    def counts(self) -> dict[str, int]:
        """Requests that take turns beyond one batch count as waiting, so `max_queue` bounds them too."""
        with self._changed:
            self._jobs = {job: entry for job, entry in self._jobs.items() if not job.done}
            started = sum(not entry.is_new for entry in self._jobs.values() if entry)
            running = min(started, self.settings.batch_size)
            return {"waiting": len(self._jobs) - running, "running": running}

    @contextmanager
    def admit(self) -> Iterator[Job]:
        """A place in the queue, which is taken before a request is read, and is freed if anything inside fails."""
        with self._changed:
            if self._closed:
                raise Refusal(503, "the server is shutting down.")
            if self.counts()["waiting"] >= self.settings.max_queue:
                message = f"the server is busy: {self.settings.max_queue:,} requests are waiting. Try again shortly."
                raise Refusal(429, message, "queue_full")
            self._jobs[job := Job()] = None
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
        keys = await asyncio.to_thread(ConversationKeys.of, job.model, request, job.request.prompt)
        with self._changed:
            self._jobs[job] = entry = Entry(job.request, job.model, keys)
            self._scheduler.add(entry)
            self._changed.notify()

    def close(self) -> None:
        """Refuse all requests, and stop the model at its next layer or step."""
        with self._changed:
            self._closed = True
            for job in self._jobs:
                job.refuse(Refusal(503, "the server is shutting down."))
            self._changed.notify()

    def join(self) -> None:
        self._preparer.shutdown()
        self._thread.join()

    def _work(self) -> None:
        while self._wait_for_requests():
            try:
                self._scheduler.run_next()
            except Exception as error:  # Without this thread, every later request would wait for ever.
                self._scheduler.fail_all(error)

    def _wait_for_requests(self) -> bool:
        """Returns False once the server is closed."""
        with self._changed:
            if self._scheduler.is_idle:
                self.counts()  # It lets go of the jobs that are done.
                self._changed.wait_for(lambda: self._closed or not self._scheduler.is_idle)
                has_text = any(not entry.keys.items for entry in self._jobs.values() if entry and entry.is_new)
                self._changed.wait_for(self._are_prepared, _GATHER_SECONDS if has_text else _GATHER_MEDIA_SECONDS)
            return not self._closed

    def _are_prepared(self) -> bool:
        return all(job.done or entry for job, entry in self._jobs.items())
