"""What a run of `polyvlm train` will do, decided before any weight is loaded or any file is changed."""

from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path

from ..data.checks import Selection
from ..data.dataset import DataSource, Examples
from ..loading.load import absolute, base_of, load_processor
from ..loading.run_record import RunRecord
from ..processors.core.processor import MultimodalProcessor
from ..utils.distributed import on_main
from ..utils.errors import InputError
from .data_check import check_data, check_media
from .run_folder import CheckedData, RunFolder
from .scoring import Scorer
from .settings import CUSTOMARY_LEARNING_RATE, Settings
from .splits import divide
from .supervised import Supervised


@dataclass(frozen=True)
class RunData:
    """Where a run's examples are. They may move between attempts, since a run compares their content."""

    data: DataSource
    eval_data: DataSource | None = None
    media_root: Path | None = None
    split: str | None = None
    skip_bad_rows: bool = False


@dataclass(frozen=True)
class RunPlan:
    settings: Settings  # With every default filled in.
    method: Supervised
    training: Selection
    evaluation: Selection | None
    scorer: Scorer | None
    checked: CheckedData
    record: RunRecord
    checkpoint: Path | None  # The one to resume from.
    done: int  # The steps that this checkpoint has taken.

    @property
    def steps(self) -> int:
        return self.settings.total_steps(len(self.training))


def plan_run(requested: Settings, data: RunData, folder: RunFolder, overwrite: bool, workers: int) -> RunPlan | None:
    """The plan for a new run or for the rest of the one in `folder`, or None if that is finished."""
    processor = load_processor(requested.model)
    settings = requested.completed()
    base = absolute(base_of(settings.model) or settings.model)
    _check_arguments(settings, base, data, folder)
    earlier = None if overwrite else on_main(folder.earlier_run)
    has_default_rate = requested.learning_rate is None and not (requested.full or requested.method)
    if earlier:
        # The default was once this rate for every model, and such a run goes on with it.
        if has_default_rate and earlier.default_rate and earlier.settings["learning_rate"] == CUSTOMARY_LEARNING_RATE:
            settings = replace(settings, learning_rate=CUSTOMARY_LEARNING_RATE)
        folder.require_same_settings(earlier, asdict(settings))

    processor = processor.with_task(processor.task.override(processor_kwargs=settings.processor_kwargs))
    method = _method_of(settings, processor)
    reading = data.media_root, settings.columns, settings.prompt
    datasets = {"data": Examples(data.data, *reading, data.split, method.purpose)}
    if data.eval_data:
        datasets["eval_data"] = Examples(data.eval_data, *reading, None, method.purpose)
    files = {name: examples.file for name, examples in datasets.items()}
    if earlier:
        folder.require_same_data(earlier, files.get("data"), files.get("eval_data"))
        if earlier.results and on_main(folder.has_model):
            return None

    done, checkpoint = on_main(folder.last_complete_checkpoint) if earlier else (0, None)
    if earlier and checkpoint:
        checked, largest_batch = on_main(folder.checked_data, earlier), earlier.largest_batch
        on_main(check_media, datasets, checked.checksums)
    else:
        checked, batch = check_data(datasets, method.sequences, settings, workers, data.skip_bad_rows)
        largest_batch = batch._asdict()
    training, evaluation = divide(datasets, checked.skipped, settings)
    method.check(training, evaluation)
    scorer = None
    if evaluation and settings.metrics:
        scorer = Scorer(evaluation, processor, settings.metrics, settings.max_new_tokens)
    skipped = sum(map(len, checked.skipped.values()))
    record = RunRecord(
        base_model=base,
        settings=asdict(settings),
        data=files["data"],
        eval_data=files.get("eval_data"),
        rows={"training": len(training), "evaluation": len(evaluation or ()), "skipped": skipped},
        trainable_parameters=0,  # Known once the model has loaded.
        versions={name: version(name) for name in ("polyvlm", "transformers", "peft", "torch")},
        results=None,
        default_rate=has_default_rate,
        largest_batch=largest_batch,
    )
    return RunPlan(settings, method, training, evaluation, scorer, checked, record, checkpoint, done)


def _check_arguments(settings: Settings, base: str, data: RunData, folder: RunFolder) -> None:
    if data.eval_data and settings.eval_split:
        raise InputError("--eval-data does not go with --eval-split. Leave one of them out.")
    if settings.metrics and not (data.eval_data or settings.eval_split):
        raise InputError("--metric scores held-out examples. Add `--eval-split 0.1`, or name them with --eval-data.")
    for source in (Path(base), Path(settings.model)):
        if source.is_absolute() and source.is_relative_to(folder.path.resolve()):
            raise InputError(f"{folder.path} holds the model that this run starts from. Choose another `--out`.")


def _method_of(settings: Settings, processor: MultimodalProcessor) -> Supervised:
    if settings.method is None:
        return Supervised(settings, processor)
    try:
        from .trl_trainers.methods import Preferences, Rewards
    except ImportError as error:
        raise InputError(str(error)) from error
    return (Preferences if settings.method == "dpo" else Rewards)(settings, processor)
