"""The trainer of `polyvlm train`, and supervised fine-tuning. DPO and GRPO subclass both."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput
from transformers.utils import ModelOutput

from ..data.checks import Selection
from ..data.layouts import Example
from ..processors.core.messages import parse_messages
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.sequences import TokenSequence
from ..utils.atomic_files import RESUMES
from ..utils.errors import writing
from .cached_trainer import CachedTrainer
from .feature_cache import ItemCollator
from .replies import check_replies
from .scoring import Scorer
from .settings import Settings
from .trainable import TrainableModel

Config = TypeVar("Config", bound=TrainingArguments)


class RunTrainer(CachedTrainer):
    scorer: Scorer | None = None
    is_scored: Callable[[int], bool]  # Whether `scorer` runs at that step.
    has_checkpoint_weights = False

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        output = super().evaluation_loop(*args, **kwargs)
        if self.scorer and output.metrics is not None and self.is_scored(self.state.global_step):
            inputs = self.feature_cache.inputs
            features = self.feature_cache if inputs.frozen and not inputs.trained else None
            with self.accelerator.autocast():
                output.metrics.update(self.scorer(self.accelerator.unwrap_model(self.model), features))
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


class _SupervisedTrainer(RunTrainer):
    def __init__(
        self, model: TrainableModel, config: TrainingArguments, collator: ItemCollator, *data: Selection | None
    ) -> None:
        super().__init__(model, config, collator, *data, processing_class=collator.processor)  # type: ignore[arg-type, misc]
        self._make_cache(model, collator.processor, None)
        collator.inputs = self.feature_cache.inputs
        self.model_accepts_loss_kwargs = True  # The backend's loss takes `num_items_in_batch` for every model.
        self.feature_cache.backend.selects_labels()  # Its check cannot run once the model is sharded.

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self._with_features(super()._prepare_inputs(inputs))

    def compute_loss(self, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super().compute_loss(partial(self._loss, model), *args, **kwargs)  # type: ignore[arg-type]

    def _loss(self, model: torch.nn.Module, /, **inputs: object) -> ModelOutput:
        """The head runs on the labelled positions only, also in evaluation. A long example's logits take gigabytes."""
        output = self.feature_cache.backend.loss(model, **inputs)
        if torch.is_grad_enabled() and not output["loss"].requires_grad:  # Text alone, while only a tower is trained.
            output["loss"] += 0 * sum(weight.sum() for weight in model.parameters() if weight.requires_grad)
        return output


class Supervised:
    def __init__(self, settings: Settings, processor: MultimodalProcessor) -> None:
        self.settings, self.processor = settings, processor
        self._collator()  # It refuses its settings once, and not in every example.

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
        return _SupervisedTrainer(
            model, on_one_gpu(TrainingArguments(**arguments)), self._collator(), training, evaluation
        )

    def _collator(self) -> ItemCollator:
        return ItemCollator(self.processor, self.settings.max_length, self.settings.packing)


def on_one_gpu(config: Config) -> Config:
    """One process spreads the model over its GPUs. `DataParallel` would cut media apart from its examples."""
    config._n_gpu = min(config.n_gpu, 1)
    return config
