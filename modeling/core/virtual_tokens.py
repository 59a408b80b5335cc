"""Prompt tuning and p-tuning: PEFT puts embeddings before the prompt, and does not lengthen our other inputs."""

from typing import Any

import torch
from torch import nn

from ...utils.errors import InputError

# PEFT drops `position_ids`, so `generate` sends those of a prompt with media under this name too.
SPAN_POSITIONS = "span_position_ids"


def after_virtual_tokens(
    embeddings: torch.Tensor | None,
    token_types: torch.Tensor | None,
    position_ids: torch.Tensor | None,
    inputs: dict[str, Any],
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The token types and positions for `embeddings`, if those are longer than the prompt."""
    positions = inputs.pop(SPAN_POSITIONS, None)
    if embeddings is None or token_types is None or (count := embeddings.shape[1] - token_types.shape[1]) <= 0:
        return token_types, position_ids
    moved = nn.functional.pad(token_types, (count, 0))
    for token_type in moved.unique().tolist():
        placeholders = embeddings[moved.to(embeddings.device) == token_type]
        if token_type and (placeholders != placeholders[0]).any():
            return token_types, position_ids  # The extra embeddings are not in front. The shape check reports that.
    if inputs["attention_mask"] is None and inputs["cache"] is None:
        raise InputError(
            "prompt tuning cannot keep packed examples apart. Turn packing off, and pass `attention_mask`."
        )
    if positions is not None:
        front = torch.arange(count, device=positions.device).expand(*positions.shape[:-1], -1)
        position_ids = torch.cat([front, positions + count], dim=-1)
    return moved, position_ids
