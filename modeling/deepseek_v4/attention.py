"""SDPA for attention with sinks. transformers' own SDPA function would drop the sinks in silence."""

from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from ...utils.errors import InputError

SDPA_WITH_SINKS = "sdpa_with_sinks"
_EXTRA_CHANNELS = 8  # One is needed. Fused kernels want a multiple of 8.


def sdpa_with_sinks(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    s_aux: torch.Tensor,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Attention over one vector per token, which is key and value for all heads. `s_aux` has each head's sink.

    The sink becomes a key that every query sees. It is 1 in a channel of its own, where the query holds the sink's
    logit, so the mask needs no axis for the heads and that key adds nothing to the other channels of the output.
    """
    batch, heads, length, width = query.shape
    logits = (s_aux / kwargs["scaling"])[:, None, None].to(query.dtype).expand(batch, heads, length, 1)
    query = nn.functional.pad(torch.cat([query, logits], dim=-1), (0, _EXTRA_CHANNELS - 1))
    vectors = nn.functional.pad(key, (0, _EXTRA_CHANNELS, 0, 1))
    vectors[..., -1, width] = 1
    mask = nn.functional.pad(attention_mask, (0, 1)).to(query.dtype)

    # In a decoding step the heads become the rows of one query, so that the cache is read once for all of them.
    rows = query.transpose(1, 2) if length == 1 else query
    vectors = vectors.expand(-1, rows.shape[1], -1, -1)
    options = {"dropout_p": kwargs["dropout"], "scale": kwargs["scaling"]}
    output = nn.functional.scaled_dot_product_attention(rows, vectors, vectors, mask, **options)
    return (output if length == 1 else output.transpose(1, 2))[..., :width].contiguous(), None


AttentionInterface.register(SDPA_WITH_SINKS, sdpa_with_sinks)
# The decoder joins masks by concatenating additive ones.
AttentionMaskInterface.register(SDPA_WITH_SINKS, AttentionMaskInterface()["eager"])


class AttentionWithSinks:
    """For every model class that shares the decoder's config: which kernels it accepts."""

    _supports_sdpa = True
    _supports_flash_attn = _supports_flex_attn = False

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True  # transformers would search the class's own file for the experts.

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if attn_implementation not in (None, "eager", "sdpa"):
            raise InputError(
                f'Specified `attn_implementation="{attn_implementation}"` is not supported. DeepSeek-V4 needs '
                "attention sinks and a mask of its own for each query. Use 'sdpa' or 'eager'."
            )
        return attn_implementation or "sdpa"
