"""One run of `polyvlm predict`: load the model if there is work for it, divide the work, and write the file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from accelerate.utils import gather_object

from ..data.dataset import Examples
from ..loading.load import load_model
from ..processors.core.processor import MultimodalProcessor
from ..utils.distributed import has_accelerator, on_main, processes, say, with_progress
from .checksums import Checksums
from .feature_cache import FeatureCache
from .feature_files import FeatureFiles
from .predict import SORTED_BATCHES, Prediction, Predictor
from .prediction_file import PredictionFile
from .prompts import for_model


@dataclass(frozen=True)
class PredictionRun:
    model: str
    processor: MultimodalProcessor  # Its task says how the model is asked.
    dtype: str
    quantize: str | None
    compile: bool | None
    batch_size: int
    generate_kwargs: dict[str, float]

    def write(self, examples: Examples, path: Path, overwrite: bool) -> PredictionFile:
        """Complete the file at `path`, which the caller has claimed. All processes call this."""
        checksums = Checksums(self.model, self.processor, self.dtype, self.quantize, self.compile, self.generate_kwargs)
        file = PredictionFile(path, examples, checksums)
        done, errors = (0, []) if overwrite else on_main(file.find_predictions)
        if done:
            say(f"{path} has {done - len(errors):,} of the {len(examples):,} predictions already.")
        if not (indices := [*range(done, len(examples)), *errors]):
            on_main(file.truncate, done)
            return file

        state, files = processes(), FeatureFiles.default()
        device_map = "auto" if state.num_processes == 1 else {"": state.device} if has_accelerator() else None
        model = load_model(self.model, self.dtype, self.quantize, device_map, compile=self.compile)
        features = files and FeatureCache(model, for_model(self.processor, model), files=files)
        predictor = Predictor(model, self.processor, self.batch_size, self.generate_kwargs, features)
        on_main(file.truncate, done)  # Only now, so that a model that fails to load costs no earlier predictions.
        predictions = with_progress(predict_together(predictor, examples, indices), "Predicting", len(indices))
        if state.is_main_process:
            file.append(islice(predictions, len(examples) - done))
            file.correct(predictions)
        else:
            for _ in predictions:
                pass
        return file


def predict_together(
    predictor: Predictor, examples: Examples, indices: Sequence[int]
) -> Iterator[tuple[int, Prediction]]:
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
