"""Generating, evaluating, training, saving, reloading, merging and dequantizing, in any order."""

import copy
import itertools
from functools import partial

import bitsandbytes as bnb
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from polyvlm import ChatCollator, InputError, lora_config

from ...helpers import GREEDY, assert_close, tensors_in
from ...properties.test_09_lora import parts_of
from .common import WITH_EXPERTS, both_widths, error, logits_of, quantized, quantized_layers

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def avx512_bf16(monkeypatch):
    """On such a CPU bitsandbytes repacks 4-bit weights in the first forward pass, unless it is told not to."""
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)


@pytest.fixture(params=WITH_EXPERTS)
def moe(request, checkpoints):
    return checkpoints(request.param)


def adapted(model, parts, **options):
    torch.manual_seed(0)
    return get_peft_model(model, lora_config(model, parts, r=2, lora_alpha=1, init_lora_weights=False, **options))


def gradients(model, batch):
    model.train().zero_grad()
    model(**batch).loss.backward()
    model.eval()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


@both_widths
def test_generate_save_reload_and_qlora(tiny, kind, tmp_path):
    model, inputs = quantized(tiny, kind), tiny.inputs(tiny.conversations()[:2])
    before = copy.deepcopy(model.state_dict())
    generated = model.generate(**inputs, **GREEDY)
    model.save_pretrained(tmp_path)
    assert tensors_in(tmp_path).keys() > tensors_in(tiny.folder).keys()
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert model.generate(**inputs, **GREEDY).equal(generated)
    assert_close(model.state_dict(), before, 0)

    batch, parts = ChatCollator(tiny.processor)(tiny.training_examples()), parts_of(tiny)
    expected = gradients(adapted(quantized(tiny, kind).dequantize(), parts), batch)
    model = adapted(prepare_model_for_kbit_training(model), parts)
    assert model.is_activation_checkpointing
    assert all(gradient.any() for gradient in expected.values())
    assert_close(gradients(model, batch), expected)


@both_widths
def test_qlora_through_quantized_encoders(tiny, kind):
    batch, parts = ChatCollator(tiny.processor)(tiny.training_examples()), set(parts_of(tiny)) - {"language", "experts"}
    expected = gradients(adapted(quantized(tiny, kind, skip=[]).dequantize(), parts), batch)
    model = prepare_model_for_kbit_training(quantized(tiny, kind, skip=[]), True, {"use_reentrant": True})
    assert_close(gradients(adapted(model, parts), batch), expected)


@both_widths
def test_preparing_for_training_leaves_the_experts_small(moe, kind):
    model = prepare_model_for_kbit_training(quantized(moe, kind, dtype=torch.bfloat16))
    assert {weight.element_size() for name, weight in model.named_parameters() if ".experts." in name} == {1}


@both_widths
def test_every_order_ends_with_the_same_model(checkpoints, kind, tmp_path):
    tiny = checkpoints("intern-s1-moe")
    batch, inputs = ChatCollator(tiny.processor)(tiny.training_examples()[:1]), tiny.inputs(tiny.conversations()[0])
    folders = (tmp_path / str(number) for number in itertools.count())

    def generate(model):
        model.generate(**inputs, max_new_tokens=1)
        return model

    def evaluate(model):
        model.eval()(**batch)
        return model

    def run(model):
        return evaluate(generate(model))

    def reload(model):
        model.save_pretrained(folder := next(folders))
        return AutoModelForCausalLM.from_pretrained(folder)

    def train_and_merge(model, between=lambda model: model):
        model = between(adapted(model, ("language", "experts")))
        for name, gradient in gradients(model, batch).items():
            model.get_parameter(name).data -= gradient
        return between(model).merge_and_unload()

    untrained = quantized(tiny, kind).dequantize().state_dict()
    expected = train_and_merge(quantized(tiny, kind)).dequantize().state_dict()
    projections = [name for name in expected if "proj" in name and "language" in name]
    assert {expected[name].equal(untrained[name]) for name in projections} == {False}
    interrupted = [[partial(train_and_merge, between=step)] for step in (generate, evaluate)]
    for steps in [*itertools.permutations((run, reload, train_and_merge)), *interrupted]:
        model = quantized(tiny, kind)
        for step in steps:
            model = step(model)
        assert_close(reload(model.dequantize()).state_dict(), expected, 0)


@both_widths
def test_merging_into_quantized_weights_only_adds_rounding(moe, kind):
    batch = moe.inputs(moe.conversations()[:3])
    for safe in (False, True):
        model = adapted(quantized(moe, kind), ("language", "experts"))
        exact = adapted(quantized(moe, kind).dequantize(), ("language", "experts")).merge_and_unload().state_dict()
        layers = len(quantized_layers(model))
        merged = model.merge_and_unload(safe_merge=safe)
        assert len(quantized_layers(merged)) == layers
        assert error(logits_of(merged, batch), logits_of(merged.dequantize(), batch)) < 0.05
        for name, weight in merged.state_dict().items():
            assert (weight - exact[name]).float().norm() <= (0.01 if kind == "int8" else 0.11) * weight.float().norm()


@both_widths
def test_an_adapter_moves_between_quantized_and_full_precision(moe, kind, tmp_path):
    """The full-precision model has the dequantized weights, so that the two must agree closely."""
    batch = moe.inputs(moe.conversations()[:3])
    loaders = (lambda: quantized(moe, kind), lambda: quantized(moe, kind).dequantize())
    for make, read in (loaders, loaders[::-1]):
        trained = adapted(make(), parts_of(moe)).train()  # In training, 8-bit layers do not round their inputs.
        trained.save_pretrained(tmp_path)
        expected = logits_of(trained, batch)
        assert_close(logits_of(PeftModel.from_pretrained(read(), tmp_path).train(), batch), expected)
        model = read()
        model.load_adapter(tmp_path)
        assert_close(logits_of(model.train(), batch), expected)


def test_an_adapters_folder_loads_with_quantization(moe, tmp_path):
    model, batch = adapted(quantized(moe, "nf4"), parts_of(moe)), moe.inputs(moe.conversations()[0])
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=model.config.quantization_config)
    assert_close(logits_of(loaded, batch), logits_of(model, batch))


def test_adapters_on_experts_can_be_switched_and_combined(moe):
    batch, results = moe.inputs(moe.conversations()[0]), []
    for model in (quantized(moe, "nf4"), quantized(moe, "nf4").dequantize()):
        model = adapted(model, "experts")
        model.add_adapter("second", lora_config(model, "experts", r=3, init_lora_weights=False))
        with model.disable_adapter():
            off = logits_of(model, batch)
        model.base_model.set_adapter(["default", "second"])
        results.append((off, logits_of(copy.deepcopy(model), batch)))
    assert_close(*results)
    assert error(*results[0]) > 0.01


def test_an_adapter_on_each_experts_layers_survives_saving(moe, tmp_path):
    config = LoraConfig(target_modules=r".*experts\.each\.\d+\.w_.*", init_lora_weights=False)
    model, batch = get_peft_model(quantized(moe, "nf4"), config), moe.inputs(moe.conversations()[0])
    model.save_pretrained(tmp_path)
    assert_close(logits_of(PeftModel.from_pretrained(quantized(moe, "nf4"), tmp_path), batch), logits_of(model, batch))


@both_widths
def test_trainer_learns_in_half_precision(moe, kind, tmp_path):
    model = quantized(moe, kind, dtype=torch.bfloat16)
    model = get_peft_model(model, lora_config(model, "experts"))
    options = {"max_steps": 3, "learning_rate": 0.02, "bf16": True, "use_cpu": True, "activation_checkpointing": True}
    rows = moe.training_examples()[:2]
    trainer = Trainer(model, TrainingArguments(tmp_path, **options), ChatCollator(moe.processor), rows, rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.1


def test_dequantizing_under_an_adapter_is_refused(onevision):
    with pytest.raises(InputError, match="Merge or unload them first"):
        adapted(quantized(onevision, "nf4"), "language").dequantize()
