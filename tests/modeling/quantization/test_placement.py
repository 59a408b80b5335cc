"""`device_map`, `max_memory`, offloading and tensor parallelism change no logit."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from polyvlm import Chat, InputError

from ...helpers import GREEDY, ROOT, assert_close, image, tensors_in
from ...tiny import TINY_MODELS
from .common import both_widths, logits_of, quantized, quantized_layers, settings, variant

pytestmark = pytest.mark.slow


def smallest_units(module, name=""):
    """The modules that can each have a place of their own: those with weights of their own, or with no parts."""
    if list(module.parameters(recurse=False)) or not list(module.children()):
        return [name]
    return [
        unit for key, child in module.named_children() for unit in smallest_units(child, f"{name}.{key}".lstrip("."))
    ]


def assert_saved_whole(tiny, folder):
    """transformers also writes a tied head once that is offloaded or split, so there may be one tensor more."""
    saved, stored = tensors_in(folder), tensors_in(tiny.folder)
    assert_close({name: saved[name] for name in saved.keys() - tiny.model.all_tied_weights_keys.keys()}, stored, 0)
    assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), tiny.model.state_dict(), 0)


@pytest.mark.parametrize("first", [0, 1])
def test_a_split_at_every_boundary(tiny, first, tmp_path):
    units = smallest_units(tiny.model)
    places = {name: ("cpu", "disk")[(index + first) % 2] for index, name in enumerate(units)}
    if tiny.model.all_tied_weights_keys:  # One tensor has one place.
        places["lm_head"] = next(place for name, place in places.items() if name.endswith("embed_tokens"))
    model, batch = tiny.load(device_map=places, offload_folder=tmp_path), tiny.inputs(tiny.conversations())
    assert {weight.device.type for weight in model.parameters()} == {"cpu", "meta"}
    assert_close(logits_of(model, batch.to(model.device)), logits_of(tiny.model, batch))


def test_auto_never_parts_a_weight_from_its_module(tiny):
    """accelerate places such a weight by itself, and then never brings it back from the disk."""
    whole = [name for name, own in tiny.model.named_modules() if type(own).__name__ in tiny.model._no_split_modules]
    for name in smallest_units(tiny.model):
        if list(tiny.model.get_submodule(name).children()):
            assert any(f"{name}.".startswith(f"{unit}.") for unit in whole), name


@pytest.mark.parametrize("share", [0.1, 0.8])
def test_max_memory_offloads_the_rest(tiny, share, tmp_path):
    memory = {"cpu": int(share * tiny.model.get_memory_footprint())}
    model = tiny.load(device_map="auto", max_memory=memory, offload_folder=tmp_path / "offload")
    assert "disk" in model.hf_device_map.values()
    batch = tiny.inputs(tiny.conversations()[:3])
    assert_close(logits_of(model, batch.to(model.device)), logits_of(tiny.model, batch))
    with pytest.warns(UserWarning, match="offloaded modules"):
        model.save_pretrained(tmp_path)
    assert_saved_whole(tiny, tmp_path)


def test_everything_on_disk(tiny, tmp_path):
    model = tiny.load(device_map={"": "disk"}, offload_folder=tmp_path)
    assert {parameter.device.type for parameter in model.parameters()} == {"meta"}
    batch = tiny.inputs(tiny.conversations())
    assert_close(logits_of(model, batch.to(model.device)), logits_of(tiny.model, batch))
    replies = [Chat(own, tiny.processor).send([image(50, 40), "What?"], **GREEDY) for own in (model, tiny.model)]
    assert replies[0] == replies[1]


def test_fp8_files_on_disk(shared, tmp_path):
    source, ids = shared / "goldens/deepseek-v4-vision/checkpoint-fp8", torch.arange(20)[None]
    model = AutoModelForCausalLM.from_pretrained(source, device_map={"": "disk"}, offload_folder=tmp_path)
    assert model(ids).logits.equal(AutoModelForCausalLM.from_pretrained(source)(ids).logits)


@both_widths
def test_a_quantized_model_with_a_layer_on_disk(checkpoints, kind, tmp_path):
    tiny, layer = checkpoints("intern-s1-moe"), "model.language_model.layers.1"
    places = {name: "cpu" for name in smallest_units(tiny.model) if not name.startswith(layer)} | {layer: "disk"}
    options = {"quantization_config": settings(kind, llm_int8_enable_fp32_cpu_offload=True), "offload_folder": tmp_path}
    model, batch = tiny.load(device_map=places, **options), tiny.inputs(tiny.conversations())
    expected = quantized(tiny, kind, skip=["vision", "connector", layer])
    assert quantized_layers(model).keys() == quantized_layers(expected).keys()
    assert_close(logits_of(model, batch), logits_of(expected, batch))

    assert quantized_layers(quantized(tiny, kind, device_map="auto"))
    with pytest.raises(InputError, match="cannot be offloaded"):
        tiny.load(device_map="auto", max_memory={"cpu": 10_000}, **options)


def test_tensor_parallelism_on_two_processes(checkpoints, tmp_path):
    models = {name: checkpoints(name) for name in TINY_MODELS}
    for name, tiny in models.items():
        if "omni" in name:  # Each process needs a key head of its own.
            models[name] = variant(tiny, tmp_path / "two" / name, text_config={"num_key_value_heads": 2})
    folders = {name: str(tiny.folder) for name, tiny in models.items()}
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    script = ["-m", "tests.modeling.quantization.tensor_parallel", json.dumps(folders), str(tmp_path)]
    subprocess.run([sys.executable, *launch, *script], cwd=ROOT, check=True, timeout=400)
    for name, tiny in models.items():
        result, batch = torch.load(tmp_path / f"{name}.pt"), tiny.inputs(tiny.conversations())
        assert result["split"] > 0, name
        assert_close(result["logits"], logits_of(tiny.model, batch))
        assert result["generated"].equal(tiny.model.generate(**batch, **GREEDY)), name
        assert_saved_whole(tiny, tmp_path / name)
