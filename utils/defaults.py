"""The choices and defaults that `polyvlm --help` shows. It must not wait for torch, so this imports nothing large."""

from enum import StrEnum

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NO_TASK = "none"  # The value of `--task` that drops a model's own.
DEFAULT_MAX_NEW_TOKENS = 1024
BATCH_SIZE, TRAINING_BATCH_SIZE = 16, 2
METRIC_NAMES = ("exact", "choice", "anls", "wer", "cer", "json_fields", "f1")
PARTS = ("language", "experts", "connector", "vision", "audio")


class Precision(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Quantization(StrEnum):
    four_bit = "4bit"
    eight_bit = "8bit"


class InferenceQuantization(StrEnum):
    """The decoder's two formats, and 8-bit matmuls in the encoders, which have no gradient."""

    four_bit = Quantization.four_bit
    eight_bit = Quantization.eight_bit
    w8a8 = "w8a8"
