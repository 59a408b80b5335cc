"""One run of `polyvlm predict`: load the model if there is work for it, share that out, and write the file."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from rich.console import Console

from ..data.dataset import Examples
from ..loading.load import absolute, base_of, load_model, load_processor
from ..utils.atomic_files import RESUMES, locked
from ..utils.checkpoint_files import read_json
from ..utils.defaults import BATCH_SIZE, Precision
from ..utils.distributed import Entry, has_accelerator, on_main, processes, say, with_bar
from ..utils.errors import InputError, writing
from .constraints import without_thinking
from .predict import SORTED_BATCHES, Prediction, Predictor
from .prediction_file import PredictionFile


@dataclass(frozen=True)
class PredictionRun:
    model: str
    dtype: str = Precision.auto
    quantize: str | None = None
    compile: bool = False
    batch_size: int = BATCH_SIZE
    grammar: str | None = None
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    generate_kwargs: dict[str, Any] = field(default_factory=dict)

    def write(self, examples: Examples, path: Path, overwrite: bool) -> PredictionFile:
        """Complete the file at `path`. All processes call this."""
        processor = load_processor(self.model)
        options = trained_options(self.model) | self.processor_kwargs
        processor.sort_arguments(**without_thinking(options) if self.grammar else options)
        settings = [_identity(self.model), self.dtype, self.quantize, self.grammar, options, self.generate_kwargs]
        if self.compile and self.quantize:  # Its head is in 8 bits. Otherwise compiling changes only the rounding.
            settings.append("compile")
        file = PredictionFile(path, examples, settings)
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. Give `--out` a name such as predictions.jsonl.")
        with ExitStack() as claim:
            with writing(path, RESUMES):
                path.parent.mkdir(parents=True, exist_ok=True)
                on_main(claim.enter_context, locked(path.with_name(f".{path.name}.lock"), path))
            done, errors = on_main(file.resume, overwrite)
            if done:
                say(f"{path} has {done - len(errors):,} of the {len(examples):,} predictions already.")
            if not (indices := [*range(done, len(examples)), *errors]):
                return file
            state = processes()
            device_map = "auto" if state.num_processes == 1 else {"": state.device} if has_accelerator() else None
            model = load_model(self.model, self.dtype, self.quantize, device_map, compile=self.compile)
            predictor = Predictor(model, processor, self.batch_size, self.grammar, options, self.generate_kwargs)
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
    step = SORTED_BATCHES * predictor.batch_size * count
    for part in (indices[start : start + step] for start in range(0, len(indices), step)):
        shares = gather_object([list(predictor.predict(examples.each(part[rank::count])))])
        yield from ((index, shares[place % count][place // count]) for place, index in enumerate(part))


def with_progress(entries: Iterable[Entry], description: str, total: int) -> Iterator[Entry]:
    """A bar at a terminal, and elsewhere a line for each tenth."""
    console = Console(stderr=True)
    for count, entry in enumerate(with_bar(entries, description, total), 1):
        if not console.is_terminal and count * 10 // total > (count - 1) * 10 // total:
            say(f"{description}: {count:,}/{total:,}", console.file)
        yield entry


def trained_options(model: str) -> dict[str, Any]:
    """The `--processor-kwargs` of the run that `model` is the result or a checkpoint of."""
    path = Path(model).resolve()
    if not path.is_dir() and not base_of(model):  # An export has no such record.
        return {}
    run = path.parent if path.is_dir() and path.name.startswith("checkpoint-") else model
    return read_json(run, "training.json", {}).get("settings", {}).get("processor_kwargs", {})


def _identity(model: str) -> list[object]:
    """A folder's weights may be replaced under the same name, as by training again."""
    names = list(filter(None, (model, base_of(model))))
    files = [file for name in names for file in sorted(Path(name).glob("*.safetensors"))]
    return [*map(absolute, names), *((file.stat().st_size, file.stat().st_mtime_ns) for file in files)]
