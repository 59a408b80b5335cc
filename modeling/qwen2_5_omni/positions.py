"""Qwen2.5-Omni's positions on the axes of time, rows and columns."""

from collections.abc import Iterator

import torch

from ...configs.base import TOKEN_TYPES
from ...utils.errors import InputError

_IMAGE, _VIDEO, _AUDIO = (TOKEN_TYPES[modality] for modality in ("image", "video", "audio"))
MISSING_GRIDS = (
    "the placeholders do not fit `image_grid_thw` and `video_grid_thw`, from which positions follow. "
    "Pass those with precomputed features too, and each image or video within one call."
)


def grid_positions(times: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """(tokens, 3) for an image or video that starts at position 0."""
    return torch.cartesian_prod(times.cpu(), torch.arange(rows), torch.arange(columns))


def sequence_positions(token_types: torch.Tensor, start: int, grids: dict[int, Iterator[torch.Tensor]]) -> torch.Tensor:
    """(tokens, 3) for one sequence without padding. `grids` gives the `grid_positions` of each type's next item.

    Each run starts one past the largest position of the token before it. Audio right next to a video's frames is
    that video's: both count from the same start, and the two markers on either side share one position.
    """
    positions = torch.empty(len(token_types), 3, dtype=torch.long)
    index = 0
    while index < len(token_types):
        remaining, kind = token_types[index:], int(token_types[index])
        if kind not in (_IMAGE, _VIDEO):
            length = _leading((remaining != _IMAGE) & (remaining != _VIDEO))
            positions[index : index + length] = start + torch.arange(length)[:, None]
        else:
            grid = next(grids[kind], None)
            run = remaining[: _leading((remaining == kind) | ((remaining == _AUDIO) & (kind == _VIDEO)))]
            audio = run == _AUDIO
            length = len(run) if audio.any() or grid is None else len(grid)
            if grid is None or (run[:length] == kind).sum() != len(grid):
                raise InputError(MISSING_GRIDS)
            if not audio.any():
                positions[index : index + length] = start + grid
            else:
                start -= 1
                positions[max(index - 1, 0) : index] -= 1
                block = positions[index : index + length]
                block[~audio], block[audio] = start + grid, start + torch.arange(int(audio.sum()))[:, None]
                closing = positions[index + length : index + length + 2]
                closing[:] = block[-1].max() + 1
                length += len(closing)
        index += length
        start = int(positions[index - 1].max()) + 1
    return positions


def _leading(flags: torch.Tensor) -> int:
    return int(flags.long().cumprod(0).sum())
