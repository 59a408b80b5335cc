"""Intern-S1's tower and connector."""

from collections.abc import Callable

import torch
from torch import nn
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from ...configs.intern_s1 import InternS1Config, InternS1VisionConfig
from ..layers.encoder import Encoder, EncoderBlock, SelfAttention, join_patches, make_mlp

_NORMS: dict[str, Callable[[int, float], nn.Module]] = {"layer_norm": nn.LayerNorm, "rms_norm": LlamaRMSNorm}


class InternS1Embeddings(nn.Module):
    def __init__(self, config: InternS1VisionConfig) -> None:
        super().__init__()
        width, (rows, columns) = config.hidden_size, config.grid
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.position_embeddings = nn.Parameter(torch.empty(1, 1 + rows * columns, width))
        projection = nn.Conv2d(3, width, config.patch_shape, config.patch_shape)
        self.patch_embeddings = nn.ModuleDict({"projection": projection})

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        patches = self.patch_embeddings["projection"](tiles).flatten(2).mT.to(self.cls_token.device)
        return torch.cat([self.cls_token.expand(len(tiles), -1, -1), patches], dim=1) + self.position_embeddings


class InternS1Tower(Encoder):
    config_class = InternS1VisionConfig
    _no_split_modules = [*Encoder._no_split_modules, "InternS1Embeddings"]

    def __init__(self, config: InternS1VisionConfig, feature_layer: int) -> None:
        super().__init__(config)
        width, depth = config.hidden_size, config.num_hidden_layers
        self.used_depth = range(depth + 1)[feature_layer]
        self.embeddings = InternS1Embeddings(config)
        blocks = (
            EncoderBlock(
                SelfAttention(config, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm),
                make_mlp((width, config.intermediate_size, width), config.hidden_act),
                lambda: _NORMS[config.norm_type](width, config.layer_norm_eps),
                layer_scale_width=width,
                drop_path=config.drop_path_rate * index / max(depth - 1, 1),
            )
            for index in range(depth)
        )
        self.encoder = nn.ModuleDict({"layer": nn.ModuleList(blocks)})
        # Despite its name, `use_mean_pooling` only removes the final norm.
        self.layernorm = None if config.use_mean_pooling else nn.LayerNorm(width, config.layer_norm_eps)
        self.normalises = self.layernorm is not None and feature_layer == -1
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, InternS1Embeddings):
            init.zeros_(module.cls_token)
            init.zeros_(module.position_embeddings)
        elif isinstance(module, EncoderBlock):
            for scale in module.parameters(recurse=False):
                init.constant_(scale, self.config.layer_scale_init_value)

    def used_blocks(self) -> list[nn.Module]:
        return list(self.encoder["layer"].children())[: self.used_depth]

    def forward(self, tiles: torch.Tensor, **flags: bool) -> BaseModelOutputWithPooling:
        """(tiles, 3, height, width) to (tiles, 1 + patches, width), the class token first."""
        runner = self.run_blocks(self.embeddings(tiles.to(self.dtype)), **flags)
        if self.layernorm is not None and self.normalises:
            return runner.output(self.layernorm(runner.hidden))
        return runner.output(runner.hidden)


class InternS1Projector(nn.Module):
    def __init__(self, config: InternS1Config) -> None:
        super().__init__()
        self.grid, self.side = config.vision_config.grid, config.cell_side
        in_width, width = config.vision_config.hidden_size * self.side**2, config.text_config.hidden_size
        self.layer_norm = nn.LayerNorm(in_width)
        self.linear_1 = nn.Linear(in_width, width)
        self.activation = ACT2FN[config.projector_hidden_act]
        self.linear_2 = nn.Linear(width, width)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        """(tiles, patches, tower width) to (tiles, cells, width). A cell joins a square of patches, row by row."""
        cells = join_patches(patches, self.grid, self.side)
        return self.linear_2(self.activation(self.linear_1(self.layer_norm(cells))))
