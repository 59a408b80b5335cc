"""The self-check: a script that loads an export and its source, and compares their logits.

It reads its job as JSON from standard input. It imports nothing of the package until the export has been loaded.
"""

import gc
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, PreTrainedModel

_POSITIONS = 16
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save\.default)(?=\.)")


def difference(job: dict[str, Any]) -> float:
    """How far the export's logits are from the source's, as a share of their size."""
    with _without_package() if job["bundled"] else nullcontext(import_module("polyvlm")):
        options = {"trust_remote_code": job["bundled"]}
        processor = AutoProcessor.from_pretrained(job["export"], **options)
        ids, logits = _answer(_load(job["export"], job["dtype"], **options), processor, job["modalities"])
    gc.collect()
    import_module("polyvlm")
    processor = AutoProcessor.from_pretrained(job["processor"])
    if job["tokenizer"]:
        processor.tokenizer = AutoTokenizer.from_pretrained(job["tokenizer"])
    expected_ids, expected = _answer(_load_source(job), processor, job["modalities"])
    if not torch.equal(ids, expected_ids):
        raise ValueError("its processor gives other token ids than the source's")
    return float((logits - expected).norm() / expected.norm())


@contextmanager
def _without_package() -> Iterator[None]:
    sys.modules["polyvlm"] = None  # type: ignore[assignment]
    yield
    del sys.modules["polyvlm"]


def _load(folder: str, dtype: str, **options: Any) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    model, report = loaded
    if report["missing_keys"]:
        raise ValueError(f"loading it leaves `{min(report['missing_keys'])}` random")
    return model


def _load_base(job: dict[str, Any]) -> Any:
    model = _load(job["weights"], job["dtype"])
    if job["dequantized"] and any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8)):
        model = model.dequantize()
    if job["vocab_size"] != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(job["vocab_size"], mean_resizing=False)
    return model


def _load_source(job: dict[str, Any]) -> Any:
    """The source as PEFT runs it. Where the export stores 16 bits, it is merged and rounded alike."""
    model = _load_base(job)
    if job["adapter"]:
        from peft import PeftModel

        try:
            PeftModel.from_pretrained(model, job["adapter"])
        except ValueError:  # Its targets are spelled for another class.
            del model
            gc.collect()
            model = _load_base(job)
            model.load_adapter(job["adapter"])
        if job["rounded"]:
            _merge(model)
    for name, weight in model.named_parameters():
        if dtype := job["rounded"].get(_WRAPPERS.sub("", name)):
            weight.data = weight.data.to(getattr(torch, dtype)).to(weight.dtype)
    return model


def _merge(model: PreTrainedModel) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer

    if model.config.tie_word_embeddings:  # An update to one of the pair would reach both.
        for layer in model.lm_head.modules():
            if "weight" in dict(layer.named_parameters(recurse=False)):
                layer.weight = torch.nn.Parameter(layer.weight.clone())
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            layer.merge()


@torch.no_grad()
def _answer(model: PreTrainedModel, processor: Any, modalities: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids of a prompt that reaches every encoder, and its last logits."""
    random = np.random.default_rng(0)
    image = Image.fromarray(random.integers(0, 256, (6, 8, 3), dtype=np.uint8)).resize((96, 72))
    media = {"image": image, "audio": random.uniform(-0.5, 0.5, 8000).astype(np.float32)}
    content = [{"type": kind, kind: item} for kind, item in media.items() if kind in modalities]
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": "What is this?"}]}]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    return inputs["input_ids"], model.eval()(**inputs, logits_to_keep=_POSITIONS).logits.float()


if __name__ == "__main__":
    try:
        result: dict[str, Any] = {"difference": difference(json.load(sys.stdin))}
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {error}"}
    print(f"\n{json.dumps(result)}")
