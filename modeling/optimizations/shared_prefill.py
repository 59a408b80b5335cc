"""Running a prompt once and copying its cache, where `generate` has repeated it for beams or samples."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig

from ..core.causal_lm import MultimodalForCausalLM
from ..core.mixed_adapters import has_adapter_names
from .switches import is_on


class SharedPrefill(MultimodalForCausalLM):
    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        input_ids, settings, inputs, *others = args
        distinct, copies = _distinct_prompts(inputs | {"input_ids": input_ids}, settings)
        # PEFT's `adapter_names` has a name for each beam.
        if copies == 1 or not is_on(self, "shared_prefill") or has_adapter_names(self.base_model):
            return super()._prefill(*args, **kwargs)
        outputs = super()._prefill(distinct.pop("input_ids"), settings, distinct, *others, **kwargs)
        outputs.cache.batch_repeat_interleave(copies)
        outputs.logits = outputs.logits.repeat_interleave(copies, dim=0)
        return outputs


def _distinct_prompts(inputs: Mapping[str, Any], settings: GenerationConfig) -> tuple[dict[str, Any], int]:
    """`inputs` with each prompt once, and its number of copies. If they cannot be shared, `inputs` and 1."""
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
