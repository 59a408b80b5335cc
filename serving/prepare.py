"""From the body of a request to the runner's `Request`: its model, its media, its prompt and its options."""

import asyncio
import json
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from ..inference.prompts import encode_prompt
from ..inference.runner import Runner
from ..inference.sampling import SAMPLING_OPTIONS
from ..processors.core.messages import Message, media_of, parse_messages
from ..processors.core.options import BUDGET_OPTIONS, MEDIA_GROUPS, check_names
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import Task
from ..processors.stock.processor import StockProcessor
from ..utils.defaults import DEFAULT_MAX_NEW_TOKENS
from ..utils.errors import InputError, located
from .formats import format_of, has_own_schema
from .job import Job
from .media import read_messages
from .request import ChatRequest
from .settings import Refusal, ServerSettings
from .tools import with_tool_history


class Preparer:
    """`processors` and `runners` have an entry for each model's name. Only this class's thread uses the processors."""

    def __init__(
        self, processors: Mapping[str, MultimodalProcessor], runners: Mapping[str, Runner], settings: ServerSettings
    ) -> None:
        self.processors, self.runners, self.settings = processors, runners, settings
        runner = runners[settings.name]
        self.default_max_tokens: int = min(
            runner.setting("max_new_tokens", DEFAULT_MAX_NEW_TOKENS), settings.max_tokens
        )
        self._context = getattr(runner.model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        # Trying a schema can take seconds, during which requests without one go on.
        self._prompt_thread, self._schema_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def prepare(self, job: Job, request: ChatRequest) -> None:
        """Check `request`, and set the `model`, the `format` and the `request` of `job`."""
        job.model = request.model if request.model in self.processors else self.settings.name
        thread = self._schema_thread if has_own_schema(request) else self._prompt_thread
        await asyncio.wrap_future(thread.submit(self._choose_format, job, request))
        messages = await asyncio.to_thread(read_messages, request, self.settings)
        await asyncio.wrap_future(self._prompt_thread.submit(self._encode, job, request, messages))

    def shutdown(self) -> None:
        self._schema_thread.shutdown(cancel_futures=True)
        self._prompt_thread.shutdown(cancel_futures=True)

    def _choose_format(self, job: Job, request: ChatRequest) -> None:
        _require_open(job)
        job.format = format_of(request, Task() if request.task else self.processors[job.model].task)

    def _encode(self, job: Job, request: ChatRequest, messages: list[Message]) -> None:
        _require_open(job)
        processor, grammar = _with_options(self.processors[job.model], request), job.format.grammar
        messages = with_tool_history(parse_messages(messages), processor)
        _lower_detail(messages, processor)
        messages, variables = job.format.ask(messages, processor)
        if request.reasoning_effort and not grammar and processor.takes("enable_thinking"):
            variables["enable_thinking"] = request.reasoning_effort not in ("none", "minimal")
        variables |= request.chat_template_kwargs.model_dump(exclude_none=True)
        prompt = encode_prompt(processor, messages, grammar, variables)
        options = request.model_dump(include=set(SAMPLING_OPTIONS))
        options["max_new_tokens"] = self._max_tokens(request, len(prompt.ids))
        runner = self.runners[job.model]
        job.request = runner.request(prompt, grammar, options, request.stop, job.on_text, choices=job.format.choices)
        job.request.top_logprobs = request.top_logprobs
        if job.done:  # The client has left meanwhile.
            job.cancel()

    def _max_tokens(self, request: ChatRequest, prompt_tokens: int) -> int:
        """What the request asks for, cut to the server's limit and to the room that the prompt leaves."""
        if prompt_tokens >= self._context:
            message = (
                f"the prompt has {prompt_tokens:,} tokens, which leaves no room for a reply in the model's context of "
                f"{self._context:,}. Shorten the text, or use fewer or smaller images and frames."
            )
            raise Refusal(400, message, "context_length_exceeded", "messages")
        wanted = request.max_completion_tokens or request.max_tokens or self.default_max_tokens
        return min(wanted, self.settings.max_tokens, self._context - prompt_tokens)


def _require_open(job: Job) -> None:
    if job.done:
        raise Refusal(503, "the request was given up.")


def _with_options(processor: MultimodalProcessor, request: ChatRequest) -> MultimodalProcessor:
    """`processor` with the `task` and the `mm_processor_kwargs` of `request`."""
    options, own = request.mm_processor_kwargs, json.loads(json.dumps(processor.task.processor_kwargs, default=str))
    changed = [name for name, value in options.items() if own.get(name) != value]
    if not changed and not request.task:
        return processor
    with located("`mm_processor_kwargs`"):
        check_names(changed, (*processor.option_names(), *MEDIA_GROUPS.values()))
        # transformers' processors cannot tell what an option will cost before they have allocated it.
        if isinstance(processor, StockProcessor) and (refused := set(changed) - set(BUDGET_OPTIONS)):
            raise InputError(
                f"a request cannot change this model's `{min(refused)}`. Start the server with it in "
                "`--processor-kwargs`, or with `--task`."
            )
        return processor.with_task((Task() if request.task else processor.task).override(processor_kwargs=options))


def _lower_detail(messages: list[Message], processor: MultimodalProcessor) -> None:
    """Give the images whose `detail` is low a small budget, unless the task's is smaller still."""
    for media in media_of(messages):
        if media.options.pop("detail", None) and "image_tokens" in processor.option_names():
            budget = processor.image_options().get("image_tokens", sys.maxsize)
            media.options["image_tokens"] = min(processor.low_detail_tokens(), budget)
