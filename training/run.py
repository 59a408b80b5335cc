"""One run of `polyvlm train`: claim the folder, make a plan, train or resume, and leave the result."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PrinterCallback, set_seed
from transformers.integrations import get_available_reporting_integrations

from ..inference.feature_files import FeatureFiles
from ..loading.load import DeviceMap, base_of, load_config, load_model
from ..loading.run_record import RunRecord
from ..modeling.backends.choice import backend_of
from ..utils.defaults import Precision
from ..utils.distributed import has_accelerator, joined_processes, on_main, processes, say
from ..utils.errors import InputError
from .callbacks import Checkpoints, Display, EarlyStopping
from .memory import BatchSize, MemoryModel, Workload
from .memory_check import MemoryCheck, available_memory, shards
from .plan import RunData, RunPlan, plan_run
from .plot import CURVES
from .run_folder import RunFolder
from .settings import Settings
from .trainable import TrainableModel, make_trainable

_MOST_STEPS_BETWEEN_CHECKPOINTS = 200


@dataclass
class Run:
    """Besides `settings`, it holds the choices that may change when a run resumes."""

    settings: Settings
    out: Path
    keep: int = 3
    workers: int = 0
    gradient_checkpointing: bool | None = None
    feature_cache: float = 4  # In GiB.
    report_to: Sequence[str] = ()
    config: dict[str, Any] = field(default_factory=dict)  # The command's arguments, for training.yaml.

    def __post_init__(self) -> None:
        self.checkpointing = has_accelerator() if self.gradient_checkpointing is None else self.gradient_checkpointing
        self.report_to = _parse_trackers(self.report_to)
        self.folder, self.feature_files = RunFolder(self.out), FeatureFiles.default()

    def execute(self, data: RunData, overwrite: bool = False) -> bool:
        """Train to the end. Returns whether this process has finished the run, and so should report it."""
        with joined_processes(), ExitStack() as claim:
            on_main(claim.enter_context, self.folder.claim())
            plan = plan_run(self.settings, data, self.folder, overwrite, self.workers)
            if plan is None:
                say(f"This run is already finished, and {self.out} is left as it is. `--overwrite` starts it again.")
                return False
            record = self._train(plan, overwrite)
            on_main(self._finish, plan, record)
            return processes().is_main_process

    def _train(self, plan: RunPlan, overwrite: bool) -> RunRecord:
        """Load the model and take the remaining steps. The folder changes only once the model has loaded."""
        batch = BatchSize(**plan.record.largest_batch)
        workload = Workload(plan.settings, batch, self.checkpointing, processes().device, shards())
        memory = MemoryCheck(MemoryModel(load_config(plan.record.base_model)), workload, available_memory())
        memory.report()
        with memory.explaining_errors():
            model = _load(plan, memory)
            count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
            record = replace(plan.record, trainable_parameters=count)
            if plan.checkpoint is None:
                on_main(self.folder.start, record, self.config, plan.checked)
            else:
                say(f"Resuming from {plan.checkpoint}.")
                on_main(self.folder.prune, plan.done, self.keep, plan.settings.metrics)
            if plan.done < plan.steps:
                say(f"Training {count:,} parameters on {len(plan.training):,} examples for {plan.steps:,} steps.")
                if record.early_stopping_loss:
                    say("That is more epochs than a large dataset gets. The run stops early once it has learned.")
                if plan.checked.held_out:
                    say(f"Another {len(plan.checked.held_out):,} are held out. `--eval-split 0` trains on them too.")
                say(f"If it is interrupted, the same command resumes{' without --overwrite' if overwrite else ''}.")
                self._run_trainer(plan, model)
        return record

    def _run_trainer(self, plan: RunPlan, model: TrainableModel) -> None:
        trainer = plan.method.trainer(model, self._arguments(plan, model), plan.training, plan.evaluation)
        trainer.feature_cache.budget = int(self.feature_cache * 2**30)
        trainer.feature_cache.files = self.feature_files
        if plan.checkpoint and plan.settings.full:
            # The weights load only now, because the reference model must copy the first ones. The checkpoint's config
            # is not used: `Trainer` adds a pad token to it, whose embedding would then stop learning.
            _load_weights(model, plan.checkpoint)
            trainer.has_checkpoint_weights = True
        display = Display(plan.done, plan.steps, plan.settings.method)
        trainer.add_callback(Checkpoints(self.folder, self.keep, plan.settings))
        trainer.add_callback(EarlyStopping(plan.record.early_stopping_loss))
        trainer.add_callback(display)
        trainer.remove_callback(PrinterCallback)
        if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            trainer.scorer, trainer.is_scored = plan.scorer, plan.is_scored
        elif plan.scorer and not plan.has_default_metric:
            raise InputError("--metric does not go with FSDP or DeepSpeed. Score the checkpoints with `polyvlm eval`.")
        if trainer.is_fsdp_enabled:  # With any other type, a checkpoint holds no model that loads.
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        with display.bar:
            trainer.train(resume_from_checkpoint=str(plan.checkpoint) if plan.checkpoint else None)

    def _arguments(self, plan: RunPlan, model: TrainableModel) -> dict[str, Any]:
        """The keywords of `TrainingArguments`."""
        settings, steps, accelerated = plan.settings, plan.steps, has_accelerator()
        interval = settings.save_steps or min(math.ceil(steps / 10), _MOST_STEPS_BETWEEN_CHECKPOINTS)
        return dict(  # noqa: C408
            output_dir=str(self.out),
            max_steps=steps,
            per_device_train_batch_size=settings.batch_size,
            per_device_eval_batch_size=settings.batch_size,
            gradient_accumulation_steps=settings.accumulate,
            learning_rate=settings.learning_rate or 0,
            lr_scheduler_type="constant_with_warmup" if settings.schedule == "constant" else str(settings.schedule),
            warmup_steps=int(settings.warmup * steps),  # Rounded down, since the first step of a warm-up has rate 0.
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
            seed=settings.seed,
            data_seed=settings.seed,
            bf16=settings.dtype == Precision.bfloat16,
            fp16=settings.dtype == Precision.float16,
            activation_checkpointing=self.checkpointing,
            save_steps=interval,
            eval_steps=interval,
            eval_strategy="steps" if plan.evaluation else "no",
            eval_on_start=bool(plan.evaluation) and not plan.done,
            logging_steps=math.ceil(steps / 1000),
            logging_nan_inf_filter=False,
            remove_unused_columns=False,
            disable_tqdm=True,
            report_to=list(self.report_to),
            run_name=self.out.resolve().name,
            log_level_replica="passive",
            use_cache=True,  # `Trainer` writes this into the config that is saved.
            ddp_find_unused_parameters=backend_of(model).is_stock,  # Our classes link every trained weight.
            use_cpu=not accelerated,
            dataloader_num_workers=self.workers,
            dataloader_pin_memory=accelerated and not torch.backends.mps.is_available(),
        )

    def _finish(self, plan: RunPlan, record: RunRecord) -> None:
        """Copy out the last checkpoint, or with metrics the best one, and record its results."""
        metrics = plan.settings.metrics or []
        steps, _ = self.folder.last_complete_checkpoint()
        best = self.folder.best_step(steps, metrics) if plan.keeps_best else None
        last = self.folder.history(steps)[-1]
        results: dict[str, float | None] = {"steps": last["step"], "epochs": last["epoch"]}
        results |= {"best_step": best} if best else {}
        history = self.folder.history(best or steps)
        curves = [name for key in CURVES[plan.settings.method] for name in (key, f"eval_{key}")]
        for name in (*curves, *(f"eval_{metric}" for metric in metrics)):
            values = [entry[name] for entry in history if name in entry]
            results[f"first_{name}"], results[name] = (values[0], values[-1]) if values else (None, None)
        if plan.scorer:
            results |= plan.scorer.constant_score()
            results |= {} if plan.keeps_best else {f"first_eval_{metrics[0]}": None}
        self.folder.finish(best or steps, replace(record, results=results))
        if best:
            say(f"The result is step {best}, which has the best {metrics[0]}.")


def _load(plan: RunPlan, memory: MemoryCheck) -> TrainableModel:
    settings, state = plan.settings, processes()
    device_map: DeviceMap = None  # `Trainer` then moves or shards the model.
    if has_accelerator() and state.num_processes == 1:
        device_map = "auto"
    elif has_accelerator() and settings.quantize:
        device_map = {"": state.device}
    # Small updates to a 16-bit weight would round away, so trained weights are float32, as PEFT's are.
    dtype = Precision.float32 if settings.full else settings.dtype
    model = load_model(plan.record.base_model, dtype, settings.quantize, device_map)
    memory.refuse_offloaded(model)
    set_seed(settings.seed)
    return make_trainable(model, settings, adapter=settings.model if base_of(settings.model) else None)


def _load_weights(model: TrainableModel, checkpoint: Path) -> None:
    """Some stock models are saved under older names than their modules have, which only `from_pretrained` maps."""
    if backend_of(model).is_stock:
        model.load_state_dict(load_model(str(checkpoint), Precision.float32, None, None).state_dict())
        return
    for file in checkpoint.glob("model*.safetensors"):
        model.load_state_dict(load_file(file), strict=False)


def _parse_trackers(texts: Sequence[str]) -> list[str]:
    names = [name for name in " ".join(texts).replace(",", " ").lower().split() if name != "none"]
    installed = get_available_reporting_integrations() if names else []
    if missing := [name for name in names if name not in installed]:
        raise InputError(
            f"--report-to is {missing[0]!r}, which is not installed or is no tracker that `Trainer` knows. Install its "
            f"package, such as tensorboard or wandb. Those installed are: {', '.join(installed) or 'none'}."
        )
    return names
