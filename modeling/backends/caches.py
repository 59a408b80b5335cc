"""Taking one sequence's cache out of that of a left-padded batch, and joining such caches into a new batch."""

from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from typing import Any

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

# Other layers, such as compressed or quantized ones, group their tokens in a way that depends on the padding.
_JOINABLE_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer)


def is_joinable(cache: Cache | None) -> bool:
    """Whether `split_cache` and `join_caches` know all that `cache` holds."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    return all(type(layer) in _JOINABLE_LAYERS and not getattr(layer, "record_past", False) for layer in cache.layers)


def split_cache(cache: Cache, index: int, padding: int) -> DynamicCache:
    """The cache of sequence `index`, without its `padding` tokens. Its keys and values are views of the batch's."""
    length = int(cache.get_seq_length()) - padding
    return _cache_of([_joined_layer([layer], length, slice(index, index + 1)) for layer in cache.layers])


def join_caches(caches: Sequence[Cache]) -> DynamicCache:
    """The cache of a left-padded batch. It empties `caches` as it goes, so that memory is not held twice."""
    length = max(int(cache.get_seq_length()) for cache in caches)
    layers = []
    while caches[0].layers:
        layers.append(_joined_layer([cache.layers.pop(0) for cache in caches], length, slice(None)))
    return _cache_of(layers)


def copy_cache(cache: DynamicCache) -> DynamicCache:
    """A copy in which no tensor is a view that keeps a larger one alive."""
    return deepcopy(cache, {id(tensor): tensor.clone() for tensor in _tensors(cache)})


def cache_bytes(cache: Cache) -> int:
    return sum(tensor.nbytes for tensor in _tensors(cache))


def _tensors(cache: Cache) -> Iterator[torch.Tensor]:
    for value in (value for layer in cache.layers for value in vars(layer).values()):
        yield from filter(torch.is_tensor, value.values() if isinstance(value, dict) else [value])


def _cache_of(layers: list[Any]) -> DynamicCache:
    cache = DynamicCache()
    cache.layers = layers
    return cache


def _joined_layer(layers: Sequence[Any], length: int, rows: slice) -> Any:
    """One layer with the `rows` of each of `layers`, whose sequences are cut or padded on the left to `length`."""
    joined = copy(layers[0])
    if isinstance(joined, LinearAttentionLayer):  # Its states have no axis for the tokens, and change in place.
        vars(joined).update({name: dict(value) for name, value in vars(joined).items() if isinstance(value, dict)})
        joined.cumulative_length_linear = joined.cumulative_length_linear.new_tensor(length)
        for name in ("conv_states", "recurrent_states"):
            states = getattr(joined, name)
            for key in (key for key, state in states.items() if state is not None):
                states[key] = torch.cat([getattr(layer, name)[key][rows] for layer in layers])
    elif joined.is_initialized:
        joined.keys = _aligned([layer.keys[rows] for layer in layers], length)
        joined.values = _aligned([layer.values[rows] for layer in layers], length)
        if joined.is_sliding:
            joined.cumulative_length = length
    return joined


def _aligned(tensors: Sequence[torch.Tensor], length: int) -> torch.Tensor:
    """The last `length` tokens of each (1, heads, tokens, size) as one batch. A sliding window holds fewer."""
    if len(tensors) == 1:
        return tensors[0][..., -length:, :]
    _, heads, _, size = tensors[0].shape
    joined = tensors[0].new_zeros(len(tensors), heads, max(tensor.shape[-2] for tensor in tensors), size)
    for row, tensor in zip(joined, tensors, strict=True):
        row[:, -tensor.shape[-2] :] = tensor[0]
    return joined
