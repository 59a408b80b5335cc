"""Each fast path is taken where it should be, and changes no result. How fast it is belongs to `benchmarks/`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from transformers import AttentionInterface, CompileConfig

from polyvlm import ChatCollator
from polyvlm.modeling import kernels
from polyvlm.modeling.layers.encoder import PackedAttention

from .helpers import GREEDY, assert_close, count_calls, reply, user
from .properties.test_08_training import gradients, standard_loss

HALF = (torch.bfloat16, torch.float16)


@pytest.fixture
def emulated(monkeypatch):
    """A CPU without instructions for half precision, whatever this one has."""
    monkeypatch.setattr(kernels, "_emulated_dtypes", lambda: frozenset(HALF))


def operations(function, *names):
    """The input shapes and the first input's type in each call of one of these of torch's operations."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    events = (event for event in profile.events() if event.name.removeprefix("aten::") in names)
    return [(event.input_shapes, event.input_dtypes[0]) for event in events]


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("shape", [(1, 520), (2, 3, 520), (0, 520)], ids=str)
def test_a_widened_product_is_the_float32_one_rounded_once(dtype, shape):
    torch.manual_seed(0)
    narrow = [torch.randn(size).to(dtype).requires_grad_() for size in (shape, (1100, 520), (1100,))]
    wide = [tensor.detach().float().requires_grad_() for tensor in narrow]
    outputs = kernels.linear(*narrow), nn.functional.linear(*wide)
    direction = torch.randn_like(outputs[0])
    for output in outputs:
        output.backward(direction.to(output))
    for actual, expected in (outputs, *((a.grad, b.grad) for a, b in zip(narrow, wide, strict=True))):
        assert actual.dtype == dtype
        torch.testing.assert_close(actual.float(), expected, rtol=torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.usefixtures("emulated")
def test_a_training_step_multiplies_in_float32_and_keeps_no_wide_weights(onevision):
    model, batch = onevision.load(dtype=torch.bfloat16).train(), ChatCollator(onevision.processor)
    batch, saved = batch(onevision.training_rows()[:2]), []

    def step():
        with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
            model(**batch).loss.backward()

    products = operations(step, "mm", "addmm", "convolution", "scaled_dot_product_attention")
    assert {dtype for _, dtype in products} == {"float"}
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
        kernels.choose_kernels(on_a_gpu)
        on_a_gpu.weight = nn.Parameter(torch.empty(4, 4, dtype=torch.bfloat16, device="cuda"), requires_grad=False)
        kernels.choose_kernels(on_a_gpu)
    assert redirected(on_a_gpu) == {False}


def test_a_cpu_with_the_instructions_is_left_alone(onevision, monkeypatch):
    monkeypatch.setattr(kernels, "_emulated_dtypes", frozenset)
    model, inputs = onevision.load(dtype=torch.bfloat16), onevision.inputs(onevision.conversations()[0])
    assert {dtype for _, dtype in operations(lambda: model(**inputs), "mm", "addmm")} == {"c10::BFloat16"}


@torch.no_grad()
def test_a_decoding_step_reads_each_key_once(tiny):
    inputs, config = tiny.inputs(tiny.conversations()[0]), tiny.model.config.get_text_config()
    cache = tiny.model(**inputs, use_cache=True).cache
    calls = operations(lambda: tiny.model(inputs.input_ids[:, -1:], cache=cache), "scaled_dot_product_attention")
    groups = config.num_key_value_heads
    assert {tuple(shapes[0][1:3]) for shapes, _ in calls} == {(groups, config.num_attention_heads // groups)}
    assert config._attn_implementation == "sdpa"


@pytest.mark.parametrize("copies", [{"num_beams": 3}, {"num_return_sequences": 3, "do_sample": True}], ids=str)
def test_the_prompt_runs_once_for_all_beams_and_samples(tiny, copies):
    model, batch = tiny.load(), tiny.inputs(tiny.conversations()[:2])
    calls, results = count_calls(model.get_input_embeddings()), []
    for recorded in (False, True):  # Hidden states are wanted of every copy, so then each runs.
        torch.manual_seed(0)
        options = {"return_dict_in_generate": True, "output_logits": True, "output_hidden_states": recorded}
        results.append(model.generate(**batch, **GREEDY | copies, **options))
    assert [len(ids) for ids in calls] == [2] + [6] * 9
    assert_close(results[0].logits, results[1].logits)
    assert results[0].sequences.equal(results[1].sequences)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_does_not_run_for_a_loss(onevision, side):
    chats = [[*chat, reply("Yes")] for chat in onevision.conversations()]
    batch = onevision.inputs(chats, add_generation_prompt=False, padding_side=side)
    labels = batch.input_ids.masked_fill((batch.attention_mask.cumsum(1) * batch.attention_mask) < 2, -100)
    model = onevision.load().train()
    calls = count_calls(model.get_input_embeddings())
    # A label that a padded position predicts needs that position.
    for given, ran in ((labels, batch.attention_mask.sum()), (batch.input_ids, labels.numel())):
        expected = standard_loss(model(**batch).logits, given)
        expected.backward()
        expected = {"loss": expected, **gradients(model)}
        loss = model(**batch, labels=given).loss
        loss.backward()
        assert_close({"loss": loss, **gradients(model)}, expected, 1e-5)
        assert calls[-1].numel() == ran
    assert model(**batch, labels=labels, output_hidden_states=True).hidden_states[0].shape[:2] == labels.shape


def test_unequal_segments_go_to_a_variable_length_kernel_in_one_call(onevision, monkeypatch):
    """The kernel is a stand-in that follows flash attention's convention."""
    calls = []

    def kernel(module, query, key, value, mask, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k, **options):
        calls.append((max_length_q, max_length_k, cu_seq_lens_q.dtype, options["is_causal"]))
        rows, columns = (torch.repeat_interleave(ends.diff()) for ends in (cu_seq_lens_q, cu_seq_lens_k))
        output = nn.functional.scaled_dot_product_attention(query, key, value, rows[:, None] == columns)
        return output.transpose(1, 2), None

    config = copy.deepcopy(onevision.model.config.vision_config)
    layer, tensors = PackedAttention(config, heads=2), (torch.randn(7, 8), torch.randn(12, 8), torch.randn(12, 8))
    expected = layer.attend(*tensors, [2, 2, 3], [3, 5, 4])
    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", kernel)
    config._attn_implementation = "flash_attention_2"
    assert_close(layer.attend(*tensors, [2, 2, 3], [3, 5, 4]), expected, 1e-6)
    assert calls == [(3, 5, torch.int32, False)]


@pytest.mark.parametrize(
    "name", ["llava-onevision", "minicpm-v-2.0", "intern-s1-moe", "qwen2.5-omni", "deepseek-v4-vision"]
)
@pytest.mark.slow
def test_a_decoding_step_compiles_as_one_graph(checkpoints, name):
    tiny, graphs = checkpoints(name), []
    torch.compiler.reset()
    settings = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, inputs: graphs.append(graph) or graph)
    settings._compile_all_devices = True
    model = tiny.load(dtype=torch.bfloat16 if name == "llava-onevision" else torch.float32)
    batch = tiny.inputs([tiny.conversations()[0], [user("Hello")]])
    compiled = model.generate(**batch, **GREEDY, cache_implementation="static", compile_config=settings)
    # A sliding window counts its tokens in an integer, which the compiler takes for a constant at first.
    assert len(graphs) == 1 + bool(getattr(model.config, "sliding_window", None))
    assert compiled.equal(model.generate(**batch, **GREEDY, cache_implementation="static", disable_compile=True))
