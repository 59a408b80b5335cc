"""The runner under `Chat`, `predict`, `eval` and the server. It makes requests and generates their replies."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from operator import attrgetter
from queue import SimpleQueue
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from transformers import PreTrainedModel

from ..modeling.backends.base import evaluating, modalities_of
from ..modeling.backends.choice import backend_of
from ..modeling.core.adapters import reads_whole_prompt
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.sequences import TokenSequence
from ..processors.stock.processor import StockProcessor
from ..utils.checkpoint_files import without_nones
from ..utils.defaults import DEFAULT_MAX_NEW_TOKENS
from ..utils.errors import InputError, require_integer
from .batch import Batch, Cancelled, Turn
from .choices import score_choices
from .constraints import GrammarProcessor
from .feature_cache import FeatureCache
from .logits_options import STEERING, as_processors, needs_forward_pass
from .model_state import autocast_dtypes
from .prefix import Prefix
from .request import Request
from .sampling import SAMPLING_OPTIONS, Sampler, sampling_options

_CHEAP_PADDING = 64  # A prompt is padded to at most twice its length plus this many tokens.
_CHEAP_CACHED_PADDING = 512  # The same for replies that are under way, whose padding only attention reads.
_length = attrgetter("length")
_REQUEST_OPTIONS = (*SAMPLING_OPTIONS, "max_new_tokens", "max_length")
DRAFTING = ("assistant_model", "prompt_lookup_num_tokens")


class Runner:
    """`generate_kwargs` hold for all requests, and the checkpoint's generation config fills in the rest.

    With `features`, the media of all requests is encoded through that cache.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        processor: MultimodalProcessor,
        batch_size: int,
        generate_kwargs: Mapping[str, object],
        features: FeatureCache | None = None,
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
        # These need the media itself, or an empty cache.
        needs_media = any(map(self.setting, ("adapter_names", "assistant_model"))) or reads_whole_prompt(model)
        self.takes_prefixes, self.features = not needs_media, None if needs_media else features
        # Otherwise `generate` does not fill a plain cache with just the prompt and the reply.
        has_own_cache = any(map(self.setting, ("cache_implementation", "prompt_lookup_num_tokens")))
        is_plain = self.setting("num_beams", 1) == 1 and self.setting("use_cache", True) and not has_own_cache
        self.uses_caches = bool(self.takes_prefixes and is_plain)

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
        choices: Sequence[str] | None = None,
    ) -> Request:
        """`grammar` comes from `grammar_of`, and `choices` are those that it was made of, if any.

        `options` are this request's `max_new_tokens` and `SAMPLING_OPTIONS`.
        """
        merged = self._kwargs | without_nones(options or {})
        limit = merged["max_length"] - len(prompt.ids) if "max_length" in merged else DEFAULT_MAX_NEW_TOKENS
        limit = merged.get("max_new_tokens", self.setting("max_new_tokens", limit))
        require_integer("max_new_tokens", limit)
        stop_ids = self._stop_ids()
        constraint = GrammarProcessor(grammar, self.processor, stop_ids) if grammar else None
        sampler = Sampler(sampling_options(self._defaults, merged), constraint)
        return Request(prompt, sampler, limit, stop_ids, self._decoder, stop_texts, on_text, choices=choices or ())

    def fits(self, batch: Sequence[Request]) -> bool:
        """Whether these requests are few enough for one batch, and of similar length."""
        shortest, longest = min(map(_length, batch)), max(map(_length, batch))
        padding = _CHEAP_CACHED_PADDING if all(request.ids for request in batch) else _CHEAP_PADDING
        has_room = len(batch) <= self.batch_size and len(batch) * longest <= self.most_tokens
        return len(batch) == 1 or (has_room and longest <= 2 * shortest + padding)

    def takes_together(self, batch: Sequence[Request]) -> bool:
        """Whether the model gives each of these requests the reply that it gets alone."""
        modalities = modalities_of([request.prompt for request in batch])
        return len(batch) == 1 or self.backend.takes_batches(self.processor, modalities)

    def batch_of(self, request: Request, others: Sequence[Request]) -> list[Request]:
        """`request`, with those of `others` that are still open and whose prompts are of similar length."""
        candidates = {request: None} | dict.fromkeys(other for other in others if not other.done)
        batch: list[Request] = []
        for candidate in sorted(candidates, key=_length):
            if not self.fits([*batch, candidate]):
                if request in batch:
                    break
                batch = []
            batch.append(candidate)
        return batch if self.takes_together(batch) else [request]

    def complete(self, request: Request, others: Sequence[Request], turn: Turn | None = None) -> None:
        """Generate until `request` is done or `turn` is over, in a batch with some of `others`.

        A batch that fails is tried again in halves, so that only the request at fault gets an `error`.
        """
        while not request.done:
            batch = self.batch_of(request, others)
            tokens = len(batch) * max(map(_length, batch))
            try:
                return self._generate(batch, turn)
            except Exception as error:
                failure = None if is_out_of_memory(error) else error
            clear_device_cache(garbage_collection=True)  # Only here has the traceback let go of the tensors.
            if len(batch) > 1 and failure:
                others = [other for other in batch if other is not request][: len(batch) // 2 - 1]
            elif len(batch) > 1:
                self.most_tokens = tokens / 2
            elif failure or not (turn and turn.make_room()):
                request.fail(self._explained(failure, request))

    def _explained(self, failure: Exception | None, request: Request) -> Exception:
        """The error for a request that has failed alone. Without a `failure`, it ran out of memory."""
        if failure is None:
            remedy = "Use fewer or smaller images and frames, or quantize the model."
            return InputError(f"its {request.length:,} tokens run out of memory, even alone. {remedy}")
        if self.backend.is_stock and type(failure) is ValueError and len(kinds := modalities_of([request.prompt])) > 1:
            names = " and ".join(sorted(kinds))
            return InputError(f"transformers' model fails on {names} together ({failure}). Use one kind.")
        return failure

    def stream(self, request: Request) -> Generator[str, None, None]:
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
                self.complete(request, ())

        with ThreadPoolExecutor(1) as pool:
            try:
                (job := pool.submit(complete)).add_done_callback(lambda _: pieces.put(None))
                yield from iter(pieces.get, None)
                job.result()
            finally:
                request.cancel()

    def _generate(self, requests: list[Request], turn: Turn | None) -> None:
        kwargs = {name: value for name, value in self._kwargs.items() if name not in _REQUEST_OPTIONS}
        # Beams, drafts and watermarks need the probabilities, so there `generate` must sample itself.
        needs_scores = self.setting("num_beams", 1) > 1 or any(map(self.setting, (*DRAFTING, "watermarking_config")))
        rereads = needs_forward_pass(self.setting) and not turn  # A server has sent the reply by then.
        unscored = [request for request in requests if request.choices and not request.probabilities]
        with evaluating(self.model), self._with_prefixes(requests if unscored or rereads else []), suppress(Cancelled):
            if unscored:
                self._choose(Batch(unscored, self.backend, self.processor, self.features, turn), kwargs)
                if not (requests := [request for request in requests if not request.done]):
                    return
            batch = Batch(requests, self.backend, self.processor, self.features, turn)
            if not needs_forward_pass(self.setting):
                starts = [batch.width - len(request.ids) for request in requests]
                moved = as_processors(self.setting, starts, self._stop_ids(), self.backend.device)
                kwargs |= dict.fromkeys(moved)
                kwargs["logits_processor"] = [*moved.values(), *kwargs.get("logits_processor", ())]
            batch.generate(kwargs, not needs_scores, self.uses_caches, rereads)

    def _choose(self, batch: Batch, kwargs: Mapping[str, Any]) -> None:
        """Score the choices. A greedy request ends with the most probable one, and any other is generated next."""
        reuses_cache = self.takes_prefixes and self.setting("use_cache", True)
        reuses_cache = reuses_cache and not self.setting("cache_implementation")
        for request, ids in score_choices(batch, kwargs, reuses_cache, self.most_tokens):
            if not request.sampler.options["do_sample"] and not any(map(self._kwargs.get, STEERING)):
                request.extend(ids)
            elif prefix := request.prefix:
                request.prefix = prefix.for_prompt(request.prompt, prefix.items, self.backend, self.processor)

    @contextmanager
    def _with_prefixes(self, requests: Sequence[Request]) -> Iterator[None]:
        """Let `requests` keep their features and caches for a while, so that a further pass encodes no media again."""
        lacking = [request for request in requests if self.takes_prefixes and not request.prefix]
        if requests and self.takes_prefixes:  # This checks whether a stock model takes features.
            self.backend.feature_inputs(self.processor, modalities_of([request.prompt for request in requests]))
        for request in lacking:
            request.prefix = Prefix(request.prompt.items)
        try:
            yield
        finally:
            for request in lacking:
                request.prefix = None


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)
