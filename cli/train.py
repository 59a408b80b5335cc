"""`polyvlm train`: its arguments and their defaults."""

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Context, Option

from ..utils.defaults import METRIC_NAMES, PARTS, TRAINING_BATCH_SIZE, Precision, Quantization
from . import options
from .config import as_config, overridden, read_config
from .options import DATA, TASK, option

_METHOD, _WEIGHTS, _STEPS, _SCORES, _RUN = "Method", "What is trained", "Optimization", "Evaluation", "The run"
Schedule = Literal["cosine", "linear", "constant"]


def train(
    context: Context,
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the result and the checkpoints.")],
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="Read arguments from a YAML file.", is_eager=True, callback=read_config),
    ] = None,
    method: Annotated[
        Literal["sft", "dpo", "grpo"],
        option(_METHOD, "Train on replies (sft), on preferences (dpo) or on a reward (grpo).", case_sensitive=False),
    ] = "sft",
    reward: Annotated[
        list[str] | None,
        option(_METHOD, "A reward for GRPO: a metric, or FILE.py:FUNCTION. Several are summed.", metavar="NAME"),
    ] = None,
    beta: Annotated[
        float | None,
        option(_METHOD, "How closely to keep to the starting model. Default: 0.1 for DPO, 0 for GRPO.", min=0),
    ] = None,
    num_generations: Annotated[
        int | None, option(_METHOD, "The number of replies that GRPO samples per example. Default: 8.", min=2)
    ] = None,
    temperature: Annotated[float | None, option(_METHOD, "GRPO's sampling temperature. Default: 1.", min=0.01)] = None,
    media_root: options.MediaRoot = None,
    columns: options.Columns = None,
    split: options.Split = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    answer_format: options.AnswerFormat = None,
    pages: options.Pages = None,
    skip_bad_rows: Annotated[bool, option(DATA, "Skip bad examples instead of stopping.")] = False,
    eval_split: Annotated[
        float | None,
        option(_SCORES, "The share of examples to hold out. Default: 0.1, and at most 100 examples.", min=0, max=1),
    ] = None,
    eval_data: Annotated[str | None, option(_SCORES, "Examples to evaluate on, in any format of DATA.")] = None,
    metric: Annotated[
        list[str] | None, option(_SCORES, f"Score replies and keep the best checkpoint: {', '.join(METRIC_NAMES)}.")
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        option(_SCORES, "The most tokens in a reply. Default: 2 x the longest reference + 32, or 256 for GRPO.", min=1),
    ] = None,
    max_length: Annotated[int | None, option(DATA, "Cut examples after this many tokens.", min=2)] = None,
    packing: Annotated[bool, option(DATA, "Join a batch's examples instead of padding them.")] = False,
    task: options.Task = None,
    prompt: options.Prompt = None,
    system: options.System = None,
    schema: options.Schema = None,
    choices: options.Choices = None,
    fields: options.Fields = None,
    thinking: Annotated[
        bool | None, option(TASK, "Train the model to reason before it answers. Default: on if replies have reasoning.")
    ] = None,
    image_tokens: options.ImageTokens = None,
    processor_kwargs: options.ProcessorKwargs = "{}",
    parts: Annotated[
        list[str] | None,
        option(_WEIGHTS, f"The parts to train: {', '.join(PARTS)}. Default: language, or all with --full."),
    ] = None,
    full: Annotated[bool, option(_WEIGHTS, "Fine-tune the weights themselves instead of a LoRA adapter.")] = False,
    rank: Annotated[int | None, option(_WEIGHTS, "LoRA's rank. Default: 16.", min=1)] = None,
    alpha: Annotated[int | None, option(_WEIGHTS, "LoRA's alpha. Default: twice the rank.", min=1)] = None,
    dropout: Annotated[float | None, option(_WEIGHTS, "LoRA's dropout. Default: 0.", min=0, max=0.99)] = None,
    quantize: Annotated[Quantization | None, option(_WEIGHTS, "Quantize the frozen weights (QLoRA).")] = None,
    dtype: Annotated[
        Precision, option(_WEIGHTS, "The precision. 'auto' is 16 bits where the GPU or CPU has them, else float32.")
    ] = Precision.auto,
    epochs: Annotated[
        float | None, option(_STEPS, "The number of epochs. Default: 3, and more for a small dataset.", min=0.001)
    ] = None,
    max_steps: Annotated[int | None, option(_STEPS, "The number of steps. It overrides --epochs.", min=1)] = None,
    batch_size: Annotated[int, option(_STEPS, "Examples per batch, in each process.", min=1)] = TRAINING_BATCH_SIZE,
    accumulate: Annotated[
        int | None,
        option(_STEPS, "Gradient accumulation: batches per step. Default: 4, or 2 for a small dataset.", min=1),
    ] = None,
    learning_rate: Annotated[
        float | None,
        option(
            _STEPS,
            "Default: 2e-4, 1e-3 for a small decoder, or 1e-5 with --full. DPO and GRPO use a tenth of that.",
            "--learning-rate",
            "--lr",
            min=0,
        ),
    ] = None,
    schedule: Annotated[Schedule, option(_STEPS, "The schedule of the learning rate.")] = "cosine",
    warmup: Annotated[float, option(_STEPS, "The share of steps used for warm-up.", min=0, max=1)] = 0.03,
    weight_decay: Annotated[float, option(_STEPS, "AdamW's weight decay.", min=0)] = 0,
    max_grad_norm: Annotated[float, option(_STEPS, "Clip gradients to this norm; 0 does not clip.", min=0)] = 1,
    seed: Annotated[int, option(_STEPS, "The seed of the split, the shuffling and LoRA.", min=0, max=2**31)] = 0,
    save_steps: Annotated[
        int | None, option(_RUN, "Steps between checkpoints. Default: a tenth of the run, at most 200.", min=1)
    ] = None,
    keep: Annotated[int, option(_RUN, "How many checkpoints to keep.", min=1)] = 3,
    workers: Annotated[int, option(_RUN, "Extra processes that check and prepare examples.", min=0)] = 0,
    gradient_checkpointing: Annotated[
        bool | None, option(_RUN, "Use less memory and more time. Default: on with a GPU.")
    ] = None,
    feature_cache: Annotated[
        float, option(_RUN, "GiB of memory for caching the outputs of frozen encoders.", min=0, max=2**20)
    ] = 4,
    report_to: Annotated[list[str] | None, option(_RUN, "Trackers to log to, such as tensorboard or wandb.")] = None,
    overwrite: Annotated[bool, option(_RUN, "Start again, replacing the run in DIR.", "--overwrite")] = False,
) -> None:
    """Fine-tune a model on replies, preferences or a reward. After an interruption, the same command resumes."""
    from ..loading.run_record import RunRecord
    from ..training.plan import RunData
    from ..training.rewards import parse_rewards
    from ..training.run import Run
    from ..training.run_folder import PLOT
    from ..training.scoring import describe_score
    from ..training.settings import Settings

    values: dict[str, Any] = locals() | overridden(context)
    values["processor_kwargs"] = options.parse_processor_kwargs(processor_kwargs, image_tokens)
    values |= {"parts": parts or None, "columns": columns or None, "metrics": metric or None}
    values["rewards"] = values["reward"] = parse_rewards(reward or ()) or None
    chosen = {field.name: values[field.name] for field in dataclasses.fields(Settings) if field.name in values}
    chosen["method"] = None if method == "sft" else method
    chosen |= options.parse_constraint(values["schema"], values["choices"], values["fields"])
    settings = Settings(**chosen)
    out = out.expanduser()
    arguments = as_config(context, values)
    run = Run(settings, out, keep, workers, gradient_checkpointing, feature_cache, report_to or (), arguments)
    if run.execute(RunData(data, values["eval_data"], media_root, split, skip_bad_rows), overwrite):
        print(f"Done. The result is in {out}, and {out / PLOT} shows the {'loss' if method == 'sft' else 'curves'}.")
        print("Try it:", shlex.join(["polyvlm", "chat", str(out)]))
        if quantize:
            print(
                "That runs the adapter on the unquantized base, as `polyvlm eval` and `polyvlm export` do. Add "
                f"`--quantize {quantize}` for the base on which it was trained and scored."
            )
        if (record := RunRecord.read(out)) and (score := describe_score(record)):
            print(score)
