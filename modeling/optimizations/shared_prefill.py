"""Running a prompt once and copying its cache, where `generate` has repeated it for beams or samples."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig


def distinct_prompts(inputs: Mapping[str, Any], settings: GenerationConfig) -> tuple[dict[str, Any], int]:
    """`inputs` with each prompt once, and the copies that it had. Where that would not do, they stay, with 1."""
    copies, cache = max(settings.num_beams or 1, settings.num_return_sequences or 1), inputs.get("cache")
    is_empty = type(cache) is DynamicCache and not cache.offloading and cache.get_seq_length() == 0
    distinct = dict(inputs)
    if copies == 1 or not is_empty or settings.output_attentions or settings.output_hidden_states:
        return distinct, 1
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            axis = 1 if name == "position_ids" and value.ndim == 3 else 0
            distinct[name] = value.movedim(axis, 0)[::copies].movedim(0, axis)
            if not distinct[name].repeat_interleave(copies, dim=axis).equal(value):
                return dict(inputs), 1
    return distinct, copies
