"""The trainer of `polyvlm train`, and supervised fine-tuning. DPO and GRPO subclass both."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from transformers import BatchFeature, Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from ..data.checks import Selection
from ..data.layouts import Example
from ..processors.core.messages import parse_messages
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.sequences import TokenSequence
from ..utils.atomic_files import RESUMES
from ..utils.errors import writing
from .feature_cache import FeatureCache, ItemCollator
from .replies import check_replies
from .scoring import Scorer
from .settings import Settings
from .trainable import TrainableModel

Config = TypeVar("Config", bound=TrainingArguments)


class RunTrainer(Trainer):
    feature_cache: FeatureCache
    scorer: Scorer | None = None
    has_checkpoint_weights = False

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        output = super().evaluation_loop(*args, **kwargs)
        if self.scorer and output.metrics is not None:
            with self.accelerator.autocast():
                output.metrics.update(self.scorer(self.accelerator.unwrap_model(self.model)))
        return output

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if not self.has_checkpoint_weights:
            super()._load_from_checkpoint(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with writing(self.checkpoint_folder, RESUMES, Exception):
            super()._save_checkpoint(*args, **kwargs)

    @property
    def checkpoint_folder(self) -> Path:
        return Path(self.args.output_dir or "", f"checkpoint-{self.state.global_step}")


class Supervised:
    def __init__(self, settings: Settings, processor: MultimodalProcessor) -> None:
        self.settings, self.processor = settings, processor

    def sequences(self, example: Example) -> Sequence[TokenSequence]:
        """The token sequences that training makes of `example`. The check of the data calls this."""
        check_replies(parse_messages(example["messages"]), self.processor.task)
        return [self._collator().encode(example)]

    def check(self, training: Selection, evaluation: Selection | None) -> None:
        """Refuse a dataset that this method cannot use, although each example is good."""

    def trainer(
        self, model: TrainableModel, arguments: dict[str, Any], training: Selection, evaluation: Selection | None
    ) -> RunTrainer:
        """`arguments` are the keywords of `TrainingArguments`."""
        config, collator = on_one_gpu(TrainingArguments(**arguments)), self._collator()
        trainer = RunTrainer(model, config, collator, training, evaluation, self.processor)  # type: ignore[arg-type]
        trainer.feature_cache = FeatureCache(model, 0).attach()
        # Where weights are sharded, all processes must run the same encoders.
        if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            collator.frozen = trainer.feature_cache.modalities
        return trainer

    def _collator(self) -> ItemCollator:
        return _LossCollator(self.processor, self.settings.max_length, self.settings.packing)


def on_one_gpu(config: Config) -> Config:
    """One process spreads the model over its GPUs. `DataParallel` would cut media apart from its examples."""
    config._n_gpu = min(config.n_gpu, 1)
    return config


class _LossCollator(ItemCollator):
    """Asks the model for the loss alone, also in evaluation. The logits of a long example take gigabytes."""

    def __call__(self, rows: Any) -> BatchFeature:
        batch = super().__call__(rows)
        batch["skip_logits"] = True
        return batch
