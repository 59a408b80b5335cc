"""A hub that cannot be reached is never taken for one that lacks a file."""

import json

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from peft import get_peft_model
from transformers import AutoModelForCausalLM

import polyvlm
from polyvlm import InputError

from ..helpers import read_json


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def go_offline(hub, minicpm, tmp_path, monkeypatch):
    """The hub has `me/model`, and `me/adapter` with a processor."""
    hub.add("me/model", files_of(minicpm.folder))
    model = minicpm.load()
    get_peft_model(model, polyvlm.lora_config(model)).save_pretrained(tmp_path / "adapter")
    minicpm.processor.save_pretrained(tmp_path / "adapter")
    config = read_json(tmp_path / "adapter/adapter_config.json") | {"base_model_name_or_path": "me/model"}
    hub.add("me/adapter", files_of(tmp_path / "adapter") | {"adapter_config.json": json.dumps(config).encode()})
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_model_that_is_not_in_the_cache(go_offline):
    go_offline()
    with pytest.raises(ConnectionError, match="the hub cannot be reached, and its config"):
        polyvlm.load("me/model")


def test_stop_tokens_are_not_dropped(go_offline):
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        hf_hub_download("me/model", name)
    go_offline()
    with pytest.raises(ConnectionError, match="tokenizer_config"):
        AutoModelForCausalLM.from_pretrained("me/model")


def test_an_adapters_processor_is_not_dropped(go_offline, tmp_path):
    snapshot_download("me/model")
    snapshot_download("me/adapter", allow_patterns="adapter_*")
    go_offline()
    with pytest.raises(ConnectionError, match="processor_config"):
        polyvlm.load("me/adapter")
    with pytest.raises(InputError, match="the hub cannot be reached"):
        polyvlm.export("me/adapter", tmp_path / "out")


@pytest.mark.parametrize(
    ("fetch", "name"), [(polyvlm.load, "me/model"), (polyvlm.load, "me/adapter"), (snapshot_download, "me/model")]
)
def test_what_is_in_the_cache_loads(go_offline, minicpm, fetch, name):
    fetch(name)
    go_offline()
    assert polyvlm.load(name)[0].generation_config.eos_token_id == minicpm.model.generation_config.eos_token_id
