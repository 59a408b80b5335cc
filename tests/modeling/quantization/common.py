from dataclasses import replace

import bitsandbytes as bnb
import pytest
import torch
from transformers import BitsAndBytesConfig

from ...helpers import Checkpoint

SETTINGS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}
WITH_EXPERTS = ("intern-s1-moe", "deepseek-v4-vision")

both_widths = pytest.mark.parametrize("kind", ["nf4", "int8"])


def settings(kind, **options):
    return BitsAndBytesConfig(**SETTINGS[kind], **options)


def quantized(checkpoint, kind, skip=None, **kwargs):
    return checkpoint.load(quantization_config=settings(kind, llm_int8_skip_modules=skip), **kwargs)


def variant(checkpoint, folder, **sections):
    """A checkpoint of the same family, with other values in the named sections of its config."""
    config, processor = checkpoint.spec.build()
    for name, values in sections.items():
        config.get("thinker_config", config)[name] |= values
    return Checkpoint.build(replace(checkpoint.spec, build=lambda: (config, processor)), folder)


def quantized_layers(model):
    kinds = (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


@torch.no_grad()
def logits_of(model, batch):
    return model(**{name: value for name, value in batch.items() if name != "labels"}).logits[
        batch["attention_mask"] == 1
    ]


def error(actual, expected):
    """The typical position's relative error. A router that tips over moves a few positions by much more."""
    return ((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
