"""The options with which `generate` changes the logits before a caller's logits processors see them.

A confidence needs the model's own logits. So the common options become processors that run after those are kept, and
with any other a forward pass over the finished reply gives them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

# With the value that turns each off. The first four make `generate` choose the tokens itself.
_NEED_FORWARD_PASS = {
    "num_beams": 1,
    "assistant_model": None,
    "prompt_lookup_num_tokens": 0,
    "watermarking_config": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "prefix_allowed_tokens_fn": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
}
# A caller who passes one of these wants a say in which choice is the reply, or wants to see its tokens come.
STEERING = (
    "logits_processor",
    "sequence_bias",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "prefix_allowed_tokens_fn",
    "guidance_scale",
    "streamer",
)

Setting = Callable[[str], Any]
Processor = Callable[..., torch.Tensor]


def needs_forward_pass(setting: Setting) -> bool:
    """`setting` gives the value that `generate` would use for an option."""
    return any(setting(name) not in (None, off) for name, off in _NEED_FORWARD_PASS.items())


def as_processors(
    setting: Setting, starts: Sequence[int], stop_ids: Sequence[int], device: torch.device
) -> dict[str, Processor]:
    """The processor for each common option that is set, in the order of `generate`.

    `starts` has the position at which each sequence's reply begins. They differ if some replies are under way.
    """
    stops = list(stop_ids)
    makers: dict[str, Callable[[Any], Processor]] = {
        "sequence_bias": transformers.SequenceBiasLogitsProcessor,
        "no_repeat_ngram_size": transformers.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda ids: transformers.NoBadWordsLogitsProcessor(ids, stops or None),
        "min_new_tokens": lambda count: _for_each_sequence(
            [transformers.MinNewTokensLengthLogitsProcessor(start, count, stops, str(device)) for start in starts]
        ),
        "suppress_tokens": lambda ids: transformers.SuppressTokensLogitsProcessor(ids, str(device)),
        "begin_suppress_tokens": lambda ids: _for_each_sequence(
            [transformers.SuppressTokensAtBeginLogitsProcessor(ids, start, str(device)) for start in starts]
        ),
    }
    if not stops:  # Then no reply can end early.
        del makers["min_new_tokens"]
    return {name: make(value) for name, make in makers.items() if (value := setting(name))}


def _for_each_sequence(processors: Sequence[Processor]) -> Processor:
    def process(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rows = zip(processors, input_ids.split(1), scores.split(1), strict=True)
        return torch.cat([processor(ids, row) for processor, ids, row in rows])

    return process
