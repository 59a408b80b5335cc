import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn

from polyvlm import ChatCollator
from polyvlm.modeling.optimizations import dot_products, onednn_matmul, widened_matmul
from polyvlm.modeling.optimizations.redirect import linear
from polyvlm.modeling.optimizations.registry import apply_optimizations

from ...helpers import GREEDY, assert_close
from .common import operations

HALF = (torch.bfloat16, torch.float16)
DOTS = "_embedding_bag_per_sample_weights_backward"


def fast_linear(*tensors):
    apply_optimizations(module := nn.Module())
    return linear(module, *tensors)


@pytest.fixture
def emulated(monkeypatch):
    """A CPU without instructions for half precision, whatever this one has."""
    monkeypatch.setattr(widened_matmul, "emulated_dtypes", lambda: frozenset(HALF))
    monkeypatch.setattr(dot_products, "_dotted_dtypes", frozenset)


@pytest.fixture
def dotted(monkeypatch):
    """An x86 CPU with instructions for half precision, on which even a tiny model's layers count as large."""
    monkeypatch.setattr(widened_matmul, "emulated_dtypes", frozenset)
    monkeypatch.setattr(dot_products, "_dotted_dtypes", lambda: frozenset({torch.float32, *HALF}))
    monkeypatch.setattr(dot_products, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(dot_products, "_LEAST_WIDTH", 0)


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
    matrices = {layer.weight.shape for layer in model.modules() if type(layer) is nn.Linear}
    assert {kept.dtype for kept in saved if kept.shape in matrices} == {torch.bfloat16}


@pytest.mark.usefixtures("emulated")
def test_the_choice_follows_the_weights(onevision):
    def redirected(model):
        return {bool(layer._forward_pre_hooks) for layer in model.modules() if type(layer) is nn.Linear}

    model, inputs = onevision.load(), onevision.inputs(onevision.conversations()[0])
    assert redirected(model) == {False}
    assert redirected(model.bfloat16()) == {True}
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin(**inputs).logits.equal(model(**inputs).logits)
        assert redirected(twin.float()) == {False}
    with torch._subclasses.FakeTensorMode():
        on_a_gpu = nn.Linear(4, 4, dtype=torch.bfloat16, device="meta")
        apply_optimizations(on_a_gpu)
        on_a_gpu.weight = nn.Parameter(torch.empty(4, 4, dtype=torch.bfloat16, device="cuda"), requires_grad=False)
        apply_optimizations(on_a_gpu)
    assert redirected(on_a_gpu) == {False}


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_is_widened_where_onednn_only_emulates_it(monkeypatch, native):
    monkeypatch.setattr(widened_matmul, "dtypes_without_onednn", frozenset)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert (torch.bfloat16 in widened_matmul.emulated_dtypes.__wrapped__()) != native


@pytest.mark.usefixtures("dotted")
def test_a_cpu_with_the_instructions_widens_nothing(onevision):
    model, inputs = onevision.load(dtype=torch.bfloat16), onevision.inputs(onevision.conversations()[0])
    assert {dtype for _, dtype in operations(lambda: model(**inputs), "mm", "addmm")} == {"c10::BFloat16"}


@pytest.mark.usefixtures("dotted")
@pytest.mark.parametrize("dtype", [torch.float32, *HALF], ids=str)
@pytest.mark.parametrize("shape", [(4100,), (1, 1, 4100), (2, 1, 4100)], ids=str)
@pytest.mark.parametrize("strided", [False, True])
@torch.no_grad()
def test_dot_products_sum_in_float32(dtype, shape, strided):
    torch.manual_seed(0)
    inputs, weight, bias = (torch.randn(size).to(dtype) for size in (shape, (130, 4100), (130,)))
    if strided:
        inputs = inputs.repeat_interleave(2, -1)[..., ::2]
    for offset in (bias, None):
        assert operations(partial(fast_linear, inputs, weight, offset), DOTS)
        actual = fast_linear(inputs, weight, offset)
        expected = nn.functional.linear(inputs.double(), weight.double(), None if offset is None else offset.double())
        assert actual.dtype == dtype
        assert actual.is_contiguous()
        rounding = torch.finfo(dtype).eps
        torch.testing.assert_close(actual.double(), expected, rtol=rounding, atol=1e-3 + 2 * rounding)


@pytest.mark.usefixtures("dotted")
def test_dot_products_leave_gradients_autocast_and_errors_to_torch():
    layer, row = nn.Linear(8, 3), torch.ones(1, 8)
    apply_optimizations(layer)
    layer(row).sum().backward()
    assert layer.weight.grad.equal(torch.ones(3, 8))
    with torch.no_grad():
        assert len(operations(lambda: layer(row), DOTS)) == 1
        assert not operations(lambda: layer(row.expand(5, 8)), DOTS)
        with torch.autocast("cpu"):
            assert layer(row).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            layer(torch.ones(1, 16))
        with pytest.raises(RuntimeError, match="same dtype"):
            layer(row.bfloat16())


@pytest.mark.usefixtures("dotted")
@torch.no_grad()
def test_weights_that_would_slow_the_dot_products_go_to_torch():
    values = torch.arange(26.0)
    for weight in (values[2:].view(3, 8), values[:24].view(4, 6), values[:24].view(8, 3).T):
        row = torch.ones(1, weight.shape[1])
        assert not operations(partial(fast_linear, row, weight), DOTS)
        assert fast_linear(row, weight).equal(weight.sum(1)[None])


@pytest.mark.slow
def test_decoding_by_dot_products_gives_the_same_logits(tiny, request):
    batch = tiny.inputs(tiny.conversations()[:2])
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    expected = tiny.model.generate(**batch, **options)
    request.getfixturevalue("dotted")
    model, results = copy.deepcopy(tiny.load()), []  # A copy's weights are aligned, unlike a mapped file's.
    calls = operations(lambda: results.append(model.generate(**batch, **options)), DOTS)
    assert {tuple(shapes[1]) for shapes, _ in calls} >= {model.lm_head.weight.shape, *decoder_matrices(model)}
    assert_close(results[0].logits, expected.logits)


def decoder_matrices(model):
    return {layer.weight.shape for name, layer in model.get_decoder().named_modules() if name.endswith("q_proj")}


def test_only_amds_cpus_take_dot_products_and_in_each_precision(monkeypatch):
    """The operation behind the dot products is private, so a release of torch could take it away in silence."""
    if not torch.backends.mkl.is_available() or torch.__version__ < "2.13":
        pytest.skip("dot products are for x86 and torch 2.13 or newer")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD EPYC 7B13"})
    assert dot_products._dotted_dtypes.__wrapped__() | widened_matmul.dtypes_without_onednn() == {torch.float32, *HALF}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "Intel Xeon"})
    assert dot_products._dotted_dtypes.__wrapped__() == set()


@pytest.fixture
def onednn(monkeypatch):
    """An AMD CPU with AVX512, on which even a tiny model's layers count as large."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(onednn_matmul, "_is_faster", lambda: True)
    monkeypatch.setattr(onednn_matmul, "_FEWEST_WEIGHTS", 0)


def onednn_calls(work):
    with torch.profiler.profile() as profile:
        work()
    return sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())


@pytest.mark.usefixtures("onednn")
@pytest.mark.parametrize("layout", [torch.clone, lambda one: one.repeat_interleave(2, -1)[..., ::2]])
def test_onednn_gives_torchs_product_and_two_derivatives(layout):
    torch.manual_seed(0)
    tensors = [torch.randn(size, requires_grad=True) for size in ((2, 3, 20), (33, 20), (33,))]

    def results(function):
        output = function(*map(layout, tensors))
        first = torch.autograd.grad(output.sin().sum(), tensors, create_graph=True)
        return output, *first, *torch.autograd.grad(sum(one.sum() for one in first), tensors)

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
