"""`polyvlm info`: what a model is and how much memory it takes, from its config alone."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ..utils.defaults import TRAINING_BATCH_SIZE
from . import options

if TYPE_CHECKING:
    from ..modeling.backends.base import Backend

PARTS = ("language", "experts", "vision", "audio", "connector", "head")
_METHODS: dict[str, dict[str, Any]] = {
    "LoRA": {"full": False},
    "QLoRA": {"full": False, "quantize": "4bit"},
    "full": {},
}
_SHORTCUTS = ("Feature cache", "Batches", "Cache between turns", "Joining caches", "Head on labels only")
_TOKENS_PER_LABEL = 8


def info(
    model: options.Model,
    tokens: Annotated[int, Option(min=1, help="Tokens per example, for the training estimate.")] = 1024,
    batch_size: Annotated[
        int, Option(min=1, help="Examples per batch, for the training estimate.")
    ] = TRAINING_BATCH_SIZE,
    check: Annotated[
        bool, Option("--check", help="Load one of transformers' own models, and check which shortcuts it can take.")
    ] = False,
) -> None:
    """Show a model's family, modalities, parameters and memory, without loading its weights."""
    import torch

    from ..loading.load import load_config
    from ..loading.registry import FAMILIES
    from ..modeling.quantization.fp8 import method_of
    from ..training.memory import BatchSize, MemoryModel, Workload
    from ..training.memory_check import in_units
    from ..training.settings import Settings

    config = load_config(model)
    backend = (estimates := MemoryModel(config)).backend
    families = [family.name for family in FAMILIES if family.model.config_class is type(config)]
    family = families[0] if families else f"{config.model_type}, in transformers' {type(backend.model).__name__}"
    counts: Counter[str] = Counter()
    for weight, part in backend.part_of_each_weight(head="head").items():
        counts[part] += weight.numel()
    print(f"Family      {family}")
    print(f"Modalities  {', '.join(('text', *backend.modalities))}")
    if method := method_of(getattr(config, "quantization_config", None)):
        print(f"Stored in   {method}")
    print("\nParameters")
    for part, count in (*((part, counts[part]) for part in PARTS if counts[part]), ("total", counts.total())):
        print(f"  {part:<10}{count:>17,}")
    print("\nMemory for the weights, computed; activations and the cache come on top")
    for precision, size in estimates.sizes[2].items():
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
    if backend.is_stock:
        print("  The activations of its encoders come on top.\n\nShortcuts")
        shortcuts = _checked_shortcuts(model) if check else _possible_shortcuts(backend)
        for name, answer in (shortcuts | dict.fromkeys(("Packing", "--compile"), "no")).items():
            print(f"  {name:<21}{answer}")


def _possible_shortcuts(backend: "Backend") -> dict[str, str]:
    unchecked = "if a check passes when it is first needed; `--check` runs that now"
    return dict.fromkeys(_SHORTCUTS, unchecked) | ({} if backend.main_inputs else {_SHORTCUTS[0]: "no"})


def _checked_shortcuts(name: str) -> dict[str, str]:
    """For each shortcut, the modalities with which it is safe."""
    from ..loading.load import load
    from ..modeling.backends.choice import backend_of

    model, processor = load(name)
    backend, answers = backend_of(model), []
    for is_safe in (backend.feature_inputs, backend.takes_batches, backend.reuses_cache, backend.joins_caches):
        safe = [modality for modality in processor.markers if is_safe(processor, [modality])]
        answers.append(f"yes, with {' and '.join(safe)}" if safe else "no")
    return dict(zip(_SHORTCUTS, (*answers, "yes" if backend.selects_labels() else "no"), strict=True))
