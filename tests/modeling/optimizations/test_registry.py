import pytest
import torch
from peft import get_peft_model
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP

from polyvlm import ChatCollator, InputError, lora_config
from polyvlm.modeling.layers import chunks
from polyvlm.modeling.optimizations import widened_matmul
from polyvlm.modeling.optimizations.registry import OPTIMIZATIONS

from ...helpers import GREEDY, ROOT, assert_close, count_calls, image, user
from ...properties.test_08_training import gradients
from .common import operations, rows_of_matmuls


@pytest.fixture
def load(monkeypatch):
    def with_optimizations(tiny, names, **options):
        monkeypatch.setenv("POLYVLM_OPTIMIZATIONS", names)
        return tiny.load(**options)

    return with_optimizations


def test_results_are_the_same_without_any(tiny, load, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 512)
    prompts, batch = tiny.inputs(tiny.conversations()[:2]), ChatCollator(tiny.processor)(tiny.training_examples()[:4])

    def results(model):
        output = model.generate(**prompts, **GREEDY, num_beams=2, return_dict_in_generate=True, output_logits=True)
        torch.manual_seed(0)
        model = get_peft_model(model, lora_config(model, init_lora_weights=False)).train()
        model(**batch).loss.backward()
        return output.sequences, output.logits, gradients(model)

    assert_close(results(load(tiny, "none")), results(load(tiny, "all")))


def test_none_leaves_plain_modules_that_do_all_the_work(onevision, load, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 512)
    monkeypatch.setattr(widened_matmul, "emulated_dtypes", lambda: {torch.bfloat16})
    model = load(onevision, "none", dtype=torch.bfloat16)
    layer = model.get_decoder().layers[0]
    assert (type(layer.mlp), layer.self_attn.config) == (Qwen2MLP, model.config.text_config)
    assert not any(module._forward_pre_hooks or hasattr(module, "stock_class") for module in model.base_model.modules())

    tower, inputs = model.base_model.vision_tower, onevision.inputs([[user(image(60, 40), "What?")]] * 2)
    patches = operations(lambda: tower(inputs.pixel_values), "conv2d")
    assert [(shapes[0][0], dtype) for shapes, dtype in patches] == [(len(inputs.pixel_values), "c10::BFloat16")]
    calls = count_calls(model.get_input_embeddings())
    model.generate(**inputs, max_new_tokens=1, num_beams=3)
    batch = ChatCollator(onevision.processor)(onevision.training_examples())
    adapted = get_peft_model(model, lora_config(model)).train()
    assert rows_of_matmuls(lambda: adapted(**batch), model.lm_head.weight) == [(batch.labels != -100).sum()]
    assert [len(ids) for ids in calls] == [6, len(batch.labels)]


def test_a_list_chooses_some_and_the_model_keeps_its_choice(onevision, load, monkeypatch):
    model = load(onevision, " Chunked_MLP, auto_packing")
    monkeypatch.setenv("POLYVLM_OPTIMIZATIONS", "all")
    assert {module.optimizations for module in model.bfloat16().modules()} == {
        frozenset({"chunked_mlp", "auto_packing"})
    }
    assert type(model.get_decoder().layers[0].mlp) is not Qwen2MLP


def test_a_module_that_another_library_has_subclassed_keeps_its_class(minicpm):
    """FSDP does this, and moving the model applies the optimizations again."""
    model = minicpm.load()
    modules = (model.get_encoder("image"), model.base_model.resampler, model.get_decoder().layers[0].mlp)
    classes = [type("Wrapped", (type(module),), {}) for module in modules]
    for module, wrapped in zip(modules, classes, strict=True):
        module.__class__ = wrapped
    model.to("cpu")
    assert list(map(type, modules)) == classes


def test_an_unknown_name_is_refused(onevision, load):
    with pytest.raises(InputError, match=r"POLYVLM_OPTIMIZATIONS names 'chunked'.*chunked_mlp"):
        load(onevision, "chunked")


@pytest.mark.parametrize("name", OPTIMIZATIONS)
def test_each_has_a_file_and_a_measurement(name):
    assert (ROOT / f"modeling/optimizations/{name}.py").is_file()
    assert f"| `{name}` |" in (ROOT / "docs/performance.md").read_text(encoding="utf-8")
