"""One run of `polyvlm predict`: load the model if there is work for it, divide the work, and write the file."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from accelerate.utils import gather_object

from ..data.dataset import Examples
from ..loading.load import absolute, load_model
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import Task
from ..utils.distributed import has_accelerator, on_main, processes, say, with_progress
from .checksums import Checksums, ModelChecksums
from .feature_cache import FeatureCache
from .feature_files import FeatureFiles
from .predict import SORTED_BATCHES, Prediction, Predictor
from .prediction_file import PredictionFile
from .prompts import for_model
from .summary import describe_input

Predictions = Generator[tuple[int, Prediction], None, None]


class Run(ABC):
    """A model, be it a local one or a server's, and how it is asked."""

    @property
    @abstractmethod
    def task(self) -> Task: ...

    @property
    @abstractmethod
    def name(self) -> str:
        """What the results call the model."""

    @property
    def may_hide_new_weights(self) -> bool:
        """Whether a retrained model can stand behind this name without changing a checksum."""
        return False

    @abstractmethod
    def describe(self, examples: Examples | None = None) -> str:
        """How the model is asked, and what `examples` were taken to mean."""

    @abstractmethod
    def checksums(self) -> Checksums: ...

    @abstractmethod
    def start(self, examples: Examples, indices: Sequence[int]) -> Predictions:
        """Get ready, and return each of `indices` with its prediction, in order and in all processes."""

    def write(self, examples: Examples, path: Path, overwrite: bool) -> PredictionFile:
        """Complete the file at `path`, which the caller has claimed. All processes call this."""
        file = PredictionFile(path, examples, self.checksums())
        done, errors = (0, []) if overwrite else on_main(file.find_predictions)
        if done:
            say(f"{path} has {done - len(errors):,} of the {len(examples):,} predictions already.")
        if not (indices := [*range(done, len(examples)), *errors]):
            on_main(file.truncate, done)
            return file

        with closing(self.start(examples, indices)) as started:
            predictions = with_progress(started, "Predicting", len(indices))
            first = next(predictions)
            on_main(file.truncate, done)  # Only now, so that a model that fails at once costs no earlier predictions.
            predictions = chain([first], predictions)
            if processes().is_main_process:
                file.append(islice(predictions, len(examples) - done))
                file.correct(predictions)
            else:
                for _ in predictions:
                    pass
        return file


@dataclass(frozen=True)
class PredictionRun(Run):
    """A local model."""

    model: str
    processor: MultimodalProcessor  # Its task says how the model is asked.
    dtype: str
    quantize: str | None
    compile: bool | None
    batch_size: int
    generate_kwargs: dict[str, float]

    @property
    def task(self) -> Task:
        return self.processor.task

    @property
    def name(self) -> str:
        return absolute(self.model)

    def describe(self, examples: Examples | None = None) -> str:
        return self.task.describe() if examples is None else describe_input(examples, self.processor)

    def checksums(self) -> Checksums:
        return ModelChecksums(self.model, self.processor, self.dtype, self.quantize, self.compile, self.generate_kwargs)

    def start(self, examples: Examples, indices: Sequence[int]) -> Predictions:
        state, files = processes(), FeatureFiles.default()
        device_map = "auto" if state.num_processes == 1 else {"": state.device} if has_accelerator() else None
        model = load_model(self.model, self.dtype, self.quantize, device_map, compile=self.compile)
        features = FeatureCache(model, for_model(self.processor, model), files=files) if files else None
        predictor = Predictor(model, self.processor, self.batch_size, self.generate_kwargs, features)
        return predict_together(predictor, examples, indices)


def predict_together(predictor: Predictor, examples: Examples, indices: Sequence[int]) -> Predictions:
    """Each process answers a share of the examples, and all get every index with its prediction, in order."""
    rank, count = processes().process_index, processes().num_processes
    if count == 1:
        yield from zip(indices, predictor.predict(examples.each(indices)), strict=True)
        return
    step = SORTED_BATCHES * predictor.runner.batch_size * count
    predictions = predictor.predict(examples.each(indices[rank::count]))
    for part in (indices[start : start + step] for start in range(0, len(indices), step)):
        shares = gather_object([list(islice(predictions, len(part[rank::count])))])
        yield from ((index, shares[place % count][place // count]) for place, index in enumerate(part))
