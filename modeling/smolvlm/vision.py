"""SmolVLM's tower and connector."""

import math
from functools import partial

import torch
from torch import nn
from transformers import Idefics3VisionConfig, PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...configs.smolvlm import SmolConfig
from ..layers.encoder import Encoder, join_patches, vit_blocks


class SmolVLMEmbeddings(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.side = config.image_size // config.patch_size
        self.patch_embedding = nn.Conv2d(3, config.hidden_size, config.patch_size, stride=config.patch_size)
        self.position_embedding = nn.Embedding(self.side**2, config.hidden_size)

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        patches = self.patch_embedding(tiles)
        positions = self.position_embedding(self.position_ids_for(patches.shape[-1]).to(patches.device))
        return patches.flatten(2).mT + positions.to(patches.device)

    def position_ids_for(self, count: int) -> torch.Tensor:
        """A tile of any size, with `count` patches a side, spreads them over the whole table of positions."""
        # This is `side * index // count` except at ties, where transformers' class follows float32's rounding.
        arange = partial(torch.arange, dtype=torch.float32, device="cpu")
        edges = arange(1 / self.side, 1, 1 / self.side)
        places = torch.bucketize(arange(count) * (1 / count), edges, right=True)
        return (self.side * places[:, None] + places).flatten()


class SmolVLMTower(Encoder):
    config_class = Idefics3VisionConfig

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.embeddings = SmolVLMEmbeddings(config)
        self.encoder = nn.ModuleDict({"layers": vit_blocks(config, config.num_hidden_layers)})
        self.post_layernorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.post_init()

    def forward(self, tiles: torch.Tensor, **flags: bool) -> BaseModelOutputWithPooling:
        """(tiles, 3, size, size) to (tiles, patches, width)."""
        runner = self.run_blocks(self.embeddings(tiles.to(self.dtype)), **flags)
        return runner.output(self.post_layernorm(runner.hidden))


class SmolVLMConnector(nn.Module):
    def __init__(self, config: SmolConfig) -> None:
        super().__init__()
        self.side = config.scale_factor
        projection = nn.Linear(config.vision_config.hidden_size * self.side**2, config.text_config.hidden_size, False)
        self.modality_projection = nn.ModuleDict({"proj": projection})

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        """(tiles, patches, tower width) to (tiles, tokens, width)."""
        grid = math.isqrt(patches.shape[1])
        return self.modality_projection["proj"](join_patches(patches, (grid, grid), self.side))
