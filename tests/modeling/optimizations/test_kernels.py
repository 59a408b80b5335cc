import copy
import pickle

import pytest
import torch
from torch import nn

from polyvlm import ChatCollator
from polyvlm.modeling.optimizations import onednn_matmul, widened_matmul
from polyvlm.modeling.optimizations.cpu_layers import linear
from polyvlm.modeling.optimizations.registry import apply_optimizations

from ...helpers import assert_close
from .common import operations

HALF = (torch.bfloat16, torch.float16)


def fast_linear(*tensors):
    apply_optimizations(module := nn.Module())
    return linear(module, *tensors)


@pytest.fixture
def emulated(monkeypatch):
    """A CPU without instructions for half precision, whatever this one has."""
    monkeypatch.setattr(widened_matmul, "emulated_dtypes", lambda: frozenset(HALF))


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("shape", [(1, 520), (2, 3, 520), (0, 520)], ids=str)
def test_a_widened_matmul_is_the_float32_one_rounded_once(dtype, shape):
    torch.manual_seed(0)
    narrow = [torch.randn(size).to(dtype).requires_grad_() for size in (shape, (1100, 520), (1100,))]
    wide = [tensor.detach().float().requires_grad_() for tensor in narrow]
    outputs = fast_linear(*narrow), nn.functional.linear(*wide)
    direction = torch.randn_like(outputs[0])
    for output in outputs:
        output.backward(direction.to(output))
    for actual, expected in (outputs, *((a.grad, b.grad) for a, b in zip(narrow, wide, strict=True))):
        assert actual.dtype == dtype
        torch.testing.assert_close(actual.float(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.usefixtures("emulated")
def test_a_training_step_multiplies_in_float32_and_keeps_no_wide_weights(onevision):
    model, batch = onevision.load(dtype=torch.bfloat16).train(), ChatCollator(onevision.processor)
    batch, saved = batch(onevision.training_examples()[:2]), []

    def step():
        with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
            model(**batch).loss.backward()

    matmuls = operations(step, "mm", "addmm", "convolution", "scaled_dot_product_attention")
    assert {dtype for _, dtype in matmuls} == {"float"}
    matrices = {layer.weight.shape for layer in model.modules() if isinstance(layer, nn.Linear)}
    assert {kept.dtype for kept in saved if kept.shape in matrices} == {torch.bfloat16}


@pytest.mark.usefixtures("emulated")
def test_the_choice_follows_the_weights(onevision):
    def overridden(model):
        return {type(layer) is not nn.Linear for layer in model.modules() if isinstance(layer, nn.Linear)}

    model, inputs = onevision.load(), onevision.inputs(onevision.conversations()[0])
    assert overridden(model) == {False}
    assert overridden(model.bfloat16()) == {True}
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(**inputs).logits.equal(model(**inputs).logits)
        assert overridden(twin.float()) == {False}
    with torch._subclasses.FakeTensorMode():
        on_a_gpu = nn.Linear(4, 4, dtype=torch.bfloat16, device="meta")
        apply_optimizations(on_a_gpu)
        on_a_gpu.weight = nn.Parameter(torch.empty(4, 4, dtype=torch.bfloat16, device="cuda"), requires_grad=False)
        apply_optimizations(on_a_gpu)
    assert overridden(on_a_gpu) == {False}


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_is_widened_where_onednn_only_emulates_it(monkeypatch, native):
    monkeypatch.setattr(widened_matmul, "dtypes_without_onednn", frozenset)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert (torch.bfloat16 in widened_matmul.emulated_dtypes.__wrapped__()) != native


def test_a_cpu_with_the_instructions_widens_nothing(onevision, monkeypatch):
    monkeypatch.setattr(widened_matmul, "emulated_dtypes", frozenset)
    model, inputs = onevision.load(dtype=torch.bfloat16), onevision.inputs(onevision.conversations()[0])
    assert {dtype for _, dtype in operations(lambda: model(**inputs), "mm", "addmm")} == {"c10::BFloat16"}


@pytest.fixture
def onednn(monkeypatch):
    """An AMD CPU with AVX512, on which even a tiny model's layers count as large."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(onednn_matmul, "is_faster", lambda: True)
    monkeypatch.setattr(onednn_matmul, "_FEWEST_WEIGHTS", 0)


def onednn_calls(work):
    with torch.profiler.profile() as profile:
        work()
    return sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())


@pytest.mark.usefixtures("onednn")
@pytest.mark.parametrize("layout", [torch.clone, lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2]])
def test_onednn_gives_torchs_product_and_two_derivatives(layout):
    torch.manual_seed(0)
    tensors = [torch.randn(size, requires_grad=True) for size in ((2, 3, 20), (33, 20), (33,))]

    def results(function):
        output = function(*map(layout, tensors))
        first = torch.autograd.grad(output.sin().sum(), tensors, create_graph=True)
        return output, *first, *torch.autograd.grad(sum(gradient.sum() for gradient in first), tensors)

    assert onednn_calls(lambda: results(fast_linear))
    assert_close(results(fast_linear), results(nn.functional.linear), 1e-3)
    with torch.autocast("cpu"):
        assert fast_linear(*tensors).dtype == torch.bfloat16


def test_training_through_onednn_gives_the_same_gradients(onevision, request):
    batch = ChatCollator(onevision.processor)(onevision.training_examples()[:3])
    (expected := onevision.load().train())(**batch).loss.backward()
    request.getfixturevalue("onednn")
    (actual := onevision.load().train()).activation_checkpointing_enable()
    assert onednn_calls(lambda: actual(**batch).loss.backward())
    assert_close(*([weight.grad for weight in model.parameters()] for model in (actual, expected)))
