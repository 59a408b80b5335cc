"""What the machine's accelerator means for the dtype, the same in every command."""

import torch


def default_dtype(stored: torch.dtype | str | None, training: bool = False) -> torch.dtype | None:
    """What "auto" stands for on the accelerator, where None leaves the checkpoint's own."""
    if not torch.cuda.is_available():
        return (torch.bfloat16 if _is_bfloat16(stored) and cpu_has_bfloat16() else torch.float32) if training else None
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16 if training else None
    # A T4 or a V100 only emulates bfloat16, many times slower.
    return torch.float16 if training or _is_bfloat16(stored) else None


def cpu_has_bfloat16() -> bool:
    """Whether the model runs on a CPU with instructions for bfloat16. Others emulate it, many times slower."""
    is_native = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()
    return is_native and not torch.accelerator.is_available()


def _is_bfloat16(dtype: torch.dtype | str | None) -> bool:
    return str(dtype).endswith("bfloat16")
