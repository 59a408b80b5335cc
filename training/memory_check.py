"""Whether a run fits in the machine's memory, and what would make it fit."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from ..inference.predict import is_out_of_memory
from ..utils.defaults import Precision, Quantization
from ..utils.distributed import processes, say
from ..utils.errors import InputError
from .memory import BatchSize, MemoryModel, Plan

_MOST_SHARDS = 64


@dataclass
class Fitting:
    model: MemoryModel
    plan: Plan
    available: float

    def check(self) -> None:
        """A run is refused only if it would not fit with half the estimated activations either."""
        estimate = self.model.estimate(self.plan)
        say(f"It needs about {in_units(estimate.total)} of memory, and {in_units(self.available)} is free.")
        if estimate.total <= self.available:
            return
        lack = f"it needs about {in_units(estimate.total - self.available)} more memory than is free. {self.advice()}"
        if estimate.total - estimate.activations / 2 > self.available:
            raise InputError(f"the run does not fit: {lack}")
        say(f"The run may not fit: {lack}", sys.stderr)

    def refuse_offloaded(self, model: Any) -> None:
        """A weight that `device_map` has offloaded gets no gradient."""
        if size := sum(weight.nbytes for weight in model.parameters() if weight.is_meta):
            raise InputError(f"the model does not fit: {in_units(size)} of its weights found no room. {self.advice()}")

    @contextmanager
    def advising(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"the run ran out of memory. {self.advice()} Its checkpoints are kept, and it resumes with more free "
                "memory or with `--gradient-checkpointing`. The other changes need `--overwrite`."
            ) from error

    def advice(self) -> str:
        """The changes that fit. If the estimate said that the run itself would, all that save something."""
        now = self.model.estimate(self.plan).total
        needs = {name: self.model.estimate(plan).total for name, plan in self._alternatives()}
        saving = {name: total for name, total in needs.items() if total < now}
        fitting = {name: total for name, total in saving.items() if total <= self.available}
        listed = "; ".join(f"{name} ({in_units(total)})" for name, total in (fitting or saving).items())
        if now <= self.available:
            return f"In the place of about {in_units(now)}, it would need less with: {listed or 'a smaller model'}."
        if fitting:
            return f"It would fit with: {listed}."
        return f"Use a smaller model or a larger machine. These do not suffice: {listed or 'none applies'}."

    def _alternatives(self) -> Iterator[tuple[str, Plan]]:
        plan, settings = self.plan, self.plan.settings
        lora, leanest = ("LoRA and " if settings.full else ""), plan.changed(full=False, quantize=Quantization.four_bit)
        one = BatchSize(*(-(-size // settings.batch_size) for size in plan.batch))
        half = Precision.bfloat16 if settings.dtype == Precision.float32 else settings.dtype
        yield "`--gradient-checkpointing`", replace(plan, checkpointing=True)
        yield f"`--batch-size 1 --accumulate {settings.batch_size * settings.accumulate}`", replace(plan, batch=one)
        yield f"`--dtype {half}`", plan.changed(dtype=half)
        yield "LoRA, without `--full`", plan.changed(full=False)
        for bits in Quantization:
            yield f"{lora}`--quantize {bits}`", plan.changed(full=False, quantize=bits)
        flags = f"`--quantize 4bit --dtype {half} --gradient-checkpointing --batch-size 1`"
        yield f"{lora}{flags}", replace(leanest.changed(dtype=half), checkpointing=True, batch=one)
        if plan.device.type != "cpu" and not settings.quantize:
            sharded = (replace(plan, shards=count) for count in range(plan.shards + 1, _MOST_SHARDS + 1))
            if enough := next((one for one in sharded if self.model.estimate(one).total <= self.available), None):
                yield f"a launcher, as in `accelerate launch --use_fsdp --num_processes {enough.shards}`", enough


def shards() -> int:
    """The processes that share one copy of the weights."""
    is_sharded = any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
    return processes().num_processes if is_sharded else 1


def available_memory() -> float:
    """What this process may use, with what it has already. Alone, it spreads the model over all GPUs."""
    state = processes()
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        return float("inf")  # It may offload.
    if state.device.type not in ("cpu", "mps"):
        indices = range(torch.accelerator.device_count()) if state.num_processes == 1 else [state.device.index]
        with suppress(RuntimeError):  # Not every backend tells.
            return sum(torch.accelerator.get_memory_info(index)[0] for index in indices)
        return float("inf")
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1)) + psutil.Process().memory_info().rss


def in_units(size: float) -> str:
    power = sum(size >= 1000**power for power in (1, 2, 3))
    return f"{size / 1000**power:.1f} {('B', 'kB', 'MB', 'GB')[power]}"
