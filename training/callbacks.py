"""What `polyvlm train` adds to `Trainer`: checkpoints that survive a kill, and a display of progress."""

import math
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..utils.atomic_files import replacing
from ..utils.defaults import METRIC_NAMES
from ..utils.distributed import on_main, processes, say
from ..utils.errors import InputError
from .checkpoints import mark_complete
from .defaults import has_learned
from .plot import CURVES, save_plot
from .run_folder import PLOT, RunFolder
from .settings import Settings

_LINES = 50  # About how often a run prints its loss.


class Checkpoints(TrainerCallback):
    """Marks a checkpoint as complete once all processes have written to it, and only then removes older ones."""

    def __init__(self, folder: RunFolder, keep: int, settings: Settings) -> None:
        self.folder, self.keep, self.settings = folder, keep, settings

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        control.should_log |= control.should_save

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        # In float16 a gradient may overflow; the scaler then leaves that step out.
        watched = ("loss", "eval_loss") if args.fp16 else ("loss", "eval_loss", "grad_norm")
        if not all(math.isfinite(logs.get(name, 0)) for name in watched):
            raise InputError(
                f"the loss or its gradient is not a finite number at step {state.global_step}. Lower "
                "`--learning-rate`, or use a wider `--dtype`. Earlier checkpoints are kept."
            )

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        processes().wait_for_everyone()
        on_main(self._complete, state)

    def _complete(self, state: TrainerState) -> None:
        with replacing(self.folder.path / PLOT) as draft:
            save_plot(state.log_history, state.max_steps, self.settings.method, draft)
        mark_complete(self.folder.path / f"checkpoint-{state.global_step}")
        self.folder.prune(state.global_step, self.keep, self.settings.metrics)


class EarlyStopping(TrainerCallback):
    """Ends a run at the first checkpoint at which it has learned its examples."""

    def __init__(self, loss: float | None) -> None:
        self.loss = loss

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step < state.max_steps and has_learned(state.log_history, self.loss):
            say(f"The model has learned its examples, so the run stops at step {state.global_step}.")
            control.should_training_stop = True


class Display(TrainerCallback):
    """Prints the values of the method's curves, and shows a progress bar at a terminal."""

    def __init__(self, done: int, steps: int, method: str | None) -> None:
        console = Console()
        hidden = not (console.is_terminal and processes().is_main_process)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self.bar = Progress(*columns, console=console, transient=True, disable=hidden, speed_estimate_period=3600)
        self.task = self.bar.add_task("Training", total=steps, completed=done)
        self.curves = CURVES[method]
        self.logs: list[dict[str, float]] = []
        self.next_line = 0.0

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.bar.update(self.task, completed=state.global_step)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        step = f"step {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}"
        if "eval_loss" in logs:
            scores = "".join(f"  {name} {logs[f'eval_{name}']:.4f}" for name in METRIC_NAMES if f"eval_{name}" in logs)
            say(f"{step}  evaluation {self._means([logs], 'eval_')}{scores}")
        if "loss" not in logs:
            return
        self.logs.append(logs)
        self.bar.update(self.task, description=self._means([logs]).partition("  ")[0].capitalize())
        if state.global_step >= min(self.next_line, state.max_steps):
            say(f"{step}  {self._means(self.logs)}  epoch {state.epoch:.2f}  rate {logs['learning_rate']:.2e}")
            self.logs, self.next_line = [], state.global_step + state.max_steps / _LINES

    def _means(self, logs: list[dict[str, float]], prefix: str = "") -> str:
        values = {name: [entry.get(prefix + key) for entry in logs] for key, name in self.curves.items()}
        known = {name: [value for value in found if value is not None] or [math.nan] for name, found in values.items()}
        return "  ".join(f"{name} {fmean(found):.4f}" for name, found in known.items())
