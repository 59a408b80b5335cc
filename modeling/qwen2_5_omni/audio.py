"""Qwen2.5-Omni's audio tower. It attends within windows, which are segments of the shared block."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ..layers.encoder import BlockRunner, Encoder, EncoderBlock, SelfAttention, make_mlp


class OmniAudioTower(Encoder):
    main_input_name = "input_features"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        width = config.d_model
        self.conv1 = nn.Conv1d(config.num_mel_bins, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.layers = nn.ModuleList(
            EncoderBlock(
                SelfAttention(config, key_bias=False),
                make_mlp((width, config.encoder_ffn_dim, width), config.activation_function),
                lambda: nn.LayerNorm(width),
            )
            for _ in range(config.encoder_layers)
        )
        self.ln_post = nn.LayerNorm(width)
        self.proj = nn.Linear(width, config.output_dim)
        self.audio_bos_eos_token = nn.Embedding(2, config.output_dim)  # Unused, but part of the official checkpoints.
        self.post_init()

    def forward(self, mel: torch.Tensor, clips: Sequence[int], **flags: bool) -> BaseModelOutputWithPooling:
        """The last block's states and the tokens, for (frames, bins) that hold `clips` one after the other."""
        size = 2 * self.config.n_window
        windows = [min(size, frames - start) for frames in clips for start in range(0, frames, size)]
        padded = pad_sequence(list(mel.to(self.dtype).split(windows)), batch_first=True)
        hidden = nn.functional.gelu(self.conv1(padded.mT))
        # The second convolution must see zeros past a window's end.
        hidden = nn.functional.gelu(self.conv2(hidden * _within(windows, hidden)[:, None])).mT
        windows = [(length + 1) // 2 for length in windows]
        hidden = (hidden + _sinusoids(*hidden.shape[1:]).to(hidden))[_within(windows, hidden.mT)]

        runner = BlockRunner(hidden, **flags)
        for block in self.layers:
            runner.run(block, windows)
            if runner.hidden.dtype == torch.float16:  # As in Whisper, whose states can outgrow it.
                runner.hidden = runner.hidden.clamp(-64504, 64504)
        states = runner.hidden.split([(frames + 1) // 2 for frames in clips])
        pairs = [clip[: len(clip) // 2 * 2].unflatten(0, (-1, 2)) for clip in states]
        return runner.output(runner.hidden, self.proj(self.ln_post(torch.cat(pairs).mean(1))))


def _within(lengths: list[int], padded: torch.Tensor) -> torch.Tensor:
    """(windows, time), true where `padded` (windows, channels, time) is not padding."""
    return torch.arange(padded.shape[-1], device=padded.device) < torch.tensor(lengths, device=padded.device)[:, None]


def _sinusoids(length: int, width: int) -> torch.Tensor:
    angles = torch.arange(length)[:, None] * 10000 ** -torch.linspace(0, 1, width // 2, dtype=torch.float32)
    return torch.cat([angles.sin(), angles.cos()], dim=1)
