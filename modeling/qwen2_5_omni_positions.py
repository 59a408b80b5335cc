"""Qwen2.5-Omni's positions on the axes of time, rows and columns, and the Qwen2 decoder that takes them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import Cache, DynamicCache, Qwen2Model
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from ..configs.base import TOKEN_TYPES
from ..configs.errors import InputError

_IMAGE, _VIDEO, _AUDIO = (TOKEN_TYPES[modality] for modality in ("image", "video", "audio"))
# The attribute of a cache that holds, for each cached token, the position of the text that may follow it.
_RECORD = "next_positions"


def grid_positions(times: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """(tokens, 3) for a picture or video that starts at position 0."""
    return torch.cartesian_prod(times.cpu(), torch.arange(rows), torch.arange(columns))


def row_positions(token_types: torch.Tensor, start: int, grids: dict[int, Iterator[torch.Tensor]]) -> torch.Tensor:
    """(tokens, 3) for one row without padding. `grids` gives the `grid_positions` of each type's next item.

    Each run starts one past the largest position of the token before it. Sound right next to a video's frames is
    that video's: both count from the same start, and the two markers on either side share one position.
    """
    positions = torch.empty(len(token_types), 3, dtype=torch.long)
    index = 0
    while index < len(token_types):
        rest, kind = token_types[index:], int(token_types[index])
        if kind not in (_IMAGE, _VIDEO):
            length = _leading((rest != _IMAGE) & (rest != _VIDEO))
            positions[index : index + length] = start + torch.arange(length)[:, None]
        else:
            grid = next(grids[kind], None)
            run = rest[: _leading((rest == kind) | ((rest == _AUDIO) & (kind == _VIDEO)))]
            sound = run == _AUDIO
            length = len(run) if sound.any() or grid is None else len(grid)
            if grid is None or (run[:length] == kind).sum() != len(grid):
                raise InputError(
                    "the placeholders do not fit `image_grid_thw` and `video_grid_thw`, from which positions follow. "
                    "Pass those with precomputed features too, and each picture or video within one call."
                )
            if not sound.any():
                positions[index : index + length] = start + grid
            else:
                start -= 1
                positions[max(index - 1, 0) : index] -= 1
                block = positions[index : index + length]
                block[~sound], block[sound] = start + grid, start + torch.arange(int(sound.sum()))[:, None]
                closing = positions[index + length : index + length + 2]
                closing[:] = block[-1].max() + 1
                length += len(closing)
        index += length
        start = int(positions[index - 1].max()) + 1
    return positions


def _leading(flags: torch.Tensor) -> int:
    return int(flags.long().cumprod(0).sum())


def next_positions(cache: Cache, rows: int) -> torch.Tensor | None:
    """For each row, the position after what `cache` holds, if it has a record of that."""
    record, length = getattr(cache, _RECORD, None), int(cache.get_seq_length())
    if record is None or length == 0:
        return None
    if rows % len(record):
        raise InputError(f"the cache was filled with {len(record)} rows, but the call has {rows}. Pass `position_ids`.")
    known = min(length, record.shape[1])  # The cache may have been cropped, or extended by compiled steps of text.
    return (record[:, known - 1] + length - known).repeat_interleave(rows // len(record))


def _record(cache: Cache, positions: torch.Tensor) -> None:
    new = positions.amax(0) + 1
    before = int(cache.get_seq_length()) - new.shape[1]
    old = getattr(cache, _RECORD, None)
    old = new[:, :0] if old is None or len(new) % len(old) else old.repeat_interleave(len(new) // len(old), dim=0)
    gap = new[:, :1] - torch.arange(max(before - old.shape[1], 0), 0, -1, device=new.device)
    setattr(cache, _RECORD, torch.cat([old[:, :before], gap, new], dim=1))


class ThreeAxisRotary(nn.Module):
    """Qwen2's rotary frequencies, shared out among the three axes in contiguous runs."""

    def __init__(self, rotary: nn.Module, sections: list[int]) -> None:
        super().__init__()
        self.rotary, self.sections = rotary, sections

    def forward(self, hidden: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tables = self.rotary(hidden, positions.flatten(0, 1))
        runs = (table.unflatten(0, (3, -1)).split(2 * self.sections, dim=-1) for table in tables)
        return tuple(torch.cat([run[index % 3] for index, run in enumerate(own)], dim=-1) for own in runs)


class OmniDecoder(Qwen2Model):
    """Qwen2's layers. Its own `forward` would take falling positions, as in a video, for packed samples."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.rotary_emb: nn.Module = ThreeAxisRotary(self.rotary_emb, list(config.rope_parameters["mrope_section"]))

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        inputs_embeds: torch.Tensor,
        position_ids: torch.Tensor,
        attention_mask: Any = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """`position_ids` is (3, batch, length), or (batch, length) for the same on all axes.

        As in transformers, a fourth axis before the three counts the tokens, and so shows where samples begin.
        """
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        axes = position_ids[None] if position_ids.ndim == 2 else position_ids
        sequential = None if len(axes) == 3 else axes[0]
        positions = axes[-3:].expand(3, len(inputs_embeds), -1)
        if not isinstance(attention_mask, dict):
            makers = {"full_attention": create_causal_mask, "sliding_attention": create_sliding_window_causal_mask}
            inputs = {"inputs_embeds": inputs_embeds, "attention_mask": attention_mask, "position_ids": sequential}
            attention_mask = {
                kind: makers[kind](self.config, cache=cache, **inputs) for kind in set(self.config.layer_types)
            }

        hidden, rotary = inputs_embeds, self.rotary_emb(inputs_embeds, positions)
        for layer, kind in zip(self.layers, self.config.layer_types, strict=True):
            hidden = layer(
                hidden,
                attention_mask=attention_mask[kind],
                position_embeddings=rotary,
                position_ids=sequential,
                cache=cache,
                use_cache=use_cache,
                **kwargs,
            )
        if cache is not None and not torch.compiler.is_compiling():
            _record(cache, positions)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden), cache=cache if use_cache else None)
