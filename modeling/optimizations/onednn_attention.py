"""Attention in bfloat16 as oneDNN's matmuls, on a CPU by AMD that has instructions for it.

torch's fused attention multiplies with MKL, which is five times slower there, and then takes half of a tower's time.
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..layers.chunks import concatenate
from ..layers.packing import ExampleMask
from . import onednn_matmul, widened_matmul
from .switches import is_on

_FEWEST_QUERIES = 128  # With fewer, the overhead of the calls outweighs the gain.
_BLOCK = 128  # The queries whose scores are held at a time.
# The scores are rounded to bfloat16, as in eager attention, which is too coarse for larger ones. Some layers have them.
_LARGEST_SCORE = 64
_SAMPLED_QUERIES = 16


def is_faster() -> bool:
    return onednn_matmul.is_faster() and torch.bfloat16 not in widened_matmul.emulated_dtypes()


def takes_attention(module: nn.Module, states: tuple[torch.Tensor, ...], mask: torch.Tensor | None) -> bool:
    """Whether `onednn_attention` is right for the query, key and value in `states`, and faster than torch's."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    if not all(type(tensor) is torch.Tensor and tensor.is_cpu and tensor.dtype == torch.bfloat16 for tensor in states):
        return False
    if any(tensor.ndim != 4 or len(tensor) != len(states[0]) for tensor in states):
        return False
    (batch, _, queries, _), keys = states[0].shape, states[1].shape[2]
    fits = mask is None or isinstance(mask, ExampleMask)
    fits = fits or (mask is not None and mask.dtype == torch.bool and mask.shape == (batch, 1, queries, keys))
    return fits and queries >= _FEWEST_QUERIES and is_on(module, "onednn_attention") and is_faster()


def onednn_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scaling: float,
    is_causal: bool,
) -> torch.Tensor:
    """(batch, heads, tokens, head size) to (batch, tokens, heads, head size), as transformers' attention functions do.

    A mask replaces `is_causal`. Several query heads may share a key head.
    """
    if isinstance(mask, ExampleMask):
        examples = zip(*(states.split(mask.flatten().tolist(), dim=2) for states in (query, key, value)), strict=True)
        return torch.cat([onednn_attention(q, k, v, None, scaling, is_causal=True) for q, k, v in examples], dim=1)
    sequences = zip(query, key, value, [None] * len(query) if mask is None else mask[:, 0], strict=True)
    return torch.stack([_attend(*sequence, scaling, is_causal and mask is None) for sequence in sequences])


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scaling: float,
    is_causal: bool,
) -> torch.Tensor:
    """One sequence, a block of queries at a time. The backward pass computes each block's scores again."""
    key, value = key.contiguous(), value.contiguous()
    if _has_large_scores(query, key, scaling):
        output = nn.functional.scaled_dot_product_attention(
            query[None], key[None], value[None], mask, is_causal=is_causal, scale=scaling, enable_gqa=True
        )
        return output[0].transpose(0, 1)
    needs_graph = torch.is_grad_enabled() and any(states.requires_grad for states in (query, key, value))
    outputs = []
    for index, block in enumerate((query * scaling).split(_BLOCK, dim=1)):
        start, end = index * _BLOCK, index * _BLOCK + block.shape[1]
        allowed = None if mask is None else mask[start:end]
        # Keys that no query of the block sees are left out.
        seen = end if is_causal else key.shape[1] if allowed is None else _count_seen(allowed)
        inputs = block, key[:, :seen], value[:, :seen], allowed, start if is_causal else None
        if needs_graph:
            outputs.append(checkpoint(_attend_block, *inputs, use_reentrant=False, preserve_rng_state=False))
        else:
            outputs.append(_attend_block(*inputs))
    return concatenate(outputs)


def _attend_block(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, allowed: torch.Tensor | None, position: int | None
) -> torch.Tensor:
    """With `position`, which is the first query's, the block is causal."""
    (heads, queries, _), keys = query.shape, key.shape[1]
    scores = torch.bmm(_by_key_head(query, key), key.mT)
    lowest = torch.finfo(scores.dtype).min  # Unlike -inf, it gives no NaN for a query of padding that sees nothing.
    # A hidden key has no weight, and so no gradient, whether or not the graph records this step.
    by_head = scores.detach().view(heads, queries, keys)
    if allowed is not None:
        by_head += scores.new_zeros(queries, keys).masked_fill_(~allowed[:, :keys], lowest)
    if position is not None:
        by_head[..., position:] += scores.new_full((queries, keys), lowest)[:, position:].triu(1)
    return torch.bmm(scores.softmax(-1), value).view(heads, queries, -1).transpose(0, 1)


def _by_key_head(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """The queries of all heads that share a key head, as the rows of one matrix."""
    return query.reshape(len(key), -1, query.shape[-1])


def _count_seen(allowed: torch.Tensor) -> int:
    """The number of keys up to the last one that any query sees."""
    return allowed.shape[1] - int(allowed.any(0).flip(0).byte().argmax())


@torch.no_grad()
def _has_large_scores(query: torch.Tensor, key: torch.Tensor, scaling: float) -> bool:
    sample = query[:, :: max(query.shape[1] // _SAMPLED_QUERIES, 1)]
    return bool(torch.bmm(_by_key_head(sample, key), key.mT).amax(-1).abs().max() * scaling > _LARGEST_SCORE)
