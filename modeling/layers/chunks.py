"""How many tokens a module takes at a time, which bounds its memory on long inputs."""

from collections.abc import Iterator, Sequence

import torch

CHUNK_TOKENS = 16384
_CPU_SHARE = 8  # A CPU takes an eighth as many, since the system must map new pages for each larger tensor.


def chunk_tokens(device: torch.device) -> int:
    return CHUNK_TOKENS // _CPU_SHARE if device.type == "cpu" else CHUNK_TOKENS


def count_chunks(hidden: torch.Tensor, share: int) -> int:
    """The number of chunks for `hidden`, if each token takes `share` times the memory of an encoder's token."""
    return -(-hidden.shape[:-1].numel() // (chunk_tokens(hidden.device) // share))


def chunks(lengths: Sequence[int], device: torch.device) -> Iterator[tuple[slice, list[int]]]:
    """Runs of whole segments with at most `chunk_tokens` (or one segment): their place and their lengths."""
    limit, start, size = chunk_tokens(device), 0, 0
    run: list[int] = []
    for length in lengths:
        if run and size + length > limit:
            yield slice(start, start + size), run
            start, size, run = start + size, 0, []
        size += length
        run.append(length)
    yield slice(start, start + size), run


def concatenate(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
