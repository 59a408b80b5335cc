"""Choosing one request's next token, with its own options and its own random numbers."""

import secrets

import torch
from transformers import GenerationConfig, LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper
from transformers.generation.logits_process import RepetitionPenaltyLogitsProcessor

from ..inference.constraints import GrammarProcessor
from .request import ChatRequest

_GREEDY_BELOW = 1e-4  # A lower temperature could overflow.


class Sampler:
    """What the request leaves open comes from the checkpoint's `defaults`, as in `Chat`."""

    def __init__(self, request: ChatRequest, defaults: GenerationConfig, constraint: GrammarProcessor | None) -> None:
        def setting(name: str, neutral: float) -> float:
            values = (getattr(request, name), getattr(defaults, name, None), neutral)
            return next(value for value in values if value is not None)

        samples = defaults.do_sample or any(
            getattr(request, name) is not None for name in ("temperature", "top_p", "top_k")
        )
        self.temperature = setting("temperature", 1) if samples else 0
        self.repetition = RepetitionPenaltyLogitsProcessor(float(setting("repetition_penalty", 1)))
        self.presence, self.frequency = request.presence_penalty, request.frequency_penalty
        self.constraint, top_k, top_p = constraint, int(setting("top_k", 0)), setting("top_p", 1)
        self.warpers = LogitsProcessorList([TopKLogitsWarper(top_k)] if top_k > 0 else [])
        self.warpers += [TopPLogitsWarper(top_p)] if top_p < 1 else []
        self.random = torch.Generator().manual_seed(
            secrets.randbits(63) if request.seed is None else request.seed % 2**63
        )

    def __call__(self, seen: torch.Tensor, reply: list[int], scores: torch.Tensor) -> int:
        """`seen` has the ids of the prompt and the reply. It and `scores` are a batch of one."""
        ids = torch.tensor([reply], dtype=torch.long, device=scores.device)
        if self.repetition.penalty != 1:
            scores = self.repetition(seen, scores)
        if self.presence or self.frequency:
            counts = ids[0].bincount(minlength=scores.shape[1])
            scores = scores - self.frequency * counts - self.presence * (counts > 0)
        if self.constraint:
            scores = self.constraint(ids, scores)
        if self.temperature < _GREEDY_BELOW:
            return int(scores.argmax())
        chances = self.warpers(seen, scores / self.temperature).softmax(-1)  # type: ignore[arg-type]
        return int(torch.multinomial(chances.cpu(), 1, generator=self.random))
