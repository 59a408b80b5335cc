"""`quantize="w8a8"`. `torch._int_mm` is right on any CPU, so only the refusal depends on this one's instructions."""

import pytest
import torch
from torch import nn

import polyvlm
from polyvlm.inference.model_state import encoder_checksum
from polyvlm.modeling.backends.choice import backend_of
from polyvlm.modeling.layers.encoder import EncoderBlock
from polyvlm.modeling.quantization.w8a8 import W8A8Linear

from ...helpers import image, user
from ..compiled.common import with_adapter


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr("polyvlm.loading.load.has_int8_instructions", lambda: True)
    return lambda folder, quantize="w8a8": polyvlm.load(folder, quantize=quantize, dtype="float32", device_map="cpu")[0]


def distance(actual, expected):
    return float(((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_outliers_cost_the_other_channels_and_tokens_little(dtype, bias):
    torch.manual_seed(0)
    layer, inputs = W8A8Linear(300, 40, bias).to(dtype), torch.randn(2, 9, 300)
    layer.weight[:, 7] = 0
    inputs[..., 7] = 50
    inputs[0, 0] *= 100
    inputs = inputs.to(dtype)
    weights = [weight.float() for weight in layer.parameters()]
    expected = nn.functional.linear(inputs.float(), *weights)
    assert layer(inputs).dtype == dtype
    steps = inputs.float().abs().amax(-1, keepdim=True) / 127
    unrotated = nn.functional.linear((inputs / steps).round() * steps, *weights)
    assert 0.001 < distance(layer(inputs), expected) < distance(unrotated, expected) / 2
    torch.testing.assert_close(layer(inputs[1, :1]), layer(inputs)[1, :1])
    assert layer(torch.zeros_like(inputs)).isfinite().all()


def test_edited_weights_count_and_gradients_are_exact():
    layer, inputs = W8A8Linear(32, 8, bias=False), torch.randn(3, 32)
    assert layer(inputs).equal(nn.functional.linear(inputs, layer.weight))
    with torch.no_grad():
        before = layer(inputs)
        layer.weight.data[5] *= 2
        assert layer(inputs)[:, 5].equal(2 * before[:, 5])


@torch.no_grad()
def test_only_the_encoders_blocks_change(tiny, load):
    model = load(tiny.folder)
    inputs, other = (tiny.inputs([user(image(50, 40, seed), "What?")]) for seed in (0, 1))
    blocks = [module for module in model.modules() if isinstance(module, EncoderBlock)]
    expected = {layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)}
    assert {layer for layer in model.float().modules() if isinstance(layer, W8A8Linear)} == expected != set()
    exact, unrelated = (tiny.model(**batch).logits[:, -1] for batch in (inputs, other))
    assert 0 < distance(model(**inputs).logits[:, -1], exact) < distance(unrelated, exact) / 5
    assert encoder_checksum(backend_of(model)) != encoder_checksum(backend_of(tiny.model))


@torch.no_grad()
def test_an_adapter_of_the_tower_applies_and_the_saved_model_is_unquantized(onevision, load, tmp_path):
    base, inputs = onevision.load(), onevision.inputs([user(image(50, 40), "What?")])
    with_adapter(base, polyvlm.lora_config(base, parts=["vision"])).save_pretrained(tmp_path / "adapter")
    load(onevision.folder).save_pretrained(tmp_path / "saved")
    quantized, exact = (load(tmp_path / "adapter", quantize)(**inputs).logits for quantize in ("w8a8", None))
    assert 0 < distance(quantized, exact) < distance(onevision.model(**inputs).logits, exact) / 10
    assert (
        type(onevision.model)
        .from_pretrained(tmp_path / "saved")(**inputs)
        .logits.equal(onevision.model(**inputs).logits)
    )


def test_a_model_without_encoders_is_refused(onevision, monkeypatch):
    monkeypatch.setattr("polyvlm.loading.load.has_int8_instructions", lambda: True)
    with pytest.raises(polyvlm.InputError, match="this model has none"):
        polyvlm.load(onevision.folder, quantize="w8a8", modalities=[], device_map="cpu")


def test_a_cpu_without_the_instructions_is_refused(onevision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: False)
    with pytest.raises(polyvlm.InputError, match="w8a8 needs a CPU with AVX512-VNNI"):
        polyvlm.load(onevision.folder, quantize="w8a8")
