"""Packing a padded batch of which only the loss is wanted, so that its padding does not run."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..core.causal_lm import MultimodalForCausalLM
from ..core.prompts import IGNORE
from ..layers.packing import attends_per_example, is_padding_mask, pack
from ..layers.tracing import is_traced
from .switches import is_on

_LEAST_PADDING = 1 / 16  # Below this share, attending to each example alone costs about what it saves.
_PER_TOKEN = ("input_ids", "inputs_embeds", "mm_token_type_ids")


class AutoPacking(MultimodalForCausalLM):
    def inputs_for_loss(self, inputs: dict[str, Any], targets: torch.Tensor) -> tuple[dict[str, Any], torch.Tensor]:
        if not (is_on(self, "auto_packing") and _should_pack(self.config, inputs, targets != IGNORE)):
            return inputs, targets
        packed = pack(inputs["attention_mask"], {name: inputs[name] for name in _PER_TOKEN} | {"targets": targets})
        targets = packed.pop("targets")
        return inputs | packed | {"attention_mask": None}, targets


def _should_pack(config: PreTrainedConfig, inputs: Mapping[str, Any], labelled: torch.Tensor) -> bool:
    """Whether packing the backbone's `inputs` saves time and leaves the `labelled` positions' states unchanged."""
    mask, text_config = inputs["attention_mask"], config.get_text_config()
    records = ("output_hidden_states", "output_attentions")
    if any(inputs.get(name, getattr(section, name)) for name in records for section in (config, text_config)):
        return False
    if inputs["use_cache"] is not False or inputs["cache"] is not None or inputs["position_ids"] is not None:
        return False
    if is_traced(labelled) or not is_padding_mask(mask) or not attends_per_example(text_config):
        return False
    if any(value is not None and value.shape[:2] != labelled.shape for value in (mask, *map(inputs.get, _PER_TOKEN))):
        return False
    padding = mask.to(labelled.device) == 0
    is_needed = (padding & labelled).any() or padding.all(1).any()
    return bool(padding.float().mean() >= _LEAST_PADDING and not is_needed)
