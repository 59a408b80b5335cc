"""Scoring generated replies on the held-out examples during a run, and finding the best checkpoint."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from ..data.checks import Selection
from ..data.layouts import references_of
from ..evaluation.baseline import best_constant
from ..evaluation.metrics import evaluate, merit, score_reply
from ..inference.feature_cache import FeatureCache
from ..inference.predict import Predictor
from ..inference.run import predict_together
from ..loading.run_record import RunRecord
from ..processors.core.processor import MultimodalProcessor
from ..utils.defaults import BATCH_SIZE
from ..utils.errors import InputError, located

_SPARE_TOKENS = 32


@dataclass
class Scorer:
    held_out: Selection
    processor: MultimodalProcessor
    metrics: Sequence[str]
    max_new_tokens: int | None

    def __post_init__(self) -> None:
        examples = self.held_out.examples
        self.references = [references_of(examples[index]) for index in self.held_out.indices]
        for index, references in zip(self.held_out.indices, self.references, strict=True):
            with located(examples.place(index)):
                score_reply("", references, self.metrics)
        # An untrained model may go on and on, and a reply that is far longer than any reference is wrong anyway.
        longest = max(len(self.processor.tokenizer.tokenize(text)) for texts in self.references for text in texts)
        self.max_new_tokens = self.max_new_tokens or 2 * longest + _SPARE_TOKENS

    def __call__(self, model: PreTrainedModel, features: FeatureCache | None) -> dict[str, float]:
        """The scores under the names that `Trainer` logs. All processes call this."""
        kwargs = {"max_new_tokens": self.max_new_tokens}
        predictor = Predictor(model, self.processor, BATCH_SIZE, kwargs, features)
        predictions = [
            answer for _, answer in predict_together(predictor, self.held_out.examples, self.held_out.indices)
        ]
        if error := next((answer.error for answer in predictions if answer.error), None):
            raise InputError(f"a score needs a reply to each held-out example, but {error}")
        scores = evaluate(predictions, self.references, self.metrics, choices=self.processor.task.choices)
        return {f"eval_{name}": value for name, value in scores.items()}

    def constant_score(self) -> dict[str, float]:
        """What giving every example the same answer scores at best in the first metric, under its name in a record."""
        metric = self.metrics[0]
        return {f"constant_{metric}": best_constant(self.references, metric, choices=self.processor.task.choices)[1]}


def best_step(history: Sequence[dict[str, float]], metrics: Sequence[str], steps: Collection[int]) -> int | None:
    """The one of `steps` with the best first metric. The other metrics, and then the loss, break ties."""
    entries = [entry for entry in history if entry["step"] in steps and f"eval_{metrics[0]}" in entry]

    def rank(entry: dict[str, float]) -> list[float]:
        return [*(merit(name, entry[f"eval_{name}"]) for name in metrics), -entry["eval_loss"]]

    return int(max(entries, key=rank)["step"]) if entries else None


def describe_score(record: RunRecord) -> str | None:
    """The sentences with which a finished run ends, or None if it was not scored."""
    results, metric = record.results or {}, (record.settings.get("metrics") or [""])[0]
    first, score, constant = (results.get(f"{prefix}_{metric}") for prefix in ("first_eval", "eval", "constant"))
    if score is None or constant is None:
        return None
    text = f"On the {record.rows['evaluation']:,} held-out examples, {metric} is {score:.1%}."
    text += "" if first is None else f" It began at {first:.1%}."
    if merit(metric, score) > merit(metric, constant):
        return f"{text} A constant answer gets {constant:.1%}."
    return (
        f"{text} That is no better than a constant answer, which gets {constant:.1%}, so nothing shows that the model "
        "has learned the task. Check the labels, add examples, or train for more steps."
    )
