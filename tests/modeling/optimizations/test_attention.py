"""`onednn_attention` against torch's attention in float32, on any CPU."""

from unittest import mock

import pytest
import torch
from torch import nn
from transformers import AttentionInterface

from polyvlm import ChatCollator
from polyvlm.modeling.layers.packing import ExampleMask
from polyvlm.modeling.optimizations import onednn_attention, widened_matmul
from polyvlm.modeling.optimizations.cpu_attention import cpu_sdpa
from polyvlm.modeling.optimizations.registry import apply_optimizations

LENGTH = 21
CAUSAL = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool).tril()
IS_TOKEN = torch.arange(LENGTH) >= torch.tensor([[0], [11]])
CASES = {
    "encoder": (2, LENGTH, None, False),
    "resampler": (2, 9, None, False),
    "causal": (2, LENGTH, None, True),
    "static cache": (2, 13, None, True),
    "left padding": (2, LENGTH, CAUSAL & IS_TOKEN[:, None, None], True),
    "follow-up": (2, 10, CAUSAL[:, :, -10:], True),
    "packed": (1, LENGTH, torch.tensor([[[[10, 1, 10]]]]).as_subclass(ExampleMask), True),
}


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(widened_matmul, "emulated_dtypes", frozenset)
    monkeypatch.setattr(onednn_attention, "is_faster", lambda: True)
    monkeypatch.setattr(onednn_attention, "_FEWEST_QUERIES", 2)
    monkeypatch.setattr(onednn_attention, "_BLOCK", 8)


def distance(actual, expected):
    return float((actual.float() - expected).detach().norm() / expected.detach().norm())


def fused_kernel():
    function = nn.functional.scaled_dot_product_attention
    return mock.patch.object(nn.functional, "scaled_dot_product_attention", side_effect=function)


def layer_and_states(case):
    batch, queries, _, is_causal = CASES[case]
    apply_optimizations(layer := nn.Module())
    layer.is_causal, layer.num_key_value_groups = is_causal, 3
    torch.manual_seed(0)
    return layer, [torch.randn(batch, *size, 12).bfloat16() for size in ((6, queries), (2, LENGTH), (2, LENGTH))]


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_are_those_of_float32(case):
    (layer, narrow), mask = layer_and_states(case), CASES[case][2]
    wide = [states.requires_grad_().detach().float().requires_grad_() for states in narrow]
    is_used = IS_TOKEN[..., None, None] if case == "left padding" else torch.tensor(True)
    with fused_kernel() as fused:
        actual = cpu_sdpa(layer, *narrow, mask, scaling=0.3)[0] * is_used
    expected = AttentionInterface()["sdpa"](layer, *wide, mask, scaling=0.3)[0] * is_used
    assert not fused.called
    assert distance(actual, expected) < 0.01
    direction = torch.randn_like(actual)
    for output in (actual, expected):
        output.backward(direction.to(output))
    assert max(distance(a.grad, b.grad) for a, b in zip(narrow, wide, strict=True)) < 0.02


@pytest.mark.parametrize("case", CASES)
def test_large_scores_are_not_rounded(case):
    (layer, states), mask = layer_and_states(case), CASES[case][2]
    for tensor in states[:2]:
        tensor[..., :2] += 16
    actual, expected = (attend(layer, *states, mask)[0] for attend in (cpu_sdpa, AttentionInterface()["sdpa"]))
    torch.testing.assert_close(actual, expected)


def test_a_model_uses_it_in_every_layer_unless_it_is_off(onevision, monkeypatch):
    monkeypatch.setattr(onednn_attention, "_BLOCK", 4096)
    batch, losses = ChatCollator(onevision.processor)(onevision.training_examples()[:1]), []
    prompts = onevision.inputs(onevision.conversations()[:2])
    for names in ("all", "none"):
        monkeypatch.setenv("POLYVLM_OPTIMIZATIONS", names)
        model = onevision.load(dtype=torch.bfloat16).train()
        model.activation_checkpointing_enable()
        with fused_kernel() as fused:
            losses.append(model(**batch).loss)
            losses[-1].backward()
            model.eval().generate(**prompts, max_new_tokens=1)
        assert fused.called == (names == "none")
    assert distance(*losses) < 0.01
