"""`polyvlm train`: its arguments and their defaults."""

import json
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Option

from ..configs.errors import InputError
from ..training.lora import PARTS
from ..training.settings import Settings
from .loading import Precision, Quantization, absolute, base_of, load_processor

_DATA, _WEIGHTS, _STEPS, _RUN = "Data", "What is trained", "Optimisation", "The run"


class Schedule(StrEnum):
    cosine = "cosine"
    linear = "linear"
    constant = "constant"


def _option(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **limits)


def train(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub id, a folder or an adapter.")],
    data: Annotated[Path, Argument(metavar="DATA", help="A JSON or JSONL file of conversations.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the result and the checkpoints go.")],
    media_root: Annotated[Path | None, _option(_DATA, "Where media paths start. Default: the file's folder.")] = None,
    skip_bad_rows: Annotated[bool, _option(_DATA, "Go on without the bad rows.", "--skip-bad-rows")] = False,
    eval_split: Annotated[float, _option(_DATA, "The share of rows to hold out, such as 0.05.", min=0, max=1)] = 0,
    eval_data: Annotated[Path | None, _option(_DATA, "A file of rows to evaluate on.")] = None,
    max_length: Annotated[int | None, _option(_DATA, "Cut rows after this many tokens.", min=2)] = None,
    packing: Annotated[bool, _option(_DATA, "Join a batch's rows instead of padding them.", "--packing")] = False,
    processor_kwargs: Annotated[str, _option(_DATA, 'For each row, such as {"fps": 1}.', metavar="JSON")] = "{}",
    parts: Annotated[
        list[str] | None, _option(_WEIGHTS, f"Any of {', '.join(PARTS)}. Default: language; with --full, all.")
    ] = None,
    full: Annotated[bool, _option(_WEIGHTS, "Train the weights themselves, without LoRA.", "--full")] = False,
    rank: Annotated[int | None, _option(_WEIGHTS, "LoRA's rank. Default: 16.", min=1)] = None,
    alpha: Annotated[int | None, _option(_WEIGHTS, "LoRA's alpha. Default: twice the rank.", min=1)] = None,
    dropout: Annotated[float | None, _option(_WEIGHTS, "LoRA's dropout. Default: 0.", min=0, max=0.99)] = None,
    quantize: Annotated[Quantization | None, _option(_WEIGHTS, "QLoRA: hold the frozen weights so.")] = None,
    dtype: Annotated[Precision, _option(_WEIGHTS, "'auto' is 16 bits on a GPU, else float32.")] = Precision.auto,
    epochs: Annotated[float | None, _option(_STEPS, "Passes over the data. Default: 3.", min=0.001)] = None,
    max_steps: Annotated[int | None, _option(_STEPS, "The number of steps. It overrides --epochs.", min=1)] = None,
    batch_size: Annotated[int, _option(_STEPS, "Rows per batch, in each process.", min=1)] = 2,
    accumulate: Annotated[int, _option(_STEPS, "Batches per step.", min=1)] = 4,
    learning_rate: Annotated[
        float | None, _option(_STEPS, "Default: 2e-4; with --full, 1e-5.", "--learning-rate", "--lr", min=0)
    ] = None,
    schedule: Annotated[Schedule, _option(_STEPS, "How the rate falls after the warm-up.")] = Schedule.cosine,
    warmup: Annotated[float, _option(_STEPS, "The share of steps in which the rate rises.", min=0, max=1)] = 0.03,
    weight_decay: Annotated[float, _option(_STEPS, "AdamW's weight decay.", min=0)] = 0,
    max_grad_norm: Annotated[float, _option(_STEPS, "Clip gradients to this norm; 0 does not clip.", min=0)] = 1,
    seed: Annotated[int, _option(_STEPS, "Decides the split, the order and LoRA's start.", min=0, max=2**31)] = 0,
    save_steps: Annotated[
        int | None, _option(_RUN, "Steps between checkpoints. Default: a tenth of the run, at most 200.", min=1)
    ] = None,
    keep: Annotated[int, _option(_RUN, "How many checkpoints to keep.", min=1)] = 3,
    workers: Annotated[int, _option(_RUN, "Extra processes that check and prepare rows.", min=0)] = 0,
    recompute: Annotated[bool | None, _option(_RUN, "Activation checkpointing. Default: on a GPU.")] = None,
    feature_cache: Annotated[
        float, _option(_RUN, "GiB of frozen encoders' features to keep; 0 keeps none.", min=0, max=2**20)
    ] = 4,
    overwrite: Annotated[bool, _option(_RUN, "Start again, replacing the run or model in DIR.", "--overwrite")] = False,
) -> None:
    """Fine-tune a model on a file of conversations. After an interruption, the same command resumes."""
    from .train_run import Run  # Importing `Trainer` takes seconds that other commands need not wait.

    processor = load_processor(model)
    lora = {"--rank": rank, "--alpha": alpha, "--dropout": dropout}
    new_adapter = not full and base_of(model) is None
    if full:
        _refuse(lora | {"--quantize": quantize}, "--full, which trains no adapter")
    elif not new_adapter:
        _refuse(lora | {"--parts": parts}, "an adapter as MODEL, which is trained further as it is")
    chosen = _parts(parts) if parts else ["language"] if new_adapter else None
    if "experts" in (chosen or ()):
        _refuse({"--dropout": dropout or None}, "the part `experts`, where PEFT has none")
    if eval_split:
        _refuse({"--eval-data": eval_data}, "--eval-split")
    settings = Settings(
        model=absolute(model),
        full=full,
        parts=chosen,
        rank=(rank or 16) if new_adapter else None,
        alpha=(alpha or 2 * (rank or 16)) if new_adapter else None,
        dropout=(dropout or 0.0) if new_adapter else None,
        quantize=quantize,
        dtype=_precision(dtype),
        epochs=None if max_steps else epochs or 3,
        max_steps=max_steps,
        batch_size=batch_size,
        accumulate=accumulate,
        processes=int(os.environ.get("WORLD_SIZE", 1)),
        learning_rate=(1e-5 if full else 2e-4) if learning_rate is None else learning_rate,
        schedule=schedule,
        warmup=warmup,
        weight_decay=weight_decay,
        max_grad_norm=max_grad_norm,
        max_length=max_length,
        packing=packing,
        processor_kwargs=_processor_kwargs(processor_kwargs, processor),
        eval_split=eval_split,
        save_steps=save_steps,
        seed=seed,
    )
    run = Run(settings, processor, out.expanduser(), keep, workers, recompute, int(feature_cache * 2**30))
    run.execute({"data": data, "eval_data": eval_data}, media_root, skip_bad_rows, overwrite)


def _refuse(options: dict[str, Any], other: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"{name} does not go with {other}. Leave one of them out.")


def _parts(given: list[str]) -> list[str]:
    names = set(" ".join(given).replace(",", " ").lower().split())
    if not names or not names <= set(PARTS):
        raise InputError(f"--parts is {','.join(given)!r}. Choose among {', '.join(PARTS)}, with commas between.")
    return [part for part in PARTS if part in names]


def _precision(asked: Precision) -> Precision:
    if not torch.cuda.is_available():
        if asked == Precision.float16:
            raise InputError("training in float16 needs a CUDA GPU. Use `--dtype bfloat16` or `float32`.")
        return Precision.float32 if asked == Precision.auto else asked
    best = Precision.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else Precision.float16
    return best if asked == Precision.auto else asked


def _processor_kwargs(text: str, processor: Any) -> dict[str, Any]:
    try:
        options = dict(json.loads(text))
    except (ValueError, TypeError):
        raise InputError(f"""--processor-kwargs is {text!r}. Give a JSON object, such as '{{"fps": 1}}'.""") from None
    processor._sort_arguments(**options)  # An unknown name is one fault, and not one in every row.
    return options
