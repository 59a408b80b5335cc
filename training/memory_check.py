"""Whether a run fits in the machine's memory, and what would make it fit."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import psutil
import torch

from ..inference.runner import is_out_of_memory
from ..utils.defaults import Precision, Quantization
from ..utils.distributed import processes, say
from ..utils.errors import InputError
from .memory import BatchSize, MemoryModel, Workload

_MOST_SHARDS = 64


@dataclass
class MemoryCheck:
    model: MemoryModel
    workload: Workload
    available: float

    def report(self) -> None:
        """Print the estimate. One that exceeds the free memory only warns, since no run on a GPU has confirmed it."""
        total = self.model.estimate(self.workload).total
        besides = " besides the activations of its encoders" if self.model.backend.is_stock else ""
        say(f"It needs about {in_units(total)} of memory{besides}, and {in_units(self.available)} is free.")
        if total > self.available:
            lack = in_units(total - self.available)
            say(f"The run may not fit: it needs about {lack} more memory than is free. {self.advice()}", sys.stderr)

    def refuse_offloaded(self, model: torch.nn.Module) -> None:
        """A weight that `device_map` has offloaded gets no gradient."""
        if size := sum(weight.nbytes for weight in model.parameters() if weight.is_meta):
            raise InputError(f"the model does not fit: {in_units(size)} of its weights found no room. {self.advice()}")

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn running out of memory into an `InputError` with advice."""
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
        """The options with which the run would fit. If it should fit already, all options that save memory."""
        now = self.model.estimate(self.workload).total
        needs = {name: self.model.estimate(workload).total for name, workload in self._alternatives()}
        saving = {name: total for name, total in needs.items() if total < now}
        fitting = {name: total for name, total in saving.items() if total <= self.available}
        listed = "; ".join(f"{name} ({in_units(total)})" for name, total in (fitting or saving).items())
        if now <= self.available:
            return f"Instead of about {in_units(now)}, it would need less with: {listed or 'a smaller model'}."
        if fitting:
            return f"It would fit with: {listed}."
        return f"Use a smaller model or a larger machine. These do not suffice: {listed or 'none applies'}."

    def _alternatives(self) -> Iterator[tuple[str, Workload]]:
        now, settings = self.workload, self.workload.settings
        lora = "LoRA and " if settings.full else ""
        single = BatchSize(*(math.ceil(size / settings.batch_size) for size in now.batch))
        examples = settings.batch_size * (settings.accumulate or 1)
        half = Precision.bfloat16 if settings.dtype == Precision.float32 else settings.dtype
        yield "`--gradient-checkpointing`", replace(now, checkpointing=True)
        yield f"`--batch-size 1 --accumulate {examples}`", replace(now, batch=single)
        yield f"`--dtype {half}`", now.changed(dtype=half)
        yield "LoRA, without `--full`", now.changed(full=False)
        for bits in Quantization:
            yield f"{lora}`--quantize {bits}`", now.changed(full=False, quantize=bits)
        flags = f"`--quantize 4bit --dtype {half} --gradient-checkpointing --batch-size 1`"
        leanest = now.changed(full=False, quantize=Quantization.four_bit, dtype=half)
        yield f"{lora}{flags}", replace(leanest, checkpointing=True, batch=single)
        if now.device.type != "cpu" and not settings.quantize:
            for count in range(now.shards + 1, _MOST_SHARDS + 1):
                if self.model.estimate(sharded := replace(now, shards=count)).total <= self.available:
                    yield f"a launcher, as in `accelerate launch --use_fsdp --num_processes {count}`", sharded
                    return


def shards() -> int:
    """The number of processes that share one copy of the weights."""
    is_sharded = any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
    return processes().num_processes if is_sharded else 1


def available_memory() -> float:
    """The bytes that this process may use, including those it holds. A single process uses all GPUs."""
    state = processes()
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        return float("inf")  # DeepSpeed may offload to other memory.
    if state.device.type not in ("cpu", "mps"):
        indices = range(torch.accelerator.device_count()) if state.num_processes == 1 else [state.device.index]
        with suppress(RuntimeError):  # Not every backend reports its memory.
            return sum(torch.accelerator.get_memory_info(index)[0] for index in indices)
        return float("inf")
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1)) + psutil.Process().memory_info().rss


def in_units(size: float) -> str:
    power = sum(size >= 1000**power for power in (1, 2, 3))
    return f"{size / 1000**power:.1f} {('B', 'kB', 'MB', 'GB')[power]}"
