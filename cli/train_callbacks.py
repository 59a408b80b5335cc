"""What `polyvlm train` adds to `Trainer`: checkpoints that survive a kill, and a display of progress."""

import math
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from transformers import TrainerCallback

from ..configs.errors import InputError
from ..training.checkpoints import replacing, seal
from ..training.plot import save_loss_plot
from ..training.run_folder import PLOT, RunFolder
from .train_processes import on_main, processes, say

_LINES = 50  # About how often a run prints its loss.


class Checkpoints(TrainerCallback):
    """Seals each checkpoint once all processes have written theirs, and only then removes older ones."""

    def __init__(self, folder: RunFolder, keep: int) -> None:
        self.folder, self.keep = folder, keep

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_log |= control.should_save

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        # In float16 a gradient may overflow; the scaler then leaves that step out.
        watched = ("loss", "eval_loss") if args.fp16 else ("loss", "eval_loss", "grad_norm")
        if not all(math.isfinite(logs.get(name, 0)) for name in watched):
            raise InputError(
                f"the loss or its gradient is not a finite number at step {state.global_step}. Lower "
                "`--learning-rate`, or use a wider `--dtype`. Earlier checkpoints are kept."
            )

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        processes().wait_for_everyone()
        on_main(self._complete, state)

    def _complete(self, state: Any) -> None:
        with replacing(self.folder.path / PLOT) as draft:
            save_loss_plot(state.log_history, state.max_steps, draft)
        seal(self.folder.path / f"checkpoint-{state.global_step}")
        self.folder.prune(state.global_step, self.keep)


class Display(TrainerCallback):
    """Lines with the loss and, at a terminal, a bar."""

    def __init__(self, done: int, steps: int) -> None:
        console = Console()
        hidden = not (console.is_terminal and processes().is_main_process)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self.bar = Progress(*columns, console=console, transient=True, disable=hidden, speed_estimate_period=3600)
        self.task = self.bar.add_task("Training", total=steps, completed=done)
        self.losses: list[float] = []
        self.next_line = 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update(self.task, completed=state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        step = f"step {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}"
        if "eval_loss" in logs:
            say(f"{step}  evaluation loss {logs['eval_loss']:.4f}")
        if "loss" not in logs:
            return
        self.losses.append(logs["loss"])
        self.bar.update(self.task, description=f"Loss {logs['loss']:.4f}")
        if state.global_step >= min(self.next_line, state.max_steps):
            mean = sum(self.losses) / len(self.losses)
            say(f"{step}  loss {mean:.4f}  epoch {state.epoch:.2f}  rate {logs['learning_rate']:.2e}")
            self.losses, self.next_line = [], state.global_step + state.max_steps / _LINES
