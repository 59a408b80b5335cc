"""Choosing one request's next token, with its own options and its own random numbers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from .constraints import GrammarProcessor

# In the order in which `generate` applies them, each with the values that turn it off.
_WARPERS: dict[str, tuple[Callable[..., transformers.LogitsProcessor], tuple[float, ...]]] = {
    "temperature": (lambda value: transformers.TemperatureLogitsWarper(float(value)), (1,)),
    "top_h": (transformers.TopHLogitsWarper, ()),
    "top_k": (transformers.TopKLogitsWarper, (0, -1)),
    "top_p": (transformers.TopPLogitsWarper, (1,)),
    "min_p": (transformers.MinPLogitsWarper, ()),
    "typical_p": (transformers.TypicalLogitsWarper, (1,)),
    "epsilon_cutoff": (transformers.EpsilonLogitsWarper, (0,)),
    "eta_cutoff": (transformers.EtaLogitsWarper, (0,)),
}
SAMPLING_OPTIONS = ("do_sample", *_WARPERS, "repetition_penalty", "presence_penalty", "frequency_penalty", "seed")
_TRANSFORMERS_DEFAULTS = {"top_k": 50}
_GREEDY_BELOW = 1e-4  # A lower temperature could overflow.


def asks_for_sampling(options: Mapping[str, Any]) -> bool:
    """An option such as `temperature` or `top_p` turns sampling on, unless `do_sample` is False."""
    return options.get("do_sample", not options.keys().isdisjoint(_WARPERS))


def sampling_options(defaults: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A request's `options` over the checkpoint's `defaults`. A temperature of 0 is greedy."""
    merged = _TRANSFORMERS_DEFAULTS | {**defaults, **options}
    is_wanted = asks_for_sampling(options) or merged.get("do_sample", False)
    do_sample = is_wanted and merged.get("temperature", 1) >= _GREEDY_BELOW
    names = (name for name in SAMPLING_OPTIONS if name in merged and (do_sample or name not in _WARPERS))
    return {name: merged[name] for name in names} | {"do_sample": do_sample}


class Sampler:
    """A logits processor for one sequence. It samples too, so `generate` only has to take the highest score."""

    def __init__(self, options: Mapping[str, Any], constraint: GrammarProcessor | None) -> None:
        """`options` come from `sampling_options`. Without a `seed` it draws from torch's global generator."""
        self.options, self.constraint = options, constraint
        self.repetition = transformers.RepetitionPenaltyLogitsProcessor(float(options.get("repetition_penalty", 1)))
        self.presence, self.frequency = options.get("presence_penalty", 0), options.get("frequency_penalty", 0)
        self.warpers = transformers.LogitsProcessorList(
            make(options[name]) for name, (make, off) in _WARPERS.items() if options.get(name) not in (None, *off)
        )
        self.generator = torch.Generator().manual_seed(options["seed"] % 2**63) if "seed" in options else None

    def __call__(self, input_ids: Any, reply_ids: torch.Tensor, scores: Any) -> torch.Tensor:
        """Each argument is a batch of one. `reply_ids` is the end of `input_ids`."""
        if self.repetition.penalty != 1:
            scores = self.repetition(input_ids, scores)
        if self.presence or self.frequency:
            counts = reply_ids[0].bincount(minlength=scores.shape[1])
            scores = scores - self.frequency * counts - self.presence * (counts > 0)
        if self.constraint:
            scores = self.constraint(reply_ids, scores)
        if not self.options["do_sample"]:
            return scores
        probabilities = self.warpers(input_ids, scores).softmax(-1)
        token = torch.multinomial(probabilities.cpu() if self.generator else probabilities, 1, generator=self.generator)
        return torch.full_like(scores, -torch.inf).scatter(1, token.to(scores.device), 0)
