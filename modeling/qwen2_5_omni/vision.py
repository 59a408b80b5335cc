"""Qwen2.5-Omni's vision tower. It attends within windows, which are segments of the shared block."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from ..layers.encoder import BlockRunner, Encoder, EncoderBlock, GatedMlp, SelfAttention


class OmniMerger(nn.Module):
    """Joins each cell, a square of neighbouring patches, into one token."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.width = width = config.hidden_size * config.spatial_merge_size**2
        self.ln_q = LlamaRMSNorm(config.hidden_size)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, config.out_hidden_size))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.mlp(self.ln_q(hidden).view(-1, self.width))


class OmniVisionTower(Encoder):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.patch_shape = (config.temporal_patch_size, config.patch_size, config.patch_size)
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv3d(3, width, self.patch_shape, self.patch_shape, bias=False)})
        self.blocks = nn.ModuleList(
            EncoderBlock(
                SelfAttention(config),
                GatedMlp(width, config.intermediate_size, config.hidden_act),
                lambda: LlamaRMSNorm(width),
            )
            for _ in range(config.depth)
        )
        self.merger = OmniMerger(config)
        self.post_init()

    def forward(
        self, patches: torch.Tensor, frames: Sequence[tuple[int, int]], **flags: bool
    ) -> BaseModelOutputWithPooling:
        """The patches' states, window by window, and in `pooler_output` the tokens in reading order.

        `patches` is (patches, values), cell by cell. `frames` has each frame's rows and columns of patches.
        """
        cell = self.config.spatial_merge_size**2
        layouts = {frame: self._lay_out(*frame) for frame in set(frames)}
        orders, windows, done = [], [], 0
        for frame in frames:
            orders.append(layouts[frame][0] + done)
            windows += layouts[frame][1]
            done += len(orders[-1])
        order = torch.cat(orders).to(patches.device)
        angles = self._angles(torch.cat([layouts[frame][2] for frame in frames]).to(patches.device))

        patches = patches.unflatten(0, (-1, cell))[order].view(-1, 3, *self.patch_shape)
        runner = BlockRunner(self.patch_embed["proj"](patches.to(self.dtype)).flatten(1), **flags)
        for index, block in enumerate(self.blocks):
            lengths = list(map(math.prod, frames)) if index in self.config.fullatt_block_indexes else windows
            runner.run(block, lengths, angles)
        tokens = self.merger(runner.hidden)
        return runner.output(runner.hidden, tokens[order.argsort().to(tokens.device)])

    def _lay_out(self, rows: int, columns: int) -> tuple[torch.Tensor, list[int], torch.Tensor]:
        """A frame's cells ordered by window, the windows' lengths in patches, and each patch's (row, column)."""
        side = self.config.spatial_merge_size
        span = self.config.window_size // self.config.patch_size // side
        cells = torch.cartesian_prod(torch.arange(rows // side), torch.arange(columns // side))
        window = cells[:, 0] // span * columns + cells[:, 1] // span
        # Windows of one size come together, so that they run as one batch.
        key, order = (torch.bincount(window)[window] * rows * columns + window).sort(stable=True)
        within = torch.cartesian_prod(torch.arange(side), torch.arange(side))
        places = (side * cells[order, None] + within).flatten(0, 1)
        return order, (key.unique_consecutive(return_counts=True)[1] * side**2).tolist(), places

    def _angles(self, places: torch.Tensor) -> torch.Tensor:
        half = self.config.hidden_size // self.config.num_heads // 2
        exponents = torch.arange(0, half, 2, dtype=torch.float32, device=places.device) / half
        return (places[..., None] * (1 / self.config.rope_parameters["rope_theta"] ** exponents)).flatten(1)
