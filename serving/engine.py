"""The queue of a server: one thread prepares prompts, and another answers those that wait, a batch at a time."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from threading import Condition, Thread
from typing import Any

from accelerate.utils.memory import clear_device_cache

from ..inference.constraints import GrammarProcessor, grammar_of, without_thinking
from ..inference.generation import Generation
from ..inference.predict import batches_by_length, is_out_of_memory
from ..modeling.core.causal_lm import MultimodalForCausalLM
from ..processors.core.messages import Message
from ..processors.core.processor import MultimodalProcessor
from ..utils.defaults import DEFAULT_MAX_NEW_TOKENS
from ..utils.errors import InputError
from .batch import OPTIONS, generate_batch
from .job import Job, as_refusal
from .media import read_messages
from .request import ChatRequest
from .sampling import Sampler
from .settings import BASE, Refusal, ServerSettings

# A batch waits so many seconds for requests that were sent with its first, and longer while any is being prepared.
_GATHER, _GATHER_PREPARING = 0.03, 0.5


@dataclass
class Served:
    """How one name's prompts are made."""

    processor: MultimodalProcessor
    options: dict[str, Any]


class Engine:
    """`served` has the model's name, and for an adapter also `BASE`."""

    def __init__(self, model: MultimodalForCausalLM, served: dict[str, Served], settings: ServerSettings) -> None:
        self.model, self.served, self.settings = model, served, settings
        self.modalities = tuple(model.config.loaded_modalities)
        # A tokenizer is not safe to share between threads.
        self._generations = {
            name: Generation(model, deepcopy(one.processor), None, OPTIONS) for name, one in served.items()
        }
        self._preparer = ThreadPoolExecutor(1)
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
            job.done = True
            if isinstance(error, Exception):
                raise as_refusal(error) from None
            raise

    async def start(self, job: Job, request: ChatRequest) -> None:
        """Check and prepare `request`, after which `job.pieces()` gives its reply."""
        wanted, limit = request.max_completion_tokens or request.max_tokens, self.settings.max_tokens
        if wanted and wanted > limit:
            raise Refusal(400, f"`max_tokens` is {wanted:,}, and this server allows {limit:,}.", param="max_tokens")
        job.max_tokens, job.stop = wanted or min(DEFAULT_MAX_NEW_TOKENS, limit), request.stop
        job.model = request.model if request.model in self.served else self.settings.name
        messages = await asyncio.to_thread(read_messages, request, self.settings, "audio" in self.modalities)
        await asyncio.wrap_future(self._preparer.submit(self._prepare, job, request, messages))
        with self._changed:
            self._waiting[job] = True
            self._changed.notify()

    def close(self) -> None:
        """Refuse all requests, and stop the model at its next layer."""
        with self._changed:
            self._closed = True
            for job in (*self._waiting, *self._running):
                job.fail(Refusal(503, "the server is shutting down."))
            self._changed.notify()

    def join(self) -> None:
        self._preparer.shutdown(cancel_futures=True)
        self._thread.join()

    def _prepare(self, job: Job, request: ChatRequest, messages: list[Message]) -> None:
        if job.done:
            raise Refusal(503, "the request was given up.")
        served, generation = self.served[job.model], self._generations[job.model]
        grammar = grammar_of(request.reply_schema(), None)
        options = served.options | ({"enable_thinking": False} if grammar else {})
        options |= request.chat_template_kwargs.model_dump(exclude_none=True)
        options = without_thinking(options) if grammar else options
        job.prompt = served.processor.encode_conversation(messages, add_generation_prompt=True, **options)
        constraint = GrammarProcessor(grammar, generation.processor, generation.stop_ids, 0) if grammar else None
        job.sampler = Sampler(request, self.model.generation_config, constraint)

    def _work(self) -> None:
        while self._take_batch():
            with _base_only(self.model) if self._running[0].model == BASE else nullcontext():
                self._answer(self._running)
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
            lengths = {index: len(job.prompt.ids) for index, job in enumerate(ready) if job.model == ready[0].model}
            batch = next(batch for batch in batches_by_length(lengths, self.settings.batch_size) if 0 in batch)
            self._running = [ready[index] for index in batch]
            for job in self._running:
                del self._waiting[job]
        return True

    def _answer(self, jobs: list[Job]) -> None:
        """A batch that fails goes on in halves, so that only the request at fault gets an error."""
        if not (jobs := [job for job in jobs if not job.done]):
            return
        try:
            generate_batch(self._generations[jobs[0].model], jobs)
            return
        except Exception as error:
            if len(jobs) == 1:
                too_large = InputError("the request does not fit in the server's memory. Send less text or media.")
                jobs[0].fail(too_large if is_out_of_memory(error) else error)
        clear_device_cache(garbage_collection=True)
        self._answer(jobs[: len(jobs) // 2])
        self._answer(jobs[len(jobs) // 2 :])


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
