"""What the machine's accelerator means for the dtype, the same in every command."""

import torch


def default_dtype(stored: torch.dtype | str | None, training: bool = False) -> torch.dtype | None:
    """What "auto" stands for on the accelerator, where None leaves the checkpoint's own."""
    if not torch.cuda.is_available():
        return torch.float32 if training else None
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16 if training else None
    # A T4 or a V100 only emulates bfloat16, many times slower.
    return torch.float16 if training or str(stored).endswith("bfloat16") else None
