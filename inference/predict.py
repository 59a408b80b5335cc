"""`polyvlm.predict`: a reply to each of many examples, computed in batches and given in order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from os import PathLike

from transformers import PreTrainedModel, ProcessorMixin

from ..data.dataset import DataSource, each_example
from ..data.layouts import Example, options_of, question_of
from ..processors.core.processor import MultimodalProcessor
from ..utils.checkpoint_files import without_nones
from ..utils.defaults import BATCH_SIZE
from ..utils.errors import InputError
from .constraints import Schema, grammar_of
from .feature_cache import FeatureCache
from .prompts import encode_prompt, for_model, matching_processor, override_task
from .request import FinishReason, Request
from .runner import Runner
from .runner import is_out_of_memory as is_out_of_memory
from .sampling import asks_for_sampling
from .windows import prepared, prepared_ahead

PlacedExample = tuple[str, Example | InputError]  # As from `each_example`.

SORTED_BATCHES = 4  # The examples of this many batches are prepared at once, and sorted by length.
_PREPARED_BYTES = 2**30  # Fewer are prepared once their media takes this much.
# These would mean something else for each example of a batch.
_NOT_PER_BATCH = {"max_length": "`max_new_tokens`", "min_length": "`min_new_tokens`", "adapter_names": "`set_adapter`"}


@dataclass(frozen=True)
class Prediction:
    """What `predict` gives for one example: either `text`, `finish_reason` and `confidence`, or `error`.

    Attributes:
        finish_reason: "stop", or "length" for a reply that `max_new_tokens` cut off.
        confidence: How sure the model is of the reply, from 0 to 1.
        probabilities: With choices, the probability of each. They sum to 1.
        field_confidence: With a schema for an object, the confidence in each of its fields.
    """

    text: str | None = None
    error: str | None = None
    finish_reason: FinishReason | None = None
    # The last digits of these depend on the batch, so they do not decide whether two predictions are equal.
    confidence: float | None = field(default=None, compare=False)
    probabilities: dict[str, float] | None = field(default=None, compare=False)
    field_confidence: dict[str, float] | None = field(default=None, compare=False)


def predict(
    model: PreTrainedModel,
    processor: ProcessorMixin,
    examples: DataSource | Iterable[object],
    *,
    batch_size: int = BATCH_SIZE,
    schema: Schema | None = None,
    choices: Sequence[str] | None = None,
    fields: Sequence[str] | None = None,
    processor_kwargs: Mapping[str, object] | None = None,
    **generate_kwargs: object,
) -> Iterator[Prediction]:
    """Answer many examples, in batches of similar length. A bad example gets an `error`, and the others go on.

    Args:
        model: A model from `polyvlm.load` or `AutoModelForImageTextToText`, with or without adapters.
        processor: Its processor. Its task gives the prompt, the system prompt and the defaults of the keywords.
        examples: What `read_dataset` takes or returns, or any iterable of examples or of lists of messages. A last
            assistant message is the reference, and the model does not see it.
        batch_size: The most examples in a batch. A batch that runs out of memory is halved.
        schema: A JSON schema, as a dict or a pydantic model, that each reply must follow.
        choices: The texts of which each reply must be one.
        fields: The names for which each reply gives a text or null, as JSON. They also give a default prompt.
        processor_kwargs: Keywords of `apply_chat_template`, such as `enable_thinking` or `fps`.
        **generate_kwargs: Keywords of `generate`. Decoding is greedy unless they ask for sampling, and
            `max_new_tokens` defaults to 1,024.

    Returns:
        An iterator of predictions in the examples' order, each with its `text` and `confidence`, or its `error`.

    Example:
        >>> for prediction in polyvlm.predict(model, processor, "photos.csv", choices=["cat", "dog"]):
        ...     print(prediction.error or prediction.text)
    """
    processor = matching_processor(processor, model)
    processor = override_task(
        processor, schema=schema, choices=choices, fields=fields, processor_kwargs=processor_kwargs
    )
    predictor = Predictor(model, processor, batch_size, generate_kwargs)
    # A stream may block, or reuse its buffer for the next example.
    return predictor.predict(each_example(examples, processor.task), read_ahead=isinstance(examples, Sized | PathLike))


class Predictor:
    """Answers examples as the task of `processor` says, and greedily unless `generate_kwargs` ask for sampling."""

    def __init__(
        self,
        model: PreTrainedModel,
        processor: MultimodalProcessor,
        batch_size: int,
        generate_kwargs: Mapping[str, object],
        features: FeatureCache | None = None,
    ) -> None:
        kwargs = without_nones(generate_kwargs)
        if name := next((name for name in _NOT_PER_BATCH if name in kwargs), None):
            raise InputError(f"`{name}` does not go with batches. Use {_NOT_PER_BATCH[name]}.")
        if "generation_config" not in kwargs:
            kwargs["do_sample"] = asks_for_sampling(kwargs)
        self.runner = Runner(model, for_model(processor, model), batch_size, kwargs, features)
        self.grammar = grammar_of(processor.task.schema, processor.task.choices)

    def predict(self, examples: Iterable[PlacedExample], read_ahead: bool = True) -> Iterator[Prediction]:
        """With `read_ahead`, the next window's media is read and prepared while the model runs."""
        size = SORTED_BATCHES * self.runner.batch_size
        for window in (prepared_ahead if read_ahead else prepared)(examples, size, self._prepare_window):
            yield from self._predict_window(window)

    def _prepare_window(self, examples: Iterable[PlacedExample]) -> list[tuple[str, Request | Prediction]]:
        window: list[tuple[str, Request | Prediction]] = []
        size = 0
        for place, example in examples:
            window.append((place, request := self._request(place, example)))
            if isinstance(request, Request):
                size += sum(tensor.nbytes for item in request.prompt.items for tensor in item.tensors.values())
            if size >= _PREPARED_BYTES:
                break
        return window

    def _request(self, place: str, example: Example | InputError) -> Request | Prediction:
        """The request for a good example, or the error of a bad one."""
        if isinstance(example, InputError):
            return Prediction(error=str(example))
        try:
            prompt = encode_prompt(self.runner.processor, question_of(example), self.grammar, options_of(example))
        except InputError as error:
            return Prediction(error=f"{place}: {error}")
        return self.runner.request(prompt, self.grammar, choices=self.runner.processor.task.choices)

    def _predict_window(self, window: list[tuple[str, Request | Prediction]]) -> Iterator[Prediction]:
        requests = [request for _, request in window if isinstance(request, Request)]
        for place, request in window:
            if isinstance(request, Prediction):
                yield request
                continue
            self.runner.complete(request, requests)
            if isinstance(request.error, InputError):
                yield Prediction(error=f"{place}: {request.error}")
            elif request.error:
                raise request.error
            else:
                confidence = request.confidence(self.runner.processor.task.schema)
                yield Prediction(request.text, finish_reason=request.finish_reason, **confidence)
