"""DeepSeek-V4's ViT, aligner and marker vectors, which turn patches into an image's block of tokens."""

from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RMSNorm

from ...configs.deepseek_v4 import BlockToken, DeepseekV4VisionConfig, block_layout
from ..layers.encoder import Encoder, EncoderBlock, SelfAttention

_EPSILON = 1e-6  # Whatever `rms_norm_eps` says.

Grid = Sequence[int]  # Rows and columns.


class JointGatedMlp(nn.Module):
    """A gated MLP whose first layer gives the gate and then the value."""

    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.w1, self.w2 = nn.Linear(width, 2 * inner_width, bias=False), nn.Linear(inner_width, width, bias=False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        gate, value = self.w1(hidden).chunk(2, dim=-1)
        return self.w2(nn.functional.silu(gate) * value)


class DeepseekTower(Encoder):
    def __init__(self, model_config: DeepseekV4VisionConfig) -> None:
        width = model_config.vision_dim
        sizes = {"hidden_size": width, "num_attention_heads": model_config.vision_n_heads}
        config = PreTrainedConfig.from_dict(sizes, attn_implementation=model_config._attn_implementation)
        super().__init__(config)
        self.rope_theta, self.head_size = model_config.vision_rope_theta, width // config.num_attention_heads
        self.patch_embed = nn.ModuleDict({"proj": nn.Linear(3 * model_config.vision_patch_size**2, width)})
        self.blocks = nn.ModuleList(
            EncoderBlock(
                SelfAttention(config, fused_qkv=True),
                JointGatedMlp(width, model_config.vision_inter_dim),
                lambda: DeepseekV4RMSNorm(width, _EPSILON),
            )
            for _ in range(model_config.vision_n_layers)
        )
        self.norm = DeepseekV4RMSNorm(width, _EPSILON)
        self.post_init()

    def forward(self, patches: torch.Tensor, grids: Sequence[Grid], **flags: bool) -> BaseModelOutputWithPooling:
        """(patches, 3 * size * size) to (patches, width). Each image attends within itself."""
        hidden = self.patch_embed["proj"](patches.to(self.dtype))
        steps = torch.arange(0, self.head_size // 2, 2, dtype=torch.float32) / (self.head_size // 2)
        places = torch.cat([torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids])
        angles = (places[..., None] * (1 / self.rope_theta**steps)).flatten(1).to(hidden.device)
        runner = self.run_blocks(hidden, [rows * columns for rows, columns in grids], angles, **flags)
        return runner.output(self.norm(runner.hidden))


class DeepseekAligner(nn.Module):
    def __init__(self, config: DeepseekV4VisionConfig) -> None:
        super().__init__()
        self.side = config.vision_downsample_ratio
        self.w1 = nn.Linear(config.vision_dim * self.side**2, config.hidden_size)
        self.w2 = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden: torch.Tensor, grids: Sequence[Grid]) -> list[torch.Tensor]:
        """The tower's output to one (rows, columns, width) tensor of cells per image."""
        images = hidden.split([rows * columns for rows, columns in grids])
        cells = [self._cells(image.unflatten(0, grid)) for image, grid in zip(images, grids, strict=True)]
        vectors = self.w2(nn.functional.gelu(self.w1(torch.cat([image_cells.flatten(0, 1) for image_cells in cells]))))
        shapes = [image_cells.shape[:2] for image_cells in cells]
        parts = vectors.split([shape.numel() for shape in shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def _cells(self, patches: torch.Tensor) -> torch.Tensor:
        """Squares of patches, each flattened channel first. Zeros fill those at the right and the bottom."""
        rows, columns, _ = patches.shape
        patches = nn.functional.pad(patches, (0, 0, 0, -columns % self.side, 0, -rows % self.side))
        return patches.unfold(0, self.side, self.side).unfold(1, self.side, self.side).flatten(2)


class DeepseekMarkers(nn.Module):
    """The learned vectors that frame an image's cells."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.start, self.pad, self.newline, self.end = (nn.Parameter(torch.empty(width)) for _ in range(4))

    def forward(self, images: Sequence[torch.Tensor], leads: Sequence[int]) -> list[torch.Tensor]:
        """Each image's cells (rows, columns, width) to its block (tokens, width)."""
        vectors = {BlockToken.START: self.start, BlockToken.NEWLINE: self.newline, BlockToken.END: self.end}
        markers = torch.stack([vectors.get(slot, self.pad) for slot in BlockToken])
        return [
            torch.cat([markers.to(cells), cells.flatten(0, 1)])[block_layout(len(cells), cells.shape[1], lead)]
            for cells, lead in zip(images, leads, strict=True)
        ]
