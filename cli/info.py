"""`polyvlm info`: what a model is and how much memory it takes, from its config alone."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from ..utils.defaults import TRAINING_BATCH_SIZE
from . import options

PARTS = ("language", "experts", "vision", "audio", "connector", "head")
_METHODS: dict[str, dict[str, Any]] = {
    "LoRA": {"full": False},
    "QLoRA": {"full": False, "quantize": "4bit"},
    "full": {},
}
_TOKENS_PER_LABEL = 8


def info(
    model: options.Model,
    tokens: Annotated[int, Option(min=1, help="Tokens per example, for the training estimate.")] = 1024,
    batch_size: Annotated[
        int, Option(min=1, help="Examples per batch, for the training estimate.")
    ] = TRAINING_BATCH_SIZE,
) -> None:
    """Show a model's family, modalities, parameters and memory, without loading its weights."""
    import torch

    from ..loading.load import load_config
    from ..loading.registry import FAMILIES
    from ..modeling.layers.parts import parameters_per_part
    from ..modeling.quantization.fp8 import method_of
    from ..modeling.quantization.plan import memory
    from ..training.memory import BatchSize, MemoryModel, Workload
    from ..training.memory_check import in_units
    from ..training.settings import Settings

    config = load_config(model)
    empty = (estimates := MemoryModel(config)).model
    [family] = [family.name for family in FAMILIES if family.model.config_class is type(config)]
    counts = parameters_per_part(empty)
    print(f"Family      {family}")
    print(f"Modalities  {', '.join(('text', *config.loaded_modalities))}")
    if method := method_of(getattr(config, "quantization_config", None)):
        print(f"Stored in   {method}")
    print("\nParameters")
    for part, count in (*((part, counts[part]) for part in PARTS if counts[part]), ("total", counts.total())):
        print(f"  {part:<10}{count:>17,}")
    print("\nMemory for the weights, computed; activations and the cache come on top")
    for precision, size in memory(empty).items():
        print(f"  {precision:<10}{in_units(size):>17}")

    settings, device = Settings(model, full=True).completed(), torch.accelerator.current_accelerator(True)
    batch = BatchSize(batch_size * tokens, batch_size * tokens // _TOKENS_PER_LABEL)
    workload = Workload(settings, batch, False, device or torch.device("cpu"))
    print(
        f"\nPeak of `polyvlm train` here, estimated for {batch_size} examples of {tokens:,} tokens in {settings.dtype}"
    )
    print(f"  {'':<10}{'plain':>17}{'checkpointing':>17}")
    for name, changes in _METHODS.items():
        workloads = (replace(workload.changed(**changes), checkpointing=is_on) for is_on in (False, True))
        print(f"  {name:<10}" + "".join(f"{in_units(estimates.estimate(work).total):>17}" for work in workloads))
