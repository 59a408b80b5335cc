"""Qwen2's decoder, for positions on three axes."""

from typing import Any

import torch
from torch import nn
from transformers import Cache, DynamicCache, Qwen2Model
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from ...utils.errors import InputError
from ..layers.packing import AttentionMask

# The attribute of a cache that holds, for each cached token, the position of the text that may follow it.
_RECORD = "next_positions"


def next_positions(cache: Cache, batch_size: int) -> torch.Tensor | None:
    """For each sequence, the position after what `cache` holds, if it has a record of that."""
    record, length = getattr(cache, _RECORD, None), int(cache.get_seq_length())
    if record is None or length == 0:
        return None
    if batch_size % len(record):
        raise InputError(f"the cache holds {len(record)} sequences, and the call {batch_size}. Pass `position_ids`.")
    known = min(length, record.shape[1])  # The cache may have been cropped, or extended by compiled steps of text.
    return (record[:, known - 1] + length - known).repeat_interleave(batch_size // len(record))


def _record(cache: Cache, positions: torch.Tensor) -> None:
    new = positions.amax(0) + 1
    before = int(cache.get_seq_length()) - new.shape[1]
    old = getattr(cache, _RECORD, None)
    old = new[:, :0] if old is None or len(new) % len(old) else old.repeat_interleave(len(new) // len(old), dim=0)
    gap = new[:, :1] - torch.arange(max(before - old.shape[1], 0), 0, -1, device=new.device)
    setattr(cache, _RECORD, torch.cat([old[:, :before], gap, new], dim=1))


def _on_three_axes(positions: torch.Tensor, batch_size: int) -> torch.Tensor:
    return (positions[None] if positions.ndim == 2 else positions[-3:]).expand(3, batch_size, -1)


class ThreeAxisRotary(nn.Module):
    """Qwen2's rotary frequencies, shared out among the three axes in contiguous runs."""

    def __init__(self, rotary: nn.Module, sections: list[int]) -> None:
        super().__init__()
        self.rotary, self.sections = rotary, sections

    def forward(self, hidden: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tables = self.rotary(hidden, _on_three_axes(positions, len(hidden)).flatten(0, 1))
        runs = (table.unflatten(0, (3, -1)).split(2 * self.sections, dim=-1) for table in tables)
        return tuple(torch.cat([run[index % 3] for index, run in enumerate(table_runs)], dim=-1) for table_runs in runs)


class OmniDecoder(Qwen2Model):
    """Qwen2's layers. Its own `forward` would take falling positions, as in a video, for packed examples."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.rotary_emb: Any = ThreeAxisRotary(self.rotary_emb, list(config.rope_parameters["mrope_section"]))

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: AttentionMask = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """`position_ids` is (3, batch, length), or (batch, length) for the same on all axes.

        As in transformers, a fourth axis before the three counts the tokens, and so shows where examples begin.
        """
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        if inputs_embeds is None:
            inputs_embeds = self.embed_tokens(input_ids)
        if position_ids is None:
            cached = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(inputs_embeds.shape[1], device=inputs_embeds.device)[None] + cached
        axes = position_ids[None] if position_ids.ndim == 2 else position_ids
        sequential = None if len(axes) == 3 else axes[0]
        positions = _on_three_axes(axes, len(inputs_embeds))
        kinds = self.config.layer_types or []
        if not isinstance(attention_mask, dict):
            makers = {"full_attention": create_causal_mask, "sliding_attention": create_sliding_window_causal_mask}
            inputs = {"inputs_embeds": inputs_embeds, "attention_mask": attention_mask, "position_ids": sequential}
            attention_mask = {kind: makers[kind](self.config, cache=cache, **inputs) for kind in set(kinds)}

        hidden = inputs_embeds
        kwargs |= {"position_embeddings": self.rotary_emb(hidden, positions), "position_ids": sequential}
        for layer, kind in zip(self.layers, kinds, strict=True):
            hidden = layer(hidden, attention_mask=attention_mask[kind], cache=cache, use_cache=use_cache, **kwargs)
        if (
            isinstance(cache, Cache) and not torch.compiler.is_compiling()
        ):  # The cache of `generate_batch` is no `Cache`.
            _record(cache, positions)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden), cache=cache if use_cache else None)
