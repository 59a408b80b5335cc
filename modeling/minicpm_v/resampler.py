"""MiniCPM-V's resampler: one cross-attention layer that turns a span's views into `query_num` vectors."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import nn

from ...configs.minicpm_v import NO_TIME, MiniCPMVConfig, View
from ..layers.chunks import chunks, concatenate
from ..layers.encoder import PackedAttention

_HEAD_SIZE = 128
_EPSILON = 1e-6


def sinusoids(positions: torch.Tensor, width: int) -> torch.Tensor:
    """(positions, width) in float32: the sines of all frequencies, then their cosines."""
    exponents = torch.arange(width // 2, dtype=torch.float32, device=positions.device) / (width / 2)
    angles = positions.float()[:, None] / 10000**exponents
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def _key_positions(view: View, width: int, device: torch.device) -> torch.Tensor:
    columns = sinusoids(torch.arange(view.columns, device=device), width // 2).repeat(view.rows, 1)
    rows = sinusoids(torch.arange(view.rows, device=device), width // 2).repeat_interleave(view.columns, dim=0)
    positions = torch.cat([columns, rows], dim=-1)
    if view.time == NO_TIME:
        return positions
    return positions + sinusoids(torch.tensor([view.time], device=device), width)


class BareWeights(nn.Module):
    """A module that multiplies by weights which the checkpoint keeps outside of any linear layer."""

    def project(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return nn.functional.linear(inputs, weight, bias)


class ResamplerAttention(PackedAttention, BareWeights):
    """The weights of `nn.MultiheadAttention`, with an `out_proj` that is called, so adapters and quantization work."""

    def __init__(self, config: MiniCPMVConfig, width: int) -> None:
        # No key states the head count. The released widths are multiples of 128; others take the next that divides.
        heads = max(count for count in range(1, max(1, width // _HEAD_SIZE) + 1) if width % count == 0)
        super().__init__(config, heads)
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, lengths: Sequence[int]
    ) -> torch.Tensor:
        """The same `queries` attend to each segment of `keys`, giving (segments * queries, width)."""
        weights, biases = self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3)
        query, key, value = map(self.project, (queries, keys, values), weights, biases)
        segments = len(lengths)
        return self.out_proj(self.attend(query.repeat(segments, 1), key, value, [len(query)] * segments, lengths))


class Resampler(BareWeights):
    def __init__(self, config: MiniCPMVConfig) -> None:
        super().__init__()
        width, tower_width = config.text_config.hidden_size, config.vision_config.hidden_size
        self.query = nn.Parameter(torch.empty(config.query_num, width))
        self.pos_embed = nn.Parameter(torch.empty(config.query_num, width)) if config.release.name == "2.0" else None
        self.kv_proj = nn.Identity() if tower_width == width else nn.Linear(tower_width, width, bias=False)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, eps=_EPSILON) for _ in range(3))
        self.attn = ResamplerAttention(config, width)
        self.proj = nn.Parameter(torch.empty(width, width))

    def forward(self, hidden: torch.Tensor, spans: Sequence[Sequence[View]]) -> torch.Tensor:
        """The tower's output (patches, tower width) to (spans, queries, width)."""
        queries = self.ln_q(self.query)
        if self.pos_embed is not None:
            queries = queries + self.pos_embed
        remaining, outputs = iter(spans), []
        for place, lengths in chunks([sum(view.length for view in span) for span in spans], hidden.device):
            values = self.ln_kv(self.kv_proj(hidden[place]))
            views = [view for span in islice(remaining, len(lengths)) for view in span]
            positions = torch.cat([_key_positions(view, values.shape[-1], values.device) for view in views])
            outputs.append(self.attn(queries, values + positions.to(values.dtype), values, lengths))
        return self.project(self.ln_post(concatenate(outputs)).unflatten(0, (len(spans), -1)), self.proj.T)
