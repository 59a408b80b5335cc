"""MiniCPM-V's towers, which see each view alone."""

from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedConfig, SiglipVisionConfig
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...configs.minicpm_v import View
from ..layers.encoder import Encoder, vit_blocks


class ResizedPositions(nn.Module):
    """A square table of positions, resized to each view's grid."""

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.side = side
        self.weight = nn.Parameter(torch.empty(1, side * side, width))

    def forward(self, hidden: torch.Tensor, views: Sequence[View]) -> torch.Tensor:
        table = self.weight.float().unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2)
        resized = {
            grid: nn.functional.interpolate(table, grid, mode="bicubic", antialias=True)[0].flatten(1).T
            for grid in {(view.rows, view.columns) for view in views}
        }
        return hidden + torch.cat([resized[view.rows, view.columns] for view in views]).to(hidden.dtype)


class ViewTower(Encoder):
    config_class = SiglipVisionConfig

    def layout_key(self, layout: View) -> tuple[int, int, int]:
        return layout.rows, layout.columns, layout.padded_length


class TimmTower(ViewTower):
    """The tower of 2.0."""

    def __init__(self, config: PreTrainedConfig, depth: int) -> None:
        super().__init__(config)
        self.patch_embed = nn.Conv2d(3, config.hidden_size, config.patch_size, stride=config.patch_size)
        self.pos_embed = ResizedPositions(config.image_size // config.patch_size, config.hidden_size)
        self.blocks = vit_blocks(config, depth, fused_qkv=True)
        self.norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, ResizedPositions):
            init.normal_(module.weight, std=0.02)

    def forward(self, patches: torch.Tensor, views: Sequence[View], **flags: bool) -> BaseModelOutputWithPooling:
        """(patches, 3, size, size) to (patches, width)."""
        hidden = self.pos_embed(self.patch_embed(patches.to(self.dtype)).flatten(1), views)
        runner = self.run_blocks(hidden, [view.length for view in views], **flags)
        return runner.output(self.norm(runner.hidden))


def buckets(count: int, side: int) -> torch.Tensor:
    """The table row, of `side`, for each of `count` evenly spaced patches.

    This is `side * index // count` except at ties, where the trained models follow this float32 rounding on a CPU.
    """
    step = float(torch.tensor(1 / count, dtype=torch.float32))
    coordinates = torch.arange(0, 1 - 1e-6, step, dtype=torch.float32, device="cpu")[:count]
    boundaries = (torch.arange(1, side, dtype=torch.float64, device="cpu") / side).float()
    return torch.bucketize(coordinates, boundaries, right=True)


class BucketEmbeddings(nn.Module):
    """Patches with the nearest positions of a square table."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.side = config.image_size // config.patch_size
        self.patch_embedding = nn.Conv2d(3, config.hidden_size, config.patch_size, stride=config.patch_size)
        self.position_embedding = nn.Embedding(self.side**2, config.hidden_size)

    def forward(self, patches: torch.Tensor, grids: Sequence[tuple[int, int]]) -> torch.Tensor:
        hidden = self.patch_embedding(patches).flatten(1)
        side = self.side
        ids = {grid: side * buckets(grid[0], side)[:, None] + buckets(grid[1], side) for grid in set(grids)}
        positions = self.position_embedding(torch.cat([ids[grid].flatten() for grid in grids]).to(hidden.device))
        return hidden + positions.to(hidden.device)


class BucketTower(ViewTower):
    """The tower from 2.5 on.

    2.5 was released with two oddities, which `as_strip` and `padded` keep: a view is one row of patches, and the zeros
    that pad it take part in attention.
    """

    def __init__(self, config: PreTrainedConfig, depth: int, as_strip: bool, padded: bool) -> None:
        super().__init__(config)
        self.as_strip, self.padded = as_strip, padded
        self.embeddings = BucketEmbeddings(config)
        # Not `layers`, which the pattern for the decoder's adapters in the authors' scripts would match.
        self.encoder = nn.ModuleDict({"blocks": vit_blocks(config, depth)})
        self.post_layernorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.post_init()

    def forward(self, patches: torch.Tensor, views: Sequence[View], **flags: bool) -> BaseModelOutputWithPooling:
        """(patches, 3, size, size) to (patches, width)."""
        lengths = [view.padded_length if self.padded else view.length for view in views]
        if self.padded:
            real = torch.cat([torch.arange(view.padded_length) < view.length for view in views]).to(patches.device)
            patches = patches.new_zeros(len(real), *patches.shape[1:]).index_put((real,), patches)
        grids = [(1, length) for length in lengths] if self.as_strip else [(view.rows, view.columns) for view in views]
        runner = self.run_blocks(self.embeddings(patches.to(self.dtype), grids), lengths, **flags)
        hidden = runner.hidden[real.to(runner.hidden.device)] if self.padded else runner.hidden
        return runner.output(self.post_layernorm(hidden))
