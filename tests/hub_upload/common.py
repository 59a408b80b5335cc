"""Exports and adapters that the tests here share."""

import json
import os
import re
from contextlib import contextmanager
from unittest import mock

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

import polyvlm
from polyvlm.hub_upload import check, reload
from polyvlm.hub_upload.manifest import MANIFEST
from polyvlm.loading.load import load_processor

from ..helpers import encode


@contextmanager
def check_in_this_process():
    """The self-check without the ten seconds that a new process costs."""

    def compare(job):
        return reload.compare(json.loads(json.dumps(job)) | {"bundled": False})

    with mock.patch.object(check, "_reload", compare):
        yield


def export(source, out, code="bundled", check=False, **options):
    with check_in_this_process():
        return polyvlm.export(source, out, code, check=check, **options)


def tune(model, config, folder, seed=0, **options):
    """Save an adapter whose every weight has moved, and return the model that runs it unmerged."""
    generator = torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)  # PEFT draws the adapter's first weights from the global generator.
    model = get_peft_model(model, config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder, **options)
    return model


def stored_run(tiny, folder, settings=(), **fields):
    """An adapter with the training.json of a finished run, as an earlier release stored it."""
    model = tiny.load()
    tune(model, polyvlm.lora_config(model, r=2), folder)
    tiny.processor.save_pretrained(folder)
    record = {"format": 1, "base_model": str(tiny.folder), "settings": dict(settings), "data": None, "eval_data": None}
    record |= {"rows": {}, "trainable_parameters": 1, "versions": {}, "results": {"eval_exact": 0.5}}
    (folder / "training.json").write_text(json.dumps(record | fields))
    return folder


@torch.no_grad()
def logits_of(folder, conversation):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model(**encode(load_processor(str(folder)), conversation)).logits


def contents(folder):
    return {os.path.relpath(path, folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names_in(folder):
    """The files of an export, without its card, its manifest and its code."""
    return {name for name in contents(folder) if not name.endswith(".py")} - {"README.md", MANIFEST}


def snippet(folder):
    return re.search(r"```python\n(.*?)\n```", (folder / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
