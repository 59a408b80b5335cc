"""One run of `polyvlm train`: claim the folder, check the data, train or resume, and leave the result."""

import json
import math
import shlex
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from transformers import BatchFeature, PrinterCallback, Trainer, TrainingArguments, set_seed

from ..configs.errors import InputError
from ..training.checks import Selection
from ..training.dataset import Rows
from ..training.feature_cache import FeatureCache, ItemCollator
from ..training.run_folder import FORMAT, PLOT, Faults, RunFolder
from ..training.settings import Settings
from ..training.trainable import make_trainable
from .loading import Precision, absolute, base_of, load_model
from .train_callbacks import Checkpoints, Display
from .train_data import check_data, describe_file, divide
from .train_processes import has_accelerator, joined_processes, on_main, processes, say


@dataclass
class Run:
    """Besides `settings`, it holds the choices that may change when a run resumes."""

    settings: Settings
    processor: Any
    out: Path
    keep: int
    workers: int
    recompute: bool | None
    cache_bytes: int

    def __post_init__(self) -> None:
        self.folder = RunFolder(self.out)
        self.collator = _LossCollator(
            self.processor, self.settings.max_length, self.settings.packing, match_inference=True
        )
        base = base_of(self.settings.model)
        self.base = absolute(base or self.settings.model)
        self.adapter = self.settings.model if base else None

    def execute(
        self, files: dict[str, Path | None], media_root: Path | None, skip_bad_rows: bool, overwrite: bool
    ) -> None:
        """`files` has the paths of `data` and `eval_data`."""
        for source in (self.base, self.settings.model):
            if Path(source).is_absolute() and Path(source).is_relative_to(self.out.resolve()):
                raise InputError(f"{self.out} holds the model that this run starts from. Choose another `--out`.")
        with joined_processes(), ExitStack() as claim:
            datasets = {name: Rows(path, media_root) for name, path in files.items() if path}
            record: dict[str, Any] = {"format": FORMAT, "base_model": self.base, "settings": asdict(self.settings)}
            record |= {name: path and on_main(describe_file, path) for name, path in files.items()}
            on_main(claim.enter_context, self.folder.claim())
            earlier = None if overwrite else on_main(self.folder.earlier_run, record)
            if earlier and earlier["results"] and on_main(self.folder.has_model):
                say(f"This run is already finished, and {self.out} is left as it is. `--overwrite` starts it again.")
                return

            done, checkpoint = on_main(self.folder.last_whole_checkpoint) if earlier else (0, None)
            if earlier and checkpoint:
                skipped = on_main(self.folder.skipped_rows) if earlier["rows"]["skipped"] else {}
            else:
                skipped = check_data(datasets, self.collator, self.settings, self.workers, skip_bad_rows)
            training, evaluation = divide(datasets, skipped, self.settings)
            steps = self.settings.total_steps(len(training))
            model = self._load(checkpoint)
            record |= _extent(model, training, evaluation, skipped) | {"results": None}
            if checkpoint is None:
                on_main(self.folder.start, record, skipped)
            else:
                say(f"Resuming from {checkpoint}.")
                on_main(self.folder.prune, done, self.keep)
            if done < steps:
                say(
                    f"Training {record['trainable_parameters']:,} parameters on {len(training):,} rows for {steps:,} "
                    "steps. If it is interrupted, the same command resumes"
                    + (" without --overwrite." if overwrite else ".")
                )
                self._train(model, training, evaluation, done, checkpoint)
            on_main(self._finish, self.out / f"checkpoint-{steps}", record)

    def _load(self, checkpoint: Path | None) -> Any:
        settings, state = self.settings, processes()
        device_map: Any = None  # `Trainer` then moves or shards the model.
        if has_accelerator() and state.num_processes == 1:
            device_map = "auto"
        elif has_accelerator() and settings.quantize:
            device_map = {"": state.device}
        # Small updates to a 16-bit weight would round away, so trained weights are float32, as PEFT's are.
        dtype = Precision.float32 if settings.full else settings.dtype
        model = load_model(self.base, dtype, settings.quantize, device_map)
        set_seed(settings.seed)
        model = make_trainable(model, settings, self.adapter)
        # Not with the checkpoint's config: `Trainer` adds a pad token there, whose embedding would then stop learning.
        for file in checkpoint.glob("model*.safetensors") if checkpoint and settings.full else ():
            model.load_state_dict(load_file(file), strict=False)
        return model

    def _train(
        self, model: Any, training: Selection, evaluation: Selection | None, done: int, checkpoint: Path | None
    ) -> None:
        settings, accelerated = self.settings, has_accelerator()
        steps = settings.total_steps(len(training))
        interval = settings.save_steps or min(math.ceil(steps / 10), 200)
        arguments = TrainingArguments(
            str(self.out),
            max_steps=steps,
            per_device_train_batch_size=settings.batch_size,
            per_device_eval_batch_size=settings.batch_size,
            gradient_accumulation_steps=settings.accumulate,
            learning_rate=settings.learning_rate,
            lr_scheduler_type="constant_with_warmup" if settings.schedule == "constant" else str(settings.schedule),
            warmup_steps=int(settings.warmup * steps),  # Rounded down, since the first step of a warm-up has rate 0.
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
            seed=settings.seed,
            data_seed=settings.seed,
            bf16=settings.dtype == Precision.bfloat16,
            fp16=settings.dtype == Precision.float16,
            activation_checkpointing=accelerated if self.recompute is None else self.recompute,
            save_steps=interval,
            eval_steps=interval,
            eval_strategy="steps" if evaluation else "no",
            eval_on_start=bool(evaluation) and not done,
            logging_steps=math.ceil(steps / 1000),
            logging_nan_inf_filter=False,
            disable_tqdm=True,
            log_level_replica="passive",
            use_cache=True,  # `Trainer` writes this into the config that is saved.
            ddp_find_unused_parameters=False,
            use_cpu=not accelerated,
            dataloader_num_workers=self.workers,
            dataloader_pin_memory=accelerated,
        )
        # One process spreads the model over its GPUs. `DataParallel` would cut media apart from its rows.
        arguments._n_gpu = min(arguments.n_gpu, 1)
        display = Display(done, steps)
        callbacks = [Checkpoints(self.folder, self.keep), display]
        kind = _LoadedTrainer if settings.full else Trainer
        trainer = kind(model, arguments, self.collator, training, evaluation, self.processor, callbacks=callbacks)
        trainer.remove_callback(PrinterCallback)
        if trainer.is_fsdp_enabled:  # With any other type, a checkpoint holds no model that loads.
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        elif not trainer.is_deepspeed_enabled:  # Where weights are sharded, all processes must run the same encoders.
            self.collator.frozen = FeatureCache(model, self.cache_bytes).modalities
        with display.bar:
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))

    def _finish(self, checkpoint: Path, record: dict[str, Any]) -> None:
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
        results = {"steps": state["global_step"], "epochs": state["epoch"]}
        for name in ("loss", "eval_loss"):
            losses = [entry[name] for entry in state["log_history"] if name in entry] or [None]
            results |= {f"first_{name}": losses[0], name: losses[-1]}
        self.folder.finish(checkpoint, record | {"results": results})
        quantize = ["--quantize", self.settings.quantize] if self.settings.quantize else []
        say(f"Done. The result is in {self.out}, and {self.out / PLOT} shows the loss.")
        say(f"Try it: {shlex.join(['polyvlm', 'chat', str(self.out), *quantize])}")


class _LoadedTrainer(Trainer):
    """For a model that has the checkpoint's weights already. `Trainer` fails on a config with scaled rotations."""

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        pass


class _LossCollator(ItemCollator):
    """Evaluation needs no logits either, and those of a long row take gigabytes."""

    def __call__(self, rows: Any) -> BatchFeature:
        batch = super().__call__(rows)
        batch["skip_logits"] = True
        return batch


def _extent(model: Any, training: Selection, evaluation: Selection | None, skipped: Faults) -> dict[str, Any]:
    return {
        "rows": {
            "training": len(training),
            "evaluation": len(evaluation or ()),
            "skipped": sum(map(len, skipped.values())),
        },
        "trainable_parameters": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        "versions": {name: version(name) for name in ("polyvlm", "transformers", "peft", "torch")},
    }
