"""LLaVA-OneVision's tower, and the vector that ends a row of features."""

from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedConfig, SiglipVisionConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ..layers.encoder import BlockRunner, Encoder, vit_blocks


class OneVisionEmbeddings(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, config.hidden_size, config.patch_size, stride=config.patch_size)
        self.position_embedding = nn.Embedding((config.image_size // config.patch_size) ** 2, config.hidden_size)

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        patches = self.patch_embedding(tiles).flatten(2).mT
        positions = self.position_embedding(torch.arange(patches.shape[1], device=patches.device))
        return patches + positions.to(patches.device)


class OneVisionTower(Encoder):
    config_class = SiglipVisionConfig

    def __init__(self, config: PreTrainedConfig, feature_layer: int | Sequence[int]) -> None:
        super().__init__(config)
        states = range(config.num_hidden_layers + 1)  # The embeddings, then each block's output.
        self.taps = [states[index] for index in ([feature_layer] if isinstance(feature_layer, int) else feature_layer)]
        self.embeddings = OneVisionEmbeddings(config)
        self.encoder = nn.ModuleDict({"layers": vit_blocks(config, config.num_hidden_layers)})
        # Unused, but part of the official checkpoints.
        self.post_layernorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.post_init()

    def used_blocks(self) -> list[nn.Module]:
        return list(self.encoder["layers"].children())[: max(self.taps)]

    def forward(self, tiles: torch.Tensor, **flags: bool) -> BaseModelOutputWithPooling:
        """(tiles, 3, size, size) to (tiles, patches, width)."""
        runner = BlockRunner(self.embeddings(tiles.to(self.dtype)), **flags)
        tapped = {0: runner.hidden} if 0 in self.taps else {}
        for depth, block in enumerate(self.used_blocks(), start=1):
            runner.run(block)
            if depth in self.taps:
                tapped[depth] = runner.hidden
        return runner.output(torch.cat([tapped[depth].to(runner.hidden.device) for depth in self.taps], dim=-1))


class OneVisionNewline(nn.Module):
    """As a module, the vector is loaded on demand when offloaded."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """(rows, columns, width) to (rows * (columns + 1), width)."""
        return torch.cat([rows, self.weight.to(rows.dtype).expand(len(rows), 1, -1)], dim=1).flatten(0, 1)
