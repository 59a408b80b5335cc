"""Adapters made with other code, under other spellings of the module names."""

import json

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from polyvlm import InputError, lora_config

from ..helpers import assert_close, read_json

LOADERS = {
    "peft": lambda tiny, folder: PeftModel.from_pretrained(tiny.load(), folder),
    "load_adapter": lambda tiny, folder: (model := tiny.load(), model.load_adapter(folder))[0],
    "auto": lambda tiny, folder: AutoModelForCausalLM.from_pretrained(folder),
}


@pytest.fixture(params=LOADERS.values(), ids=LOADERS)
def load(request):
    return request.param


def write_official_adapter(tiny, folder, suffixes, target_modules, whole=()):
    """An adapter spelled like the checkpoint, and the model that merging it into the checkpoint's file gives."""
    torch.manual_seed(0)
    weights, adapter = load_file(tiny.folder / "model.safetensors"), {}
    for name, weight in weights.items():
        module = f"base_model.model.{name.removesuffix('.weight')}"
        if any(part in name.split(".") for part in whole):
            adapter[f"base_model.model.{name}"] = weight.add_(0.1 * torch.randn_like(weight)).clone()
        elif name.endswith(suffixes):
            down, up = 0.1 * torch.randn(2, weight.shape[1]), 0.1 * torch.randn(weight.shape[0], 2)
            adapter |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            weight += up @ down
    options = {"modules_to_save": list(whole) or None, "base_model_name_or_path": str(tiny.folder)}
    LoraConfig(r=2, lora_alpha=2, target_modules=target_modules, **options).save_pretrained(folder)
    save_file(adapter, folder / "adapter_model.safetensors")

    tiny.load().save_pretrained(folder / "merged")
    save_file(weights, folder / "merged/model.safetensors")
    return AutoModelForCausalLM.from_pretrained(folder / "merged")


def assert_same(tiny, actual, expected):
    batch = tiny.inputs(tiny.conversations())
    assert not torch.allclose(expected(**batch).logits, tiny.model(**batch).logits, atol=1e-3)
    assert_close(actual(**batch).logits, expected(**batch).logits)


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize("version", ["2.0", "2.5", "4.5"])
def test_adapter_from_the_minicpm_authors_script(checkpoints, version, load, tmp_path):
    tiny = checkpoints(f"minicpm-v-{version}")
    targets = r"llm\..*layers\.\d+\.self_attn\.(q_proj|v_proj)"
    whole = ("embed_tokens", "resampler", "vpm")
    merged = write_official_adapter(tiny, tmp_path, ("q_proj.weight", "v_proj.weight"), targets, whole)
    assert_same(tiny, load(tiny, tmp_path), merged)


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize("name", ["llava-onevision", "minicpm-v-2.6"])
def test_adapter_spelled_like_the_checkpoint(checkpoints, name, load, tmp_path):
    tiny = checkpoints(name)
    merged = write_official_adapter(tiny, tmp_path, (".q_proj.weight", "fc1.weight"), ["q_proj", "fc1"])
    assert_same(tiny, load(tiny, tmp_path), merged)


def test_load_adapter_also_translates_the_targets(onevision, tmp_path):
    targets = r"(language_model\.model|vision_tower\.vision_model)\..*\.q_proj"
    merged = write_official_adapter(onevision, tmp_path, ("q_proj.weight",), targets)
    assert_same(onevision, AutoModelForCausalLM.from_pretrained(tmp_path), merged)


def test_adapter_from_the_stock_class(onevision, load, tmp_path):
    stock = transformers.LlavaOnevisionForConditionalGeneration.from_pretrained(onevision.folder)
    stock = get_peft_model(stock, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    stock.save_pretrained(tmp_path)
    stock.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same(onevision, load(onevision, tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))


def test_a_key_that_matches_nothing_is_an_error(tiny, load, tmp_path):
    model = tiny.load()
    get_peft_model(model, lora_config(model)).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "adapter_model.safetensors")
    name = next(iter(weights))
    save_file(weights | {name.replace(".0.", ".7."): weights[name].clone()}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(InputError, match=r"match no adapted module.*\.7\."):
        load(tiny, tmp_path)


def test_peft_refuses_targets_that_cover_only_part_of_the_weights(onevision, tmp_path):
    write_official_adapter(onevision, tmp_path, ("q_proj.weight",), ["q_proj"])
    config = read_json(tmp_path / "adapter_config.json") | {"target_modules": r".*vision_tower.*q_proj"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="load_adapter"):
        PeftModel.from_pretrained(onevision.load(), tmp_path)


def test_a_second_adapter_targets_the_same_layers(onevision):
    model = onevision.load()
    first = lora_config(model, r=4)
    targets = set(first.target_modules)
    assert (first.r, first.lora_alpha) == (4, 8)
    assert lora_config(get_peft_model(model, first)).target_modules == targets
