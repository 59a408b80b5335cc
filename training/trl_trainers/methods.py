"""`polyvlm train --method dpo` and `--method grpo`."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import trl

from ...data.checks import Selection
from ...data.layouts import Example, question_of, references_of
from ...data.values import keyword
from ...evaluation.metrics import METRICS, score_reply
from ...processors.core.messages import parse_messages
from ...processors.core.processor import MultimodalProcessor
from ...processors.core.sequences import TokenSequence
from ...utils.errors import InputError
from ..replies import check_replies
from ..rewards import EXAMPLE, check_arguments, load_reward
from ..settings import Settings
from ..supervised import RunTrainer, Supervised, on_one_gpu
from ..trainable import TrainableModel
from .dpo import DPOTrainer, PreferenceCollator
from .grpo import GRPOTrainer, encode_question

_REFERENCE = "ref"  # TRL's name for its frozen copy of the adapter.


class _TrlRunTrainer(RunTrainer):
    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """`polyvlm export` writes the model card."""

    def _send_telemetry(self) -> None:
        """The command sends no telemetry."""

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Leave the reference adapter out. A run that resumes copies it again from the starting model."""
        super()._save_checkpoint(*args, **kwargs)
        if self.args.should_save:
            shutil.rmtree(self.checkpoint_folder / _REFERENCE, ignore_errors=True)


class _DPOTrainer(_TrlRunTrainer, DPOTrainer):
    pass


class _GRPOTrainer(_TrlRunTrainer, GRPOTrainer):
    def _example_of(self, row: Mapping[str, Any]) -> Example:
        return row[EXAMPLE]


class Preferences(Supervised):
    def sequences(self, example: Example) -> Sequence[TokenSequence]:
        check_replies(parse_messages(example["messages"]), self.processor.task)
        return PreferenceCollator(self.processor).sequences(example)

    def trainer(
        self, model: TrainableModel, arguments: dict[str, Any], training: Selection, evaluation: Selection | None
    ) -> RunTrainer:
        settings = self.settings
        config = on_one_gpu(trl.DPOConfig(**arguments, beta=settings.beta or 0, max_length=settings.max_length))
        data = {"train_dataset": training, "eval_dataset": evaluation, "processing_class": self.processor}
        trainer = _DPOTrainer(model, args=config, **data)
        # `--max-length 1024` is meant to cut, although the trainer takes TRL's default for no limit.
        trainer.data_collator.max_length = settings.max_length
        return trainer


class Rewards(Supervised):
    def __init__(self, settings: Settings, processor: MultimodalProcessor) -> None:
        super().__init__(settings, processor)
        self.rewards = {name: load_reward(name) for name in settings.rewards or ()}
        self.metrics = [name for name in self.rewards if name in METRICS]

    def __getstate__(self) -> dict[str, object]:
        """Spawned workers check the data with a copy of this. They need no reward function, and none can be pickled."""
        return vars(self) | {"rewards": {}}

    def sequences(self, example: Example) -> Sequence[TokenSequence]:
        if self.metrics:
            score_reply("", references_of(example), self.metrics)
        return [encode_question(self.processor, example)]

    def check(self, training: Selection, evaluation: Selection | None) -> None:
        if len(training) < (least := self.settings.batch_size * self.settings.processes):
            raise InputError(f"GRPO needs a whole batch of {least} examples. Lower `--batch-size`, or add examples.")
        for selection in filter(None, (training, evaluation)):
            columns = _Rows(selection).columns
            for name, reward in self.rewards.items():
                check_arguments(name, reward, columns)

    def trainer(
        self, model: TrainableModel, arguments: dict[str, Any], training: Selection, evaluation: Selection | None
    ) -> RunTrainer:
        """TRL counts replies where the command counts examples. A batch's groups are sampled together."""
        settings, group = self.settings, self.settings.num_generations or 1
        arguments = arguments | {
            "gradient_accumulation_steps": arguments["gradient_accumulation_steps"] * group,
            "per_device_eval_batch_size": settings.batch_size * group,
            "steps_per_generation": group,
            "num_generations": group,
            "num_generations_eval": 1,
            "max_completion_length": settings.max_new_tokens,
            "temperature": settings.temperature,
            "beta": settings.beta,
            "disable_dropout": True,
            "pad_to_multiple_of": None,
        }
        config, rows = on_one_gpu(trl.GRPOConfig(**arguments)), (_Rows(training), evaluation and _Rows(evaluation))
        return _GRPOTrainer(model, list(self.rewards.values()), config, *rows, self.processor)


@dataclass
class _Rows:
    """Each example's prompt, beside its cells. A column such as `Answer` is also given as `answer`."""

    selection: Selection

    def __post_init__(self) -> None:
        names = (name for index in self.selection.indices for name in self._cells(index))
        self.columns = dict.fromkeys([*(name for name in names if name not in ("prompt", "completion")), EXAMPLE])

    def __len__(self) -> int:
        return len(self.selection)

    def __getitem__(self, position: int) -> dict[str, Any]:
        example, cells = self.selection[position], self._cells(self.selection.indices[position])
        return {name: cells.get(name) for name in self.columns} | {"prompt": question_of(example), EXAMPLE: example}

    def _cells(self, index: int) -> dict[str, object]:
        record = self.selection.examples.record(index)
        return {spell(name): value for spell in (keyword, str) for name, value in record.items()}
