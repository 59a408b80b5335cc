"""What a run of `polyvlm train` will do, decided before any weight is loaded or any file is changed."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path

from ..data.checks import Selection, media_paths
from ..data.dataset import DataSource, Examples
from ..data.layouts import references_of
from ..evaluation.baseline import default_metric
from ..inference.summary import describe_input
from ..loading.load import absolute, base_of, load_processor
from ..loading.run_record import RunRecord
from ..loading.tasks import task_of_record
from ..processors.core.messages import media_of, parse_messages
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import Task
from ..utils.distributed import on_main, say
from ..utils.errors import InputError
from .data_check import Datasets, check_data, check_media
from .defaults import (
    EPOCHS,
    has_default_rate,
    has_learned,
    held_out_share,
    is_small,
    learned_loss,
    left_open,
    with_defaults_of,
    with_length,
)
from .run_folder import CheckedData, RunFolder
from .scoring import Scorer
from .settings import Settings
from .splits import hold_out, random_split
from .supervised import Supervised
from .task import completed_task, requested_task, survey
from .tiling import fitted_tiling


@dataclass(frozen=True)
class RunData:
    """Where a run's examples are. They may move between attempts, since a run compares their content."""

    data: DataSource
    eval_data: DataSource | None = None
    media_root: Path | None = None
    split: str | None = None
    skip_bad_rows: bool = False

    @property
    def sources(self) -> dict[str, DataSource]:
        return {"data": self.data} | ({"eval_data": self.eval_data} if self.eval_data else {})


@dataclass
class RunPlan:
    method: Supervised
    training: Selection
    evaluation: Selection | None
    checked: CheckedData
    record: RunRecord
    checkpoint: Path | None = None  # The one to resume from.
    done: int = 0  # The steps that this checkpoint has taken.

    def __post_init__(self) -> None:
        self.settings = settings = self.method.settings
        self.steps = settings.total_steps(len(self.training))
        self.method.check(self.training, self.evaluation)
        self.scorer = None
        if self.evaluation and settings.metrics:
            self.scorer = Scorer(self.evaluation, self.method.processor, settings.metrics, settings.max_new_tokens)

    @property
    def has_default_metric(self) -> bool:
        return "metrics" in (self.record.defaults or ())

    @property
    def keeps_best(self) -> bool:
        """Whether the best of the scored checkpoints is the result. Otherwise only the last is scored."""
        return not self.has_default_metric or self.record.early_stopping_loss is not None

    def is_scored(self, step: int) -> bool:
        """Generating takes long, so by default it waits for the epochs that every run gets."""
        if not self.has_default_metric:
            return True
        if not self.keeps_best:
            return step == self.steps
        return step == 0 or step * (self.settings.epochs or 0) >= EPOCHS * self.steps


def plan_run(requested: Settings, data: RunData, folder: RunFolder, overwrite: bool, workers: int) -> RunPlan | None:
    """The plan for a new run or for the rest of the one in `folder`, or None if that is finished."""
    processor = load_processor(requested.model, requested.task)
    settings = requested.completed()
    _check_arguments(settings, data, folder)
    earlier = None if overwrite else on_main(folder.earlier_run)
    if earlier:
        resumed = with_defaults_of(earlier, requested).completed()
        folder.require_same_settings(earlier, asdict(resumed))
        task = task_of_record(earlier, processor) if earlier.task is None else Task(**earlier.task)
        datasets = {name: _read(name, data, resumed, task) for name in data.sources}
        folder.require_same_data(earlier, *(examples.file for examples in datasets.values()))
        if earlier.results and on_main(folder.has_model):
            return None
        done, checkpoint = on_main(folder.last_complete_checkpoint)
        if checkpoint:
            plan = _resumed_plan(resumed, processor.with_task(task), datasets, folder, earlier)
            plan.checkpoint, plan.done = checkpoint, done
            if has_learned(on_main(folder.history, done), earlier.early_stopping_loss):
                plan.steps = done
            return plan
    plan = _new_plan(settings, processor, data, folder, workers)
    plan.record = replace(plan.record, default_rate=has_default_rate(requested), defaults=left_open(requested))
    return plan


def _new_plan(
    settings: Settings, processor: MultimodalProcessor, data: RunData, folder: RunFolder, workers: int
) -> RunPlan:
    is_untuned = not (processor.task or base_of(settings.model) or RunRecord.of_model(settings.model))
    task = processor.with_task(requested_task(processor.task, settings)).task  # This checks the options.
    datasets = {"data": (examples := _read("data", data, settings, task))}
    task = replace(requested_task(processor.task, settings, examples.has_questions), columns=examples.column_arguments)
    if is_untuned and not settings.method and (tiling := on_main(fitted_tiling, examples, processor.with_task(task))):
        task = task.override(processor_kwargs=tiling[0])
        say(tiling[1])
    asked = survey(examples, task)
    processor = processor.with_task(completed_task(task, asked.values(), settings, processor))
    if data.eval_data:
        datasets["eval_data"] = _read("eval_data", data, settings, processor.task)
    on_main(folder.require_inputs_kept, _inputs(settings, datasets))
    method = _method_of(settings, processor)
    say(describe_input(examples, processor, with_reply=settings.method != "grpo"))
    if data.eval_data:
        say(datasets["eval_data"].describe())

    checked, batch, reply_tokens = check_data(datasets, method.sequences, settings, workers, data.skip_bad_rows)
    good = _good_indices(examples, checked.skipped["data"])
    if (final := completed_task(task, [asked[index] for index in good], settings, processor)) != processor.task:
        method.processor = processor = processor.with_task(final)  # The bad examples asked otherwise.
        say(processor.task.describe())
    share, held_out = (0, None) if data.eval_data else on_main(_held_out, examples, good, settings)
    training, evaluation = _divide(datasets, checked := replace(checked, held_out=held_out))
    stops_early = is_small(settings, len(training))
    metrics = settings.metrics or _default_metrics(evaluation, settings, processor.task)
    method.settings = settings = replace(with_length(settings, len(training)), eval_split=share, metrics=metrics)
    skipped = sum(map(len, checked.skipped.values()))
    record = RunRecord(
        base_model=_base_model(settings),
        settings=asdict(settings),
        data=examples.file,
        eval_data=datasets["eval_data"].file if data.eval_data else None,
        rows={"training": len(training), "evaluation": len(evaluation or ()), "skipped": skipped},
        trainable_parameters=0,  # Known once the model has loaded.
        versions={name: version(name) for name in ("polyvlm", "transformers", "peft", "torch")},
        results=None,
        largest_batch=batch._asdict(),
        media=[media.modality for media in media_of(parse_messages(training[0]["messages"]))],
        task=asdict(processor.task),
        early_stopping_loss=learned_loss(reply_tokens) if stops_early else None,
    )
    return RunPlan(method, training, evaluation, checked, record)


def _held_out(examples: Examples, good: list[int], settings: Settings) -> tuple[float, list[int] | None]:
    """The share that is held out, and its indices. By default, that is none if the examples cannot be divided."""
    if settings.eval_split:
        return settings.eval_split, hold_out(examples, good, settings.eval_split, settings.seed)
    if settings.eval_split is None and (share := held_out_share(settings, len(good))):
        with suppress(InputError):
            # With a few images for many questions, the smallest part that can be held out may be large.
            if len(held_out := hold_out(examples, good, share, settings.seed)) <= 2 * share * len(good):
                return share, held_out
    if settings.metrics:
        raise InputError("--metric scores held-out examples. Add `--eval-split 0.1`, or name them with --eval-data.")
    if settings.eval_split is None and not settings.method:
        say("No example is held out, since too few have media or text of their own. So the run ends without a score.")
    return 0, None


def _default_metrics(evaluation: Selection | None, settings: Settings, task: Task) -> list[str] | None:
    with suppress(InputError):  # A reply that is a tool call, for example, has no text to score.
        if evaluation and not settings.method:
            return [default_metric(task, [references_of(evaluation.examples[index]) for index in evaluation.indices])]
    return None


def _resumed_plan(
    settings: Settings, processor: MultimodalProcessor, datasets: Datasets, folder: RunFolder, record: RunRecord
) -> RunPlan:
    """The run goes on with the task and the examples that it began with."""
    method, checked = _method_of(settings, processor), on_main(folder.checked_data, record)
    on_main(check_media, datasets, checked.checksums)
    say(describe_input(datasets["data"], processor, with_reply=settings.method != "grpo"))
    if settings.eval_split and checked.held_out is None:
        good = _good_indices(datasets["data"], checked.skipped.get("data", {}))
        checked = replace(checked, held_out=sorted(random_split(good, settings.eval_split, settings.seed)))
    return RunPlan(method, *_divide(datasets, checked), checked, replace(record, results=None))


def _read(name: str, data: RunData, settings: Settings, task: Task) -> Examples:
    source, split = data.sources[name], data.split if name == "data" else None
    formats = {key: getattr(settings, key) for key in ("encoding", "sheet", "answer_format", "pages")}
    return Examples(
        source, data.media_root, settings.columns, settings.prompt, split, settings.purpose, task=task, **formats
    )


def _good_indices(examples: Examples, excluded: Collection[int]) -> list[int]:
    return [index for index in range(len(examples)) if index not in excluded]


def _divide(datasets: Datasets, checked: CheckedData) -> tuple[Selection, Selection | None]:
    """The examples to train on, and those to evaluate on."""
    examples, excluded = datasets["data"], {*checked.skipped.get("data", ()), *(checked.held_out or ())}
    training = Selection(examples, _good_indices(examples, excluded))
    if others := datasets.get("eval_data"):
        return training, Selection(others, _good_indices(others, checked.skipped.get("eval_data", ())))
    return training, Selection(examples, checked.held_out) if checked.held_out else None


def _base_model(settings: Settings) -> str:
    return absolute(base_of(settings.model) or settings.model)


def _model_folders(settings: Settings) -> list[Path]:
    names = (_base_model(settings), settings.model, settings.task)
    return [Path(name) for name in names if name and Path(name).is_absolute()]


def _inputs(settings: Settings, datasets: Datasets) -> Iterator[Path]:
    """The files that the run reads, as far as they could be links to an earlier run's."""
    for folder in _model_folders(settings):
        yield from folder.iterdir()
    for examples in datasets.values():
        yield from examples.files
        for _, example in examples.each(range(len(examples))):
            yield from () if isinstance(example, InputError) else map(Path, media_paths(example))


def _check_arguments(settings: Settings, data: RunData, folder: RunFolder) -> None:
    if data.eval_data and settings.eval_split:
        raise InputError("--eval-data does not go with --eval-split. Leave one of them out.")
    if any(source.is_relative_to(folder.path.resolve()) for source in _model_folders(settings)):
        raise InputError(f"{folder.path} holds the model that this run starts from. Choose another `--out`.")


def _method_of(settings: Settings, processor: MultimodalProcessor) -> Supervised:
    if settings.method is None:
        return Supervised(settings, processor)
    try:
        from .trl_trainers.methods import Preferences, Rewards
    except ImportError as error:
        raise InputError(str(error)) from error
    return (Preferences if settings.method == "dpo" else Rewards)(settings, processor)
