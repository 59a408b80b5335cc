"""The runner under `Chat`, `predict`, `eval` and the server. It makes requests and generates their replies."""

from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from math import inf
from queue import SimpleQueue
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from transformers import PreTrainedModel

from ..modeling.backends.base import evaluating, modalities_of
from ..modeling.backends.choice import backend_of
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.sequences import TokenSequence
from ..processors.stock.processor import StockProcessor
from ..utils.checkpoint_files import without_nones
from ..utils.defaults import DEFAULT_MAX_NEW_TOKENS
from ..utils.errors import InputError, require_integer
from .batch import Batch
from .constraints import GrammarProcessor
from .model_state import autocast_dtypes
from .request import Request
from .sampling import SAMPLING_OPTIONS, Sampler, sampling_options

_CHEAP_PADDING = 64  # A prompt is padded to at most twice its length plus this many tokens.
_REQUEST_OPTIONS = (*SAMPLING_OPTIONS, "max_new_tokens", "max_length")
DRAFTING = ("assistant_model", "prompt_lookup_num_tokens")


class Runner:
    """`generate_kwargs` hold for all requests, and the checkpoint's generation config fills in the rest."""

    def __init__(
        self,
        model: PreTrainedModel,
        processor: MultimodalProcessor,
        batch_size: int,
        generate_kwargs: Mapping[str, object],
    ) -> None:
        require_integer("batch_size", batch_size)
        self.model, self.processor, self._decoder = model, processor, processor.text_encoder()
        self.backend, self._kwargs = backend_of(model), without_nones(generate_kwargs)
        configs = filter(None, (model.generation_config, self._kwargs.get("generation_config")))
        self._defaults = {name: value for config in configs for name, value in without_nones(vars(config)).items()}
        if self._defaults.get("cache_implementation") == "hybrid":  # Gemma 3's files say so, and `generate` ignores it.
            del self._defaults["cache_implementation"]
        if isinstance(processor, StockProcessor) and not self._kwargs.keys() & {"eos_token_id", "generation_config"}:
            # A checkpoint's generation config may lack the token with which its template ends a turn.
            self._kwargs["eos_token_id"] = list(dict.fromkeys([*self._stop_ids(), *processor.stop_ids]))
        if self.setting("num_return_sequences", 1) != 1:
            raise InputError("this gives one reply per turn. For several, call `model.generate`.")
        if self.setting("stop_strings"):
            self._kwargs.setdefault("tokenizer", processor.tokenizer)
        self.batch_size = 1 if any(map(self.setting, (*DRAFTING, "streamer"))) else batch_size
        self.most_tokens = inf  # In a batch's padded prompts. It falls when a batch runs out of memory.

    def setting(self, name: str, default: object = None) -> Any:
        """The value that `generate` would use."""
        return self._kwargs.get(name, self._defaults.get(name, default))

    def _stop_ids(self) -> list[int]:
        return torch.as_tensor(self.setting("eos_token_id", [])).reshape(-1).tolist()

    def request(
        self,
        prompt: TokenSequence,
        grammar: str | None,
        options: Mapping[str, object] | None = None,
        stop_texts: Sequence[str] = (),
        on_text: Callable[[str | None], None] | None = None,
    ) -> Request:
        """`grammar` comes from `grammar_of`. `options` are this request's `max_new_tokens` and `SAMPLING_OPTIONS`."""
        merged = self._kwargs | without_nones(options or {})
        limit = merged["max_length"] - len(prompt.ids) if "max_length" in merged else DEFAULT_MAX_NEW_TOKENS
        limit = merged.get("max_new_tokens", self.setting("max_new_tokens", limit))
        require_integer("max_new_tokens", limit)
        stop_ids = self._stop_ids()
        constraint = GrammarProcessor(grammar, self.processor, stop_ids) if grammar else None
        sampler = Sampler(sampling_options(self._defaults, merged), constraint)
        return Request(prompt, sampler, limit, stop_ids, self._decoder, stop_texts, on_text)

    def batch_of(self, request: Request, others: Sequence[Request]) -> list[Request]:
        """`request`, with those of `others` that are still open and whose prompts are of similar length."""
        candidates = {request: None} | dict.fromkeys(other for other in others if not other.done)
        batch: list[Request] = []
        for candidate in sorted(candidates, key=_length):
            is_full = len(batch) == self.batch_size or (len(batch) + 1) * _length(candidate) > self.most_tokens
            if batch and (is_full or _length(candidate) > 2 * _length(batch[0]) + _CHEAP_PADDING):
                if request in batch:
                    break
                batch = []
            batch.append(candidate)
        return batch

    def complete(self, request: Request, others: Sequence[Request], **inputs: object) -> None:
        """Generate until `request` is done, in a batch with some of `others`. `inputs` go to `generate`.

        A batch that fails is tried again in halves, so that only the request at fault gets an `error`.
        """
        while not request.done:
            batch = self.batch_of(request, others)
            modalities = modalities_of([member.prompt for member in batch])
            if len(batch) > 1 and not self.backend.takes_batches(self.processor, modalities):
                batch = [request]
            tokens = len(batch) * max(map(_length, batch))
            try:
                self._generate(batch, inputs)
                continue
            except Exception as error:
                failure = None if is_out_of_memory(error) else error
            clear_device_cache(garbage_collection=True)  # Only here has the traceback let go of the tensors.
            if len(batch) == 1:
                if self.backend.is_stock and type(failure) is ValueError and len(modalities_of([request.prompt])) > 1:
                    kinds = " and ".join(sorted(modalities_of([request.prompt])))
                    failure = InputError(f"transformers' model fails on {kinds} together ({failure}). Use one kind.")
                remedy = "Use fewer or smaller images and frames, or quantize the model."
                request.fail(failure or InputError(f"its {tokens:,} tokens run out of memory, even alone. {remedy}"))
            elif failure:
                others = [other for other in batch if other is not request][: len(batch) // 2 - 1]
            else:
                self.most_tokens = tokens / 2

    def stream(self, request: Request, **inputs: object) -> Generator[str, None, None]:
        """Yield the reply's pieces while another thread generates it. Closing the iterator cancels the request."""
        if self.setting("num_beams", 1) != 1:
            raise InputError("beam search cannot stream. Use `send`, or pass `num_beams=1`.")
        pieces: SimpleQueue[str | None] = SimpleQueue()
        request.on_text = pieces.put
        dtypes, is_inference = autocast_dtypes(), torch.is_inference_mode_enabled()

        def complete() -> None:
            with torch.inference_mode(is_inference), ExitStack() as modes:  # torch keeps these for each thread.
                for device, dtype in dtypes.items():
                    modes.enter_context(torch.autocast(device, dtype))
                self.complete(request, (), **inputs)

        with ThreadPoolExecutor(1) as pool:
            try:
                (job := pool.submit(complete)).add_done_callback(lambda _: pieces.put(None))
                yield from iter(pieces.get, None)
                job.result()
            finally:
                request.cancel()

    def _generate(self, requests: list[Request], inputs: Mapping[str, object]) -> None:
        kwargs = {name: value for name, value in self._kwargs.items() if name not in _REQUEST_OPTIONS}
        # Beams, drafts and watermarks need the probabilities, so there `generate` must sample itself.
        needs_scores = self.setting("num_beams", 1) > 1 or any(map(self.setting, (*DRAFTING, "watermarking_config")))
        batch = Batch(requests, self.processor)
        with evaluating(self.model):
            batch.generate(self.backend, kwargs | dict(inputs), uses_samplers=not needs_scores)


def _length(request: Request) -> int:
    return len(request.prompt.ids)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)
