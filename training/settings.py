"""What a run of `polyvlm train` is asked to do, and the defaults for the rest."""

import math
import os
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from ..data.dataset import Purpose
from ..evaluation.metrics import METRICS, parse_metrics
from ..loading.devices import default_dtype
from ..loading.load import absolute, base_of, load_config
from ..utils.defaults import NO_TASK, PARTS, TRAINING_BATCH_SIZE, Precision
from ..utils.errors import InputError
from .lora import RANK

# These were chosen on SmolVLM with `benchmarks/training_defaults.py`.
LEARNING_RATE, DEFAULT_PARTS = 1e-3, ("language",)
# That learning rate is too high for a tower, and it was not measured on a decoder wider than this.
NARROW_DECODER = 1024
CUSTOMARY_LEARNING_RATE, FULL_LEARNING_RATE = 2e-4, 1e-5
# DPO and GRPO take a tenth of those rates, which with `--full` is TRL's default. The other values are TRL's too.
TRL_RATE_SHARE, DPO_BETA, NUM_GENERATIONS, TEMPERATURE = 0.1, 0.1, 8, 1.0
SAMPLED_TOKENS = 256


@dataclass(frozen=True)
class Settings:
    """Everything besides the data that decides the weights. A run resumes only with the same settings.

    `training.json` stores these fields. None stands for a default, which `completed` fills in. Those that depend
    on the dataset come later, from `defaults.py`.
    """

    model: str  # A hub id or an absolute path.
    full: bool = False
    parts: list[str] | None = None  # None trains every weight with `full`, and otherwise the adapter `model` as it is.
    rank: int | None = None
    alpha: int | None = None
    dropout: float | None = None
    quantize: str | None = None
    dtype: str = Precision.auto
    epochs: float | None = None
    max_steps: int | None = None
    batch_size: int = TRAINING_BATCH_SIZE
    accumulate: int | None = None
    processes: int = 1
    learning_rate: float | None = None
    schedule: str = "cosine"
    warmup: float = 0.03
    weight_decay: float = 0
    max_grad_norm: float = 1
    max_length: int | None = None
    packing: bool = False
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    columns: list[str] | None = None
    encoding: str | None = None
    sheet: str | None = None
    answer_format: str | None = None
    pages: str | None = None
    task: str | None = None  # The run whose task replaces that of `model`, or "none".
    prompt: str | None = None
    system: str | None = None
    schema: dict[str, Any] | None = None
    choices: list[str] | None = None
    fields: list[str] | None = None
    thinking: bool | None = None
    eval_split: float | None = None
    metrics: list[str] | None = None
    max_new_tokens: int | None = None
    save_steps: int | None = None
    seed: int = 0
    method: str | None = None  # "dpo" or "grpo". None is supervised fine-tuning.
    beta: float | None = None
    rewards: list[str] | None = None  # As `parse_rewards` gives them.
    num_generations: int | None = None
    temperature: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give a finite number.")

    def completed(self) -> Self:
        """These settings with their defaults filled in. Settings that contradict each other are refused."""
        settings = replace(self, parts=self.parts and _parse_parts(self.parts))
        if self.full:
            self._refuse(("rank", "alpha", "dropout", "quantize"), "--full, which trains no adapter")
        elif base_of(self.model):
            self._refuse(("rank", "alpha", "dropout", "parts"), "an adapter as MODEL, which is trained as it is")
        else:
            rank, parts = self.rank or RANK, settings.parts or list(DEFAULT_PARTS)
            settings = replace(self, parts=parts, rank=rank, alpha=self.alpha or 2 * rank, dropout=self.dropout or 0.0)
        if self.dropout and "experts" in (settings.parts or ()):
            self._refuse(("dropout",), "the part `experts`, where PEFT has none")
        if self.max_new_tokens and not self.metrics and self.method != "grpo":
            raise InputError(
                "--max-new-tokens is for the replies that --metric scores. Name a metric, or leave it out."
            )
        if self.learning_rate is None:
            rate = settings._default_rate() * (TRL_RATE_SHARE if self.method else 1)
            settings = replace(settings, learning_rate=float(f"{rate:.3g}"))
        return replace(
            settings._with_method_defaults(),
            model=absolute(self.model),
            task=absolute_task(self.task),
            metrics=self.metrics and parse_metrics(self.metrics),
            dtype=self._training_dtype(),
            epochs=None if self.max_steps else self.epochs,
            processes=int(os.environ.get("WORLD_SIZE", 1)),
        )

    @property
    def purpose(self) -> Purpose:
        """What the data is read for. GRPO needs the examples' replies only if a metric scores against them."""
        if self.method == "grpo":
            return "eval" if self.metrics or any(name in METRICS for name in self.rewards or ()) else "predict"
        return "dpo" if self.method == "dpo" else "train"

    def total_steps(self, examples: int) -> int:
        steps_per_epoch = math.ceil(examples / (self.batch_size * (self.accumulate or 1) * self.processes))
        return self.max_steps or math.ceil((self.epochs or 1) * steps_per_epoch)

    def _with_method_defaults(self) -> Self:
        conflict = f"--method {self.method or 'sft'}"
        if self.method != "grpo":
            self._refuse(("rewards", "num_generations", "temperature"), conflict)
        if self.method is None:
            self._refuse(("beta",), conflict)
            return self
        if self.packing or self.dropout:
            self._refuse(("packing" if self.packing else "dropout",), conflict)
        if self.method == "dpo":
            if self.beta == 0:
                raise InputError(f"--beta is 0, with which DPO learns nothing. Give a value such as {DPO_BETA}.")
            return replace(self, beta=self.beta or DPO_BETA)
        self._refuse(("max_length",), conflict)
        if not self.rewards:
            raise InputError("--method grpo needs a reward. Add `--reward exact`, or `--reward FILE.py:FUNCTION`.")
        return replace(
            self,
            beta=self.beta or 0.0,
            num_generations=self.num_generations or NUM_GENERATIONS,
            temperature=self.temperature or TEMPERATURE,
            max_new_tokens=self.max_new_tokens or SAMPLED_TOKENS,
        )

    def _default_rate(self) -> float:
        if self.full:
            return FULL_LEARNING_RATE
        is_narrow = load_config(self.model).get_text_config().hidden_size <= NARROW_DECODER
        has_frozen_towers = self.parts and {"vision", "audio"}.isdisjoint(self.parts)
        return LEARNING_RATE if is_narrow and has_frozen_towers else CUSTOMARY_LEARNING_RATE

    def _training_dtype(self) -> str:
        if self.dtype == Precision.float16 and not torch.cuda.is_available():
            raise InputError("training in float16 needs a CUDA GPU. Use `--dtype bfloat16` or `float32`.")
        if self.dtype != Precision.auto:
            return self.dtype
        return str(default_dtype(load_config(self.model).dtype, training=True)).removeprefix("torch.")

    def _refuse(self, names: tuple[str, ...], conflict: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                flag = name.replace("_", "-").replace("rewards", "reward")
                raise InputError(f"--{flag} does not go with {conflict}. Leave one of them out.")


def absolute_task(task: str | None) -> str | None:
    return task if task in (None, NO_TASK) else absolute(os.path.expanduser(task or ""))


def _parse_parts(texts: list[str]) -> list[str]:
    names = set(" ".join(texts).replace(",", " ").lower().split())
    if not names or not names <= set(PARTS):
        raise InputError(f"--parts is {','.join(texts)!r}. Choose among {', '.join(PARTS)}, with commas between.")
    return [part for part in PARTS if part in names]
