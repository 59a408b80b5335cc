"""What a run of `polyvlm train` is asked to do."""

import math
from dataclasses import dataclass
from typing import Any

from ..configs.errors import InputError


@dataclass(frozen=True)
class Settings:
    """Everything besides the data that decides the weights. A run resumes only with the same settings."""

    model: str  # A hub id or an absolute path.
    full: bool
    parts: list[str] | None  # None is every weight with `full`, and otherwise the adapter that `model` is.
    rank: int | None
    alpha: int | None
    dropout: float | None
    quantize: str | None
    dtype: str
    epochs: float | None
    max_steps: int | None
    batch_size: int
    accumulate: int
    processes: int
    learning_rate: float
    schedule: str
    warmup: float
    weight_decay: float
    max_grad_norm: float
    max_length: int | None
    packing: bool
    processor_kwargs: dict[str, Any]
    eval_split: float
    save_steps: int | None
    seed: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give a finite number.")

    def total_steps(self, rows: int) -> int:
        steps_per_epoch = math.ceil(rows / (self.batch_size * self.accumulate * self.processes))
        return self.max_steps or math.ceil((self.epochs or 1) * steps_per_epoch)
