"""`polyvlm.load` for checkpoints of no family."""

import json
import shutil

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto, processing_auto

import polyvlm
from polyvlm import InputError
from polyvlm.loading.registry import CONFIGS
from polyvlm.modeling.backends.choice import backend_of
from polyvlm.modeling.optimizations import widened_matmul
from polyvlm.processors.core.task import Task
from polyvlm.training.lora import continued_config

from ..helpers import assert_close, image, read_json, user
from ..modeling.optimizations.common import operations

QUESTION = [user(image(90, 60, 1), "What is this?")]


@pytest.fixture
def qwen(stock_checkpoints):
    return stock_checkpoints("qwen3_vl")


@pytest.fixture
def folder(qwen, tmp_path):
    """A copy of a checkpoint to change."""
    return shutil.copytree(qwen.folder, tmp_path / "copy")


def update(file, **changes):
    file.write_text(json.dumps(read_json(file) | changes))


def adapt(model):
    targets = [layer for part in ("language", "vision") for layer in backend_of(model).lora_targets(part)]
    names = [name for name, module in model.named_modules() if module in targets]
    return get_peft_model(model, LoraConfig(target_modules=names, init_lora_weights=False, task_type="CAUSAL_LM"))


def test_the_classes_are_transformers_own(stock):
    model, processor = polyvlm.load(stock.folder)
    assert type(model) is type(stock.model) is getattr(hf, type(model).__name__)
    assert type(processor.stock) is type(stock.processor) is getattr(hf, type(stock.processor).__name__)
    assert not model.training
    assert not model.use_kernels
    assert model(**(inputs := stock.inputs(QUESTION))).logits.equal(stock.model(**inputs).logits)


def test_importing_polyvlm_registers_nothing_for_other_types():
    ours = {*CONFIGS.values(), *(config.stock_class for config in CONFIGS.values())}
    mappings = (hf.MODEL_MAPPING, hf.MODEL_FOR_CAUSAL_LM_MAPPING, hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    for mapping in (*mappings, hf.PROCESSOR_MAPPING, hf.IMAGE_PROCESSOR_MAPPING, hf.VIDEO_PROCESSOR_MAPPING):
        assert mapping._extra_content.keys() <= ours
    for model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - CONFIGS.keys():
        assert model_type not in hf.CONFIG_MAPPING._extra_content
    assert {"qwen3_vl", "gemma3", "internvl", "minicpmv4_6"} <= processing_auto.PROCESSOR_MAPPING_NAMES.keys()


def test_an_adapter_loads_on_its_base_with_its_task(stock, tmp_path):
    adapted, inputs = adapt(stock.load()).eval(), stock.inputs(QUESTION)
    adapted.save_pretrained(tmp_path)
    Task(prompt="Which?").save_pretrained(tmp_path)
    model, processor = polyvlm.load(tmp_path)
    assert_close(model(**inputs).logits, adapted(**inputs).logits)
    assert processor.task.prompt == "Which?" == polyvlm.load(stock.folder, task=tmp_path)[1].task.prompt
    predictions = (polyvlm.predict(one, processor, [QUESTION], max_new_tokens=4) for one in (model, adapted))
    [loaded], [expected] = predictions
    assert (loaded.text, loaded.confidence) == (expected.text, pytest.approx(expected.confidence, rel=1e-4))
    model.disable_adapters()
    assert_close(model(**inputs).logits, stock.model(**inputs).logits)


def test_a_loaded_adapter_is_kept_when_it_is_wrapped_for_training(qwen, tmp_path):
    adapted, inputs = adapt(qwen.load()).eval(), qwen.inputs(QUESTION)
    adapted.save_pretrained(tmp_path)
    model, _ = polyvlm.load(tmp_path)
    with pytest.warns(UserWarning, match="PEFT|peft_config"):
        continued = get_peft_model(model, continued_config(model.loaded_adapter))
    assert_close(continued(**inputs).logits, adapted(**inputs).logits)


@pytest.mark.slow
def test_an_adapter_for_another_model_is_refused(qwen, stock_checkpoints, tmp_path):
    adapt(stock_checkpoints("gemma4-channel").load()).save_pretrained(tmp_path)
    update(tmp_path / "adapter_config.json", base_model_name_or_path=str(qwen.folder))
    with pytest.raises(InputError, match="match no adapted module"):
        polyvlm.load(tmp_path)


@pytest.mark.parametrize("quantize", ["4bit", pytest.param("8bit", marks=pytest.mark.slow)])
def test_only_the_decoder_is_quantized(stock, quantize, tmp_path):
    model, processor = polyvlm.load(stock.folder, quantize=quantize)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    quantized = {name for name, layer in layers.items() if type(layer).__module__.startswith("bitsandbytes")}
    assert quantized == {name for name in layers if name.startswith(("model.language_model.", "model.text_model."))}
    assert not any(getattr(layer, "support_avx512bf16_for_cpu", False) for layer in layers.values())

    logits = model(**(inputs := stock.inputs(QUESTION))).logits
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    assert_close(polyvlm.load(tmp_path)[0](**inputs).logits, logits)


@pytest.mark.slow
def test_a_model_runs_with_its_first_weights_offloaded(qwen, tmp_path):
    places = {"model.visual": "disk", "model.language_model": "disk", "lm_head": "cpu"}
    offloaded = qwen.load(device_map=places, offload_folder=tmp_path)
    chats = [polyvlm.Chat(model, qwen.processor) for model in (offloaded, qwen.model)]
    for content in (QUESTION[0]["content"], QUESTION[0]["content"]):
        assert chats[0].send(content, max_new_tokens=4) == chats[1].send(content, max_new_tokens=4)


def test_a_config_turns_off_no_cache_and_brings_in_no_code(qwen, folder):
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    auto_map = dict.fromkeys(("AutoConfig", "AutoModelForImageTextToText", "AutoProcessor"), "remote.Remote")
    update(folder / "config.json", auto_map=auto_map, use_cache=False, _attn_implementation="someone/kernel")
    update(folder / "processor_config.json", auto_map=auto_map)
    update(folder / "generation_config.json", use_cache=False)
    model, _ = polyvlm.load(folder)
    assert type(model) is type(qwen.model)
    assert model.generation_config.use_cache
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "llama"}, "type llama, which is text-only"),
        ({"model_type": "florence2"}, "encoder-decoder model of type florence2"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "remote.Remote"}}, "homemade, which needs the code"),
        ({"model_type": "homemade"}, "homemade, which is unknown"),
    ],
)
def test_other_types_are_refused_by_name(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=cause):
        polyvlm.load(tmp_path)


def test_a_checkpoint_that_lacks_something_is_refused(folder):
    weights = load_file(file := folder / "model.safetensors")
    save_file({name: value for name, value in weights.items() if "merger" not in name}, file)
    with pytest.raises(InputError, match=r"lacks \d+ weights, which would stay random"):
        polyvlm.load(folder)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(InputError, match="damaged"):
        polyvlm.load(folder)
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="no chat template"):
        polyvlm.load(folder)


def test_no_encoder_can_be_left_out(qwen, stock_checkpoints):
    assert polyvlm.load(qwen.folder, modalities=["image"])
    for stock, modalities in ((qwen, []), (qwen, ["audio"]), (stock_checkpoints("gemma4-channel"), ["image"])):
        with pytest.raises(InputError, match=f"`modalities` is .* {type(stock.model).__name__} always loads"):
            polyvlm.load(stock.folder, modalities=modalities)


def test_compile_says_that_it_does_nothing(qwen, capsys):
    assert type(polyvlm.load(qwen.folder, compile=True)[0]) is type(qwen.model)
    assert "decodes without compiling: qwen3_vl" in capsys.readouterr().err


@torch.no_grad()
def test_a_cpu_without_bfloat16_multiplies_in_float32(qwen, monkeypatch):
    """Emulated matmuls would be many times slower."""
    monkeypatch.setattr(widened_matmul, "emulated_dtypes", lambda: {torch.bfloat16})
    model, ids = polyvlm.load(qwen.folder, dtype="bfloat16", device_map="cpu")[0], torch.arange(8)[None]
    assert {dtype for _, dtype in operations(lambda: model(input_ids=ids), "mm", "addmm")} == {"float"}
    assert model.dtype == torch.bfloat16


@torch.no_grad()
def test_w8a8_takes_the_towers_blocks(qwen, monkeypatch):
    monkeypatch.setattr("polyvlm.loading.load.has_int8_instructions", lambda: True)
    model, inputs = polyvlm.load(qwen.folder, quantize="w8a8", device_map="cpu")[0], qwen.inputs(QUESTION)
    converted = [name for name, module in model.named_modules() if type(module).__name__ == "W8A8Linear"]
    assert {name.split(".")[2] for name in converted} == {"blocks"}
    exact = qwen.model(**inputs).logits
    assert 0 < (model(**inputs).logits - exact).norm() < 0.05 * exact.norm()
