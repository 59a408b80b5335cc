"""From the body of a request to the runner's `Request`: its model, its media, its prompt and its options."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from ..inference.constraints import grammar_of
from ..inference.prompts import encode_prompt
from ..inference.runner import Runner
from ..inference.sampling import SAMPLING_OPTIONS
from ..processors.core.messages import Message
from ..processors.core.processor import MultimodalProcessor
from ..utils.defaults import DEFAULT_MAX_NEW_TOKENS
from .job import Job
from .media import read_messages
from .request import ChatRequest
from .settings import Refusal, ServerSettings


class Preparer:
    """`processors` and `runners` have an entry for each model's name. Only this class's thread uses the processors."""

    def __init__(
        self, processors: Mapping[str, MultimodalProcessor], runners: Mapping[str, Runner], settings: ServerSettings
    ) -> None:
        self.processors, self.runners, self.settings = processors, runners, settings
        default = runners[settings.name].setting("max_new_tokens", DEFAULT_MAX_NEW_TOKENS)
        self.default_max_tokens: int = min(default, settings.max_tokens)
        self._thread = ThreadPoolExecutor(1)

    async def prepare(self, job: Job, request: ChatRequest) -> None:
        """Check `request`, and set the `model` and the `request` of `job`."""
        wanted, limit = request.max_completion_tokens or request.max_tokens, self.settings.max_tokens
        if wanted and wanted > limit:
            raise Refusal(400, f"`max_tokens` is {wanted:,}, and this server allows {limit:,}.", param="max_tokens")
        job.model = request.model if request.model in self.processors else self.settings.name
        messages = await asyncio.to_thread(read_messages, request, self.settings)
        max_tokens = wanted or self.default_max_tokens
        await asyncio.wrap_future(self._thread.submit(self._encode, job, request, messages, max_tokens))

    def shutdown(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _encode(self, job: Job, request: ChatRequest, messages: list[Message], max_tokens: int) -> None:
        if job.done:
            raise Refusal(503, "the request was given up.")
        processor = self.processors[job.model]
        if request.response_format is None:
            grammar = grammar_of(processor.task.schema, processor.task.choices)
        else:
            grammar = grammar_of(request.response_format.reply_schema(), None)
        template_options = request.chat_template_kwargs.model_dump(exclude_none=True)
        prompt = encode_prompt(processor, messages, grammar, template_options)
        options = request.model_dump(include=set(SAMPLING_OPTIONS)) | {"max_new_tokens": max_tokens}
        job.request = self.runners[job.model].request(prompt, grammar, options, request.stop, job.on_text)
        if job.done:  # The client has left meanwhile.
            job.cancel()
