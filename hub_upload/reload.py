"""The check of an export: a script that loads it and its source, and compares their inputs and their logits.

It reads a `Job` as JSON from standard input. It imports nothing of the package until bundled code has been loaded.
"""

import gc
import inspect
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoProcessor,
    AutoTokenizer,
    BatchFeature,
    PreTrainedModel,
    ProcessorMixin,
)

_POSITIONS = 16
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save\.default)(?=\.)")


class Job(TypedDict):
    """What to compare. The texts other than dtypes and modalities are folders."""

    export: NotRequired[str]
    bundled: bool
    stock: bool  # Whether the classes are transformers' own.
    dtype: str  # The type in which the models run.
    weights: str  # The source without its adapter.
    adapter: str | None
    base: str | None  # For a fully trained source, the model before training.
    processor: str
    tokenizer: str | None  # One that was saved without a processor.
    task: dict[str, Any]
    text_options: dict[str, Any]  # The task's options for the tokenizer.
    dequantized: bool
    vocab_size: int
    modalities: list[str]
    rounded: dict[str, str]  # The 16-bit type of each weight that `--dtype` rounded.


class Distances(TypedDict):
    """Distances between two models' logits, as shares of the norm of the source's."""

    error: float  # From the export to the source as it was scored.
    error_after_rounding: float  # From the export to the source with its weights rounded in the same way.
    update: float | None  # From the source to the model before training, if that is known.


def compare(job: Job) -> Distances:
    with _without_package() if job["bundled"] else nullcontext():
        if job["bundled"] or job["stock"]:
            processor = AutoProcessor.from_pretrained(job["export"], trust_remote_code=job["bundled"])
        else:
            processor = import_module("polyvlm.loading.load").load_processor(job["export"])
        inputs = _inputs(processor, job)
        exported = _logits(_load(job, job["export"], job["bundled"]), inputs)
    gc.collect()
    expected = _inputs(_source_processor(job), job)
    for name in inputs.keys() | expected.keys():
        if name not in inputs or name not in expected or not np.array_equal(inputs[name], expected[name]):
            raise ValueError(f"its processor gives other `{name}` than the source's")

    untuned = None
    if job["base"]:
        untuned = _untuned_logits(*_load_weights(job, job["base"]), inputs)
        gc.collect()
    model, vocab_size = _load_weights(job, job["weights"])
    if job["adapter"]:
        untuned = _untuned_logits(model, vocab_size, inputs)
        if job["stock"]:
            import_module("polyvlm.loading.stock_models").load_stock_adapter(model, job["adapter"])
        else:
            model.load_adapter(job["adapter"])  # As `polyvlm.load` does.
    source = rounded = _logits(model, inputs)
    if job["rounded"] or job["dtype"] != "float32":
        rounded = _logits(_merge_and_round(model, job["rounded"]), inputs)

    def distance(first: torch.Tensor, second: torch.Tensor) -> float:
        return float((first[..., : second.shape[-1]] - second).norm() / source.norm())

    update = None if untuned is None else distance(source, untuned)
    return {"error": distance(exported, source), "error_after_rounding": distance(exported, rounded), "update": update}


@contextmanager
def _without_package() -> Iterator[None]:
    sys.modules["polyvlm"] = None  # type: ignore[assignment]
    yield
    del sys.modules["polyvlm"]


def _source_processor(job: Job) -> ProcessorMixin:
    from polyvlm.loading.registry import auto_processor
    from polyvlm.processors.conversion import as_multimodal
    from polyvlm.processors.core.task import Task

    processor = as_multimodal(auto_processor(job["processor"]))
    if job["tokenizer"]:
        processor.tokenizer = AutoTokenizer.from_pretrained(job["tokenizer"], trust_remote_code=False)
    return processor.with_task(Task(**job["task"]))


def _load(job: Job, folder: str, trust_remote_code: bool = False) -> PreTrainedModel:
    if job["stock"]:  # This is `from_pretrained`, without any kernel from the hub that the config may name.
        from polyvlm.loading.load import load_config
        from polyvlm.loading.stock_models import load_stock_model

        return load_stock_model(folder, None, load_config(folder), dtype=job["dtype"])
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=job["dtype"], output_loading_info=True, trust_remote_code=trust_remote_code
    )
    model, report = loaded
    if report["missing_keys"]:
        raise ValueError(f"loading it leaves `{min(report['missing_keys'])}` random")
    return model


def _load_weights(job: Job, folder: str) -> tuple[PreTrainedModel, int]:
    """The model in `folder` with the export's number of tokens, and the number that it had before."""
    model = _load(job, folder)
    if job["dequantized"] and any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8)):
        model = model.dequantize()
    if (vocab_size := model.config.get_text_config().vocab_size) != job["vocab_size"]:
        model.resize_token_embeddings(job["vocab_size"], mean_resizing=False)
    return model, vocab_size


def _merge_and_round(model: PreTrainedModel, dtypes: dict[str, str]) -> PreTrainedModel:
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    head = model.get_output_embeddings()
    if layers and head is not None and model.all_tied_weights_keys:  # Untie it, or merging into one would change both.
        for layer in head.modules():
            if "weight" in dict(layer.named_parameters(recurse=False)):
                layer.weight = torch.nn.Parameter(layer.weight.clone())
    for layer in layers:
        layer.merge()
    for name, weight in model.named_parameters():
        if dtype := dtypes.get(_WRAPPERS.sub("", name)):
            weight.data = weight.data.to(getattr(torch, dtype)).to(weight.dtype)
    return model


def _inputs(processor: ProcessorMixin, job: Job) -> BatchFeature:
    """A prompt that reaches every encoder."""
    random = np.random.default_rng(0)
    image = Image.fromarray(random.integers(0, 256, (6, 8, 3), dtype=np.uint8)).resize((96, 72))
    media = {"image": image, "audio": random.uniform(-0.5, 0.5, 8000).astype(np.float32)}
    content = [{"type": kind, kind: item} for kind, item in media.items() if kind in job["modalities"]]
    question = "\n".join(filter(None, [job["task"]["prompt_prefix"], "What is this?"]))
    messages: Any = [{"role": "user", "content": [*content, {"type": "text", "text": question}]}]
    # No file of a stock processor holds these, so the card names them where they matter.
    for_stock: dict[str, Any] = {"sanitize_control_tokens": False, "processor_kwargs": job["text_options"]}
    options = for_stock if job["stock"] else {}
    inputs: Any = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options
    )
    return inputs


@torch.no_grad()
def _logits(model: PreTrainedModel, inputs: BatchFeature) -> torch.Tensor:
    last = {"logits_to_keep": _POSITIONS} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    return model.eval()(**BatchFeature(dict(inputs)).to(model.dtype), **last).logits[:, -_POSITIONS:].float()


def _untuned_logits(model: PreTrainedModel, vocab_size: int, inputs: BatchFeature) -> torch.Tensor:
    """The logits of the first `vocab_size` tokens. Those of tokens that training added are still random."""
    return _logits(model, inputs)[..., :vocab_size]


if __name__ == "__main__":
    try:
        result: object = compare(json.load(sys.stdin))
    except Exception as error:
        result = {"failure": f"{type(error).__name__}: {error}"}
    print(f"\n{json.dumps(result)}")
