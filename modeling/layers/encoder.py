"""The transformer block of every encoder. It takes segments packed along one axis, and attends within each."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.clip.modeling_clip import eager_attention_forward
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from .chunks import chunks, concatenate
from .packing import flash_lengths


class PackedAttention(nn.Module):
    """What attention layers share: each segment's queries see that segment's keys only."""

    is_causal = False

    def __init__(self, config: PreTrainedConfig, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.config, self.heads, self.dropout = config, heads, dropout

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        maps: list[torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """(tokens, width) in and out. Neighbouring segments of one size run as a batch, so nothing is padded.

        With eager attention, `maps` gets each segment's attention weights, (heads, queries, keys).
        """
        attention = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        head_size = query.shape[-1] // self.heads
        dropout = self.dropout if self.training else 0.0
        options: dict[str, Any] = {"scaling": head_size**-0.5, "dropout": dropout, "is_causal": False}
        runs = [(len(list(run)), *sizes) for sizes, run in groupby(zip(query_lengths, key_lengths, strict=True))]
        if maps is not None:
            options["output_attentions"] = True  # A kernel that has no weights to give then warns.
        if len(runs) > 1 and "flash" in (self.config._attn_implementation or ""):
            runs = [(1, len(query), len(key))]  # One call of the variable-length kernel.
            options |= flash_lengths(query_lengths, key_lengths, query.device)
        query_sizes, key_sizes = [n * length for n, length, _ in runs], [n * length for n, _, length in runs]
        outputs = []
        for (count, _, _), *tensors in zip(
            runs, query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True
        ):
            heads = [tensor.reshape(count, -1, self.heads, head_size).transpose(1, 2) for tensor in tensors]
            output, weights = attention(self, *heads, None, **options)
            outputs.append(output.reshape(-1, query.shape[-1]))
            if maps is not None and weights is not None:
                maps += weights.unbind()
        return concatenate(outputs)


class SelfAttention(PackedAttention):
    """`qk_norm` normalises queries and keys over all channels, before they are split into heads."""

    def __init__(
        self,
        config: PreTrainedConfig,
        fused_qkv: bool = False,
        qkv_bias: bool = True,
        key_bias: bool = True,
        qk_norm: bool = False,
    ) -> None:
        super().__init__(config, config.num_attention_heads, getattr(config, "attention_dropout", 0.0))
        width = config.hidden_size
        self.fused_qkv = fused_qkv
        if fused_qkv:
            self.qkv_proj = nn.Linear(width, 3 * width, qkv_bias)
        else:
            self.q_proj = nn.Linear(width, width, qkv_bias)
            self.k_proj = nn.Linear(width, width, qkv_bias and key_bias)
            self.v_proj = nn.Linear(width, width, qkv_bias)
        self.q_norm, self.k_norm = (LlamaRMSNorm(width) if qk_norm else nn.Identity() for _ in range(2))
        self.out_proj = nn.Linear(width, width)

    def forward(
        self,
        hidden: torch.Tensor,
        lengths: Sequence[int],
        turns: torch.Tensor | None = None,
        maps: list[torch.Tensor] | None = None,
    ) -> torch.Tensor:
        if self.fused_qkv:
            query, key, value = self.qkv_proj(hidden).chunk(3, dim=-1)
        else:
            query, key, value = self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden)
        query, key = self.q_norm(query), self.k_norm(key)
        if turns is not None:
            query, key = _rotate(query, turns), _rotate(key, turns)
        return self.out_proj(self.attend(query, key, value, lengths, lengths, maps))


def _rotate(states: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """Turn channel i of each head with channel i + head_size / 2 by `turns` (tokens, head_size / 2), in float32."""
    first, second = states.float().unflatten(1, (-1, 2, turns.shape[-1])).unbind(2)
    cos, sin = torch.view_as_real(turns.to(states.device))[:, None].unbind(-1)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], dim=2).flatten(1).to(states.dtype)


class GatedMlp(nn.Module):
    def __init__(self, width: int, inner_width: int, activation: str) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(width, inner_width), nn.Linear(width, inner_width)
        self.activation = ACT2FN[activation]
        self.down_proj = nn.Linear(inner_width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.activation(self.gate_proj(hidden)) * self.up_proj(hidden))


def make_mlp(sizes: Sequence[int], activation: str, name: str = "fc", bias: bool = True) -> nn.Sequential:
    """Two linear layers between three `sizes`, called `name` with 1 and 2 after it."""
    first, second = (nn.Linear(*pair, bias=bias) for pair in pairwise(sizes))
    return nn.Sequential(OrderedDict({f"{name}1": first, "activation": ACT2FN[activation], f"{name}2": second}))


class EncoderBlock(GradientCheckpointingLayer):
    """A pre-norm block around any attention, MLP and kind of norm.

    With `layer_scale_width`, each branch is scaled by a learned vector. In training, each segment skips each branch
    with the probability `drop_path`.
    """

    def __init__(
        self,
        attention: nn.Module,
        mlp: nn.Module,
        make_norm: Callable[[], nn.Module],
        layer_scale_width: int | None = None,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        self.layer_norm1 = make_norm()
        self.self_attn = attention
        self.layer_norm2 = make_norm()
        self.mlp = mlp
        self.lambda_1, self.lambda_2 = (
            None if layer_scale_width is None else nn.Parameter(torch.ones(layer_scale_width)) for _ in range(2)
        )
        self.drop_path = nn.Dropout(drop_path)  # As a module, it is found by code that turns dropout off.

    def forward(
        self,
        hidden: torch.Tensor,
        lengths: Sequence[int],
        turns: torch.Tensor | None = None,
        output_attentions: bool = False,
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """`hidden` is (tokens, width), the segments of `lengths` one after the other. `turns` are rotary.

        With `output_attentions`, each segment's attention weights follow the result.
        """
        outputs = []
        maps: list[torch.Tensor] | None = [] if output_attentions else None
        for place, run in chunks(lengths, hidden.device):
            part = hidden[place]
            attended = self.self_attn(self.layer_norm1(part), run, None if turns is None else turns[place], maps)
            part = part + self._scale(attended, self.lambda_1, run)
            outputs.append(part + self._scale(self.mlp(self.layer_norm2(part)), self.lambda_2, run))
        return concatenate(outputs) if maps is None else (concatenate(outputs), *maps)

    def _scale(self, branch: torch.Tensor, scale: torch.Tensor | None, lengths: list[int]) -> torch.Tensor:
        if scale is not None:
            branch = scale * branch
        if not (self.training and self.drop_path.p):
            return branch
        kept = self.drop_path(branch.new_ones(len(lengths), 1))
        repeats = torch.tensor(lengths).to(branch.device, non_blocking=True)
        return branch * kept.repeat_interleave(repeats, dim=0, output_size=len(branch))


def vit_blocks(config: PreTrainedConfig, depth: int, fused_qkv: bool = False) -> nn.ModuleList:
    """Blocks with LayerNorm, biases and a two-layer MLP, as in SigLIP."""
    return nn.ModuleList(
        EncoderBlock(
            SelfAttention(config, fused_qkv),
            make_mlp((config.hidden_size, config.intermediate_size, config.hidden_size), config.hidden_act),
            lambda: nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps),
        )
        for _ in range(depth)
    )


def join_patches(patches: torch.Tensor, grid: tuple[int, int], side: int) -> torch.Tensor:
    """(tiles, patches, width) on `grid` to one vector for each square of `side` by `side` patches, row by row."""
    squares = patches.unflatten(1, (grid[0] // side, side, grid[1] // side, side))
    return squares.transpose(2, 3).flatten(3).flatten(1, 2)


class BlockRunner:
    """Takes a tower's states through its blocks, and keeps the layer outputs that were asked for.

    The states are (tiles, patches, width), or (tokens, width) with the segments' lengths.
    """

    def __init__(
        self, hidden: torch.Tensor, output_hidden_states: bool | list[int] = False, output_attentions: bool = False
    ) -> None:
        self.hidden, self.output_hidden_states, self.output_attentions = hidden, output_hidden_states, output_attentions
        self.hidden_states = [hidden] if output_hidden_states else []
        self.attentions: list[torch.Tensor] = []

    def run(self, block: nn.Module, lengths: Sequence[int] | None = None, angles: torch.Tensor | None = None) -> None:
        """Call `block`, with a graph only from the first trainable parameter on. `angles` are rotary, in float32."""
        tokens = self.hidden.flatten(0, -2)
        lengths = [self.hidden.shape[1]] * len(self.hidden) if lengths is None else lengths
        # As complex numbers they escape FSDP's mixed precision, which would round every real input to 16 bits.
        turns = None if angles is None else torch.complex(angles.cos(), angles.sin())
        if torch.is_grad_enabled() and not tokens.requires_grad and any(w.requires_grad for w in block.parameters()):
            # Reentrant checkpointing gives parameters no gradient unless an input requires one.
            tokens = tokens.detach().requires_grad_()
        with torch.set_grad_enabled(torch.is_grad_enabled() and tokens.requires_grad):
            output = block(tokens, lengths, turns, self.output_attentions)
        tokens, *maps = output if self.output_attentions else [output]
        self.hidden = tokens.view(self.hidden.shape)
        if self.output_hidden_states:
            self.hidden_states.append(self.hidden)
        if maps:  # (segments, heads, longest, longest), with zeros past a segment's end.
            longest = max(lengths)
            self.attentions.append(torch.stack([nn.functional.pad(m, (0, longest - m.shape[-1]) * 2) for m in maps]))

    def output(self, last_hidden_state: torch.Tensor, tokens: torch.Tensor | None = None) -> BaseModelOutputWithPooling:
        """The tower's output. A tower that holds its connector also gives that one's `tokens`."""
        fields: dict[str, Any] = {"last_hidden_state": last_hidden_state, "pooler_output": tokens}
        if self.output_hidden_states:
            depths = range(len(self.hidden_states))
            wanted = depths if self.output_hidden_states is True else [depths[i] for i in self.output_hidden_states]
            fields["hidden_states"] = tuple(self.hidden_states[i] if i in wanted else None for i in depths)
        return BaseModelOutputWithPooling(**fields, attentions=(*self.attentions,) if self.output_attentions else None)


class Encoder(PreTrainedModel):
    """The base of the towers.

    It exposes no input embeddings: transformers would make their output require gradients under checkpointing, and
    every step would then go back through a frozen tower.
    """

    main_input_name = "pixel_values"
    supports_gradient_checkpointing = True
    _no_split_modules = ["EncoderBlock"]
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def used_blocks(self) -> list[nn.Module]:
        """The blocks that the features depend on."""
        return [module for module in self.modules() if isinstance(module, EncoderBlock)]

    def layout_key(self, layout: Any) -> Hashable:
        """The part of a segment's layout that its outputs depend on, besides its pixels."""
        return tuple(layout)

    def run_blocks(
        self,
        hidden: torch.Tensor,
        lengths: Sequence[int] | None = None,
        angles: torch.Tensor | None = None,
        /,
        **flags: bool,
    ) -> BlockRunner:
        """Run every used block with the same segments. `flags` are the layer outputs to keep."""
        runner = BlockRunner(hidden, **flags)
        for block in self.used_blocks():
            runner.run(block, lengths, angles)
        return runner
