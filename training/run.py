"""One run of `polyvlm train`: claim the folder, check the data, train or resume, and leave the result."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PrinterCallback, set_seed
from transformers.integrations import get_available_reporting_integrations

from ..data.checks import Selection
from ..data.dataset import DataSource, Examples
from ..loading.load import absolute, base_of, load_config, load_model, load_processor
from ..modeling.core.causal_lm import MultimodalForCausalLM
from ..processors.core.processor import MultimodalProcessor
from ..utils.defaults import Precision
from ..utils.distributed import has_accelerator, joined_processes, on_main, processes, say
from ..utils.errors import InputError
from .callbacks import Checkpoints, Display
from .fitting import Fitting, available_memory, shards
from .memory import BatchSize, MemoryModel, Plan
from .plot import CURVES
from .run_folder import FORMAT, Errors, RunFolder
from .scoring import Scorer
from .settings import CUSTOMARY_LEARNING_RATE, Settings
from .splits import check_data, check_media, divide
from .supervised import Supervised
from .trainable import make_trainable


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
    config: dict[str, Any] = field(default_factory=dict)  # The command's arguments, for the folder to keep.

    def __post_init__(self) -> None:
        self.checkpointing = has_accelerator() if self.gradient_checkpointing is None else self.gradient_checkpointing
        self.report_to = _parse_trackers(self.report_to)
        processor = load_processor(self.settings.model)
        self.has_default_rate = self.settings.learning_rate is None and not (self.settings.full or self.settings.method)
        self.settings = settings = self.settings.completed()
        # An unknown option is then one error, and not one in every example.
        *_, media_options = processor.sort_arguments(**self.settings.processor_kwargs)
        self.processor = processor.with_defaults(media_options)
        self.folder = RunFolder(self.out)
        self.method = _method_of(settings, self.processor)
        base = base_of(self.settings.model)
        self.base = absolute(base or self.settings.model)
        self.adapter = self.settings.model if base else None

    def execute(
        self,
        data: DataSource,
        eval_data: DataSource | None = None,
        media_root: Path | None = None,
        skip_bad_rows: bool = False,
        overwrite: bool = False,
        split: str | None = None,
    ) -> bool:
        """Train to the end. Returns whether this process has finished the run, and so should report it."""
        if eval_data and self.settings.eval_split:
            raise InputError("--eval-data does not go with --eval-split. Leave one of them out.")
        if self.settings.metrics and not (eval_data or self.settings.eval_split):
            raise InputError(
                "--metric scores held-out examples. Add `--eval-split 0.1`, or name them with --eval-data."
            )
        files = {"data": data, "eval_data": eval_data}
        for source in (self.base, self.settings.model):
            if Path(source).is_absolute() and Path(source).is_relative_to(self.out.resolve()):
                raise InputError(f"{self.out} holds the model that this run starts from. Choose another `--out`.")
        with joined_processes(), ExitStack() as claim:
            reading = media_root, self.settings.columns, self.settings.prompt
            datasets = {"data": Examples(data, *reading, split, self.method.purpose)}
            datasets |= {"eval_data": Examples(eval_data, *reading, None, self.method.purpose)} if eval_data else {}
            on_main(claim.enter_context, self.folder.claim())
            if self.has_default_rate and not overwrite and on_main(self.folder.has_earlier_default_rate):
                self.settings = replace(self.settings, learning_rate=CUSTOMARY_LEARNING_RATE)
            record: dict[str, Any] = {"format": FORMAT, "base_model": self.base, "settings": asdict(self.settings)}
            record |= {name: datasets[name].file if path else None for name, path in files.items()}
            record["default_rate"] = self.has_default_rate
            earlier = None if overwrite else on_main(self.folder.earlier_run, record)
            if earlier and earlier["results"] and on_main(self.folder.has_model):
                say(f"This run is already finished, and {self.out} is left as it is. `--overwrite` starts it again.")
                return False

            done, checkpoint = on_main(self.folder.last_whole_checkpoint) if earlier else (0, None)
            if earlier and checkpoint:
                skipped = on_main(self.folder.skipped_examples) if earlier["rows"]["skipped"] else {}
                on_main(check_media, datasets, checksums := on_main(self.folder.media_checksums))
                batch = BatchSize(**earlier.get("largest_batch", {}))
            else:
                skipped, checksums, batch = check_data(
                    datasets, self.method.sequences, self.settings, self.workers, skip_bad_rows
                )
            training, evaluation = divide(datasets, skipped, self.settings)
            self.method.check(training, evaluation)
            steps = self.settings.total_steps(len(training))
            metrics, limit = self.settings.metrics, self.settings.max_new_tokens
            self.scorer = Scorer(evaluation, self.processor, metrics, limit) if evaluation and metrics else None
            plan = Plan(self.settings, batch, self.checkpointing, processes().device, shards())
            fitting = Fitting(MemoryModel(load_config(self.base)), plan, available_memory())
            on_main(fitting.check)
            claim.enter_context(fitting.advising())
            model = self._load(fitting)
            record |= _extent(model, training, evaluation, skipped) | {
                "largest_batch": batch._asdict(),
                "results": None,
            }
            if checkpoint is None:
                on_main(self.folder.start, record, self.config, skipped, checksums)
            else:
                say(f"Resuming from {checkpoint}.")
                on_main(self.folder.prune, done, self.keep, metrics)
            if done < steps:
                count, resumes = record["trainable_parameters"], "resumes" + " without --overwrite" * overwrite
                say(f"Training {count:,} parameters on {len(training):,} examples for {steps:,} steps.")
                say(f"If it is interrupted, the same command {resumes}.")
                self._train(model, training, evaluation, done, checkpoint)
            on_main(self._finish, steps, record)
            return processes().is_main_process

    def _load(self, fitting: Fitting) -> Any:
        settings, state = self.settings, processes()
        device_map: Any = None  # `Trainer` then moves or shards the model.
        if has_accelerator() and state.num_processes == 1:
            device_map = "auto"
        elif has_accelerator() and settings.quantize:
            device_map = {"": state.device}
        # Small updates to a 16-bit weight would round away, so trained weights are float32, as PEFT's are.
        dtype = Precision.float32 if settings.full else settings.dtype
        model = load_model(self.base, dtype, settings.quantize, device_map)
        fitting.refuse_offloaded(model)
        set_seed(settings.seed)
        return make_trainable(model, settings, self.adapter)

    def _train(
        self,
        model: MultimodalForCausalLM,
        training: Selection,
        evaluation: Selection | None,
        done: int,
        checkpoint: Path | None,
    ) -> None:
        settings, accelerated = self.settings, has_accelerator()
        steps = settings.total_steps(len(training))
        interval = settings.save_steps or min(math.ceil(steps / 10), 200)
        arguments = dict(  # noqa: C408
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
            eval_strategy="steps" if evaluation else "no",
            eval_on_start=bool(evaluation) and not done,
            logging_steps=math.ceil(steps / 1000),
            logging_nan_inf_filter=False,
            disable_tqdm=True,
            report_to=list(self.report_to),
            run_name=self.out.resolve().name,
            log_level_replica="passive",
            use_cache=True,  # `Trainer` writes this into the config that is saved.
            ddp_find_unused_parameters=False,
            use_cpu=not accelerated,
            dataloader_num_workers=self.workers,
            dataloader_pin_memory=accelerated and not torch.backends.mps.is_available(),
        )
        trainer = self.method.trainer(model, arguments, training, evaluation, int(self.feature_cache * 2**30))
        # Only now, since a reference model has the first weights. And not with the checkpoint's config: `Trainer`
        # adds a pad token there, whose embedding would then stop learning.
        for file in checkpoint.glob("model*.safetensors") if checkpoint and settings.full else ():
            model.load_state_dict(load_file(file), strict=False)
            trainer.has_checkpoint_weights = True
        display = Display(done, steps, settings.method)
        trainer.add_callback(Checkpoints(self.folder, self.keep, settings))
        trainer.add_callback(display)
        trainer.remove_callback(PrinterCallback)
        trainer.scorer = self.scorer
        if self.scorer and (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            raise InputError("--metric does not go with FSDP or DeepSpeed. Score the checkpoints with `polyvlm eval`.")
        if trainer.is_fsdp_enabled:  # With any other type, a checkpoint holds no model that loads.
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        with display.bar:
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)

    def _finish(self, steps: int, record: dict[str, Any]) -> None:
        """The result is the last checkpoint, or with metrics the best."""
        metrics = self.settings.metrics or []
        best = self.folder.best_step(steps, metrics)
        last = self.folder.history(steps)[-1]
        results = {"steps": last["step"], "epochs": last["epoch"]} | ({"best_step": best} if best else {})
        history = self.folder.history(best or steps)
        curves = [name for key in CURVES[self.settings.method] for name in (key, f"eval_{key}")]
        for name in (*curves, *(f"eval_{metric}" for metric in metrics)):
            values = [entry[name] for entry in history if name in entry] or [None]
            results |= {f"first_{name}": values[0], name: values[-1]}
        self.folder.finish(self.out / f"checkpoint-{best or steps}", record | {"results": results})
        if best:
            first, score = results[f"first_eval_{metrics[0]}"], results[f"eval_{metrics[0]}"]
            say(f"The result is step {best}, which has the best {metrics[0]}: {score:.4f}. It began at {first:.4f}.")


def _method_of(settings: Settings, processor: MultimodalProcessor) -> Supervised:
    if settings.method is None:
        return Supervised(settings, processor)
    try:
        from .trl_trainers.methods import Preferences, Rewards
    except ImportError as error:
        raise InputError(str(error)) from error
    return (Preferences if settings.method == "dpo" else Rewards)(settings, processor)


def _parse_trackers(texts: Sequence[str]) -> list[str]:
    names = [name for name in " ".join(texts).replace(",", " ").lower().split() if name != "none"]
    installed = get_available_reporting_integrations() if names else []
    if missing := [name for name in names if name not in installed]:
        raise InputError(
            f"--report-to is {missing[0]!r}, which is not installed or is no tracker that `Trainer` knows. Install its "
            f"package, such as tensorboard or wandb. Those installed are: {', '.join(installed) or 'none'}."
        )
    return names


def _extent(
    model: MultimodalForCausalLM, training: Selection, evaluation: Selection | None, skipped: Errors
) -> dict[str, Any]:
    left_out = sum(map(len, skipped.values()))
    return {
        "rows": {"training": len(training), "evaluation": len(evaluation or ()), "skipped": left_out},
        "trainable_parameters": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        "versions": {name: version(name) for name in ("polyvlm", "transformers", "peft", "torch")},
    }
