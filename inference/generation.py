"""One call of `generate`, as `Chat` and `predict` both make it: its settings, its constraint and how it ended."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from ..modeling.core.causal_lm import MultimodalForCausalLM
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.sequences import TokenSequence, pad_sequences
from ..utils.defaults import DEFAULT_MAX_NEW_TOKENS
from ..utils.errors import InputError
from .constraints import GrammarProcessor

FinishReason = Literal["stop", "length"]


class Generation:
    """`kwargs` are those of `generate`, and `grammar` comes from `grammar_of`."""

    def __init__(
        self, model: MultimodalForCausalLM, processor: MultimodalProcessor, grammar: str | None, kwargs: dict[str, Any]
    ) -> None:
        self.model, self.processor, self.grammar, self.kwargs = model, processor, grammar, dict(kwargs)
        if self.setting("num_return_sequences") not in (None, 1):
            raise InputError("this gives one reply per turn. For several, call `model.generate`.")
        if self.setting("max_new_tokens") is None and kwargs.get("max_length") is None:
            self.kwargs["max_new_tokens"] = DEFAULT_MAX_NEW_TOKENS
        if self.setting("stop_strings"):
            self.kwargs.setdefault("tokenizer", processor.tokenizer)
        stops = self.setting("eos_token_id")
        self.stop_ids: list[int] = [] if stops is None else torch.as_tensor(stops).reshape(-1).tolist()

    def setting(self, name: str) -> Any:
        """The value that `generate` would use, or None for its default."""
        configs = (self.kwargs.get("generation_config"), self.model.generation_config)
        values = (self.kwargs.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    def run(self, prompts: Sequence[TokenSequence], **more: Any) -> list[list[int]]:
        """The ids of each prompt's reply, up to and with the token that ends it."""
        start = max(len(prompt.ids) for prompt in prompts)
        inputs = pad_sequences(prompts, 0, start, "left")
        for padded, prompt in zip(inputs["input_ids"], prompts, strict=True):
            # A repetition penalty also counts padding, so each prompt is padded with a token that it has anyway.
            padded[: start - len(prompt.ids)] = prompt.ids[prompt.token_types.index(0)]
        kwargs = self.kwargs | more
        if len(prompts) > 1 and self.stop_ids:
            kwargs["pad_token_id"] = self.stop_ids[0]
        if self.grammar:
            constraint = GrammarProcessor(self.grammar, self.processor, self.stop_ids, start)
            kwargs["logits_processor"] = [*(kwargs.get("logits_processor") or ()), constraint]
        output = self.model.generate(**inputs.to(self.model.device), **kwargs)
        return [self._until_stop(ids) for ids in getattr(output, "sequences", output)[:, start:].tolist()]

    def finish_reason(self, prompt: TokenSequence, ids: list[int]) -> FinishReason:
        limit = self.setting("max_new_tokens") or self.kwargs["max_length"] - len(prompt.ids)
        return "length" if len(ids) >= limit and ids[-1] not in self.stop_ids else "stop"

    def _until_stop(self, ids: list[int]) -> list[int]:
        return next((ids[: place + 1] for place, index in enumerate(ids) if index in self.stop_ids), ids)
