import copy
import pickle
import platform
from contextlib import nullcontext

import pytest
import torch
from peft import get_peft_model
from transformers import BitsAndBytesConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP

from polyvlm import ChatCollator, lora_config
from polyvlm.modeling.layers import chunks
from polyvlm.modeling.optimizations import trim_heap as heap
from polyvlm.modeling.optimizations.registry import apply_optimizations

from ...helpers import assert_close, count_calls, reply, user
from ...properties.test_08_training import gradients, standard_loss
from .common import rows_of_matmuls


@pytest.fixture
def small_chunks(monkeypatch):
    """A function after which an MLP takes 64 tokens at a time, or 16 in training, and the head 8."""
    return lambda: monkeypatch.setattr(chunks, "CHUNK_TOKENS", 512)


def long_replies(tiny):
    chats = [[*tiny.conversations()[0], reply("A long reply, of many tokens.")], [user("Hi"), reply("Hello there!")]]
    return ChatCollator(tiny.processor)([{"messages": chat} for chat in chats])


def adapted(tiny, dropout=0.0, **options):
    model = tiny.load(**options)
    return get_peft_model(model, lora_config(model, init_lora_weights=False, lora_dropout=dropout)).train()


def step(model, batch, scale=1, **options):
    loss = model(**batch, **options).loss
    (scale * loss).backward()
    return {"loss": loss.detach(), **gradients(model)}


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


@pytest.mark.slow
def test_chunks_change_neither_the_loss_nor_a_gradient(tiny, small_chunks):
    model, batch, results = adapted(tiny), long_replies(tiny), []
    model.activation_checkpointing_enable()
    expected = step(model, batch, 3, num_items_in_batch=100)
    small_chunks()
    rows = rows_of_matmuls(lambda: results.append(step(model, batch, 3, num_items_in_batch=100)), model.lm_head.weight)
    assert_close(results[0], expected, 1e-5)
    assert max(rows) <= 8
    assert sum(rows) == (batch.labels != -100).sum()


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_mlps_chunks_are_recomputed_with_the_same_dropout(onevision, small_chunks, reentrant):
    small_chunks()
    model, batch, results = adapted(onevision, dropout=0.5), long_replies(onevision), []
    torch.manual_seed(0)
    expected, weight = step(model, batch), model.get_decoder().layers[0].mlp.up_proj.lora_B.default.weight
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(0)
    assert max(rows_of_matmuls(lambda: results.append(step(model, batch)), weight)) <= 16
    assert_close(results[0], expected, 1e-5)


@pytest.mark.parametrize("hooked", ["forward", "backward"])
def test_a_hook_for_one_pass_only_does_not_upset_checkpointing(onevision, small_chunks, hooked):
    model, batch = adapted(onevision), long_replies(onevision)
    model.activation_checkpointing_enable()
    expected, inner = step(model, batch), model.get_decoder().layers[0].mlp.act_fn
    small_chunks()

    def during(name):
        return inner.register_forward_hook(lambda *_: None) if name == hooked else nullcontext()

    with during("forward"):
        loss = model(**batch).loss
    with during("backward"):
        loss.backward()
    assert_close({"loss": loss, **gradients(model)}, expected, 1e-5)


@torch.no_grad()
def test_a_long_prompt_passes_the_mlp_in_chunks_also_in_a_copy(onevision, small_chunks):
    model, batch = onevision.load(modalities=()), onevision.inputs([[user("1" * 90)], [user("2" * 50)]])
    expected, weight = model(**batch).logits, model.get_decoder().layers[0].mlp.down_proj.weight
    small_chunks()
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        mlp = twin.get_decoder().layers[0].mlp
        assert isinstance(mlp, Qwen2MLP)
        assert type(mlp).__name__ == "Qwen2MLP"
        assert max(rows_of_matmuls(lambda twin=twin: twin(**batch), weight)) <= 64
        assert_close(twin(**batch).logits, expected, 1e-5)


def test_hooks_and_trained_weights_get_all_tokens_in_one_call(onevision, small_chunks):
    small_chunks()
    model, batch = adapted(onevision), long_replies(onevision)
    mlp, labelled = model.get_decoder().layers[0].mlp, int((batch.labels != -100).sum())
    inner, head = count_calls(mlp.act_fn), count_calls(model.lm_head)
    model(**batch)
    assert [states.shape[:-1].numel() for states in inner + head] == [batch.attention_mask.sum(), labelled]
    model = onevision.load().train()
    assert rows_of_matmuls(lambda: model(**batch), model.lm_head.weight) == [labelled]
    assert batch.attention_mask.sum() in rows_of_matmuls(lambda: model(**batch), mlp.down_proj.weight)


@pytest.mark.parametrize("kind", ["quantized", "offloaded"])
@torch.no_grad()
def test_weights_that_must_be_fetched_are_fetched_once(onevision, small_chunks, tmp_path, kind):
    small_chunks()
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    if kind == "offloaded":
        options = {"device_map": {"model.language_model": "disk", "lm_head": "disk"}, "offload_folder": tmp_path}
    mlp = onevision.load(modalities=(), **options).get_decoder().layers[0].mlp
    calls, forward = [], mlp.up_proj.forward
    mlp.up_proj.forward = lambda states: calls.append(states.shape[1]) or forward(states)
    mlp(torch.randn(1, 200, mlp.hidden_size))
    assert calls == [200]


def test_a_loss_of_the_users_own_gets_all_logits(onevision, small_chunks):
    small_chunks()
    model, batch = adapted(onevision), long_replies(onevision)
    model.get_base_model().loss_function = lambda logits, *_, **__: logits.new_tensor(len(logits))
    assert model(**batch).loss == (batch.labels != -100).sum()


def test_the_loss_in_chunks_has_a_second_derivative(onevision, small_chunks):
    model, batch = adapted(onevision, attn_implementation="eager"), long_replies(onevision)
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def curvature():
        first = torch.autograd.grad(model(**batch).loss, weights, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), weights)

    expected = curvature()
    small_chunks()
    torch.testing.assert_close(curvature(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_loss_in_chunks_under_autocast_and_a_loss_scale(onevision, small_chunks, dtype):
    model, batch = adapted(onevision), long_replies(onevision)
    expected = torch.cat([value.flatten() for value in step(model, batch, 256).values()])
    small_chunks()
    with torch.autocast("cpu", dtype):
        loss = model(**batch).loss
    (256 * loss).backward()
    actual = torch.cat([value.flatten() for value in (loss, *gradients(model).values())])
    assert (actual - expected).norm() < 10 * torch.finfo(dtype).eps * expected.norm()


@torch.no_grad()
def test_evaluation_runs_the_head_once(onevision):
    model, batch = onevision.model, long_replies(onevision)
    assert rows_of_matmuls(lambda: model(**batch), model.lm_head.weight) == [batch.labels.numel()]
    output = model(**batch)
    assert_close(output.loss, standard_loss(output.logits, batch.labels), 1e-6)
    assert_close(model(**batch, logits_to_keep=1).loss, output.loss, 1e-6)


def test_holes_are_handed_back_when_the_process_has_grown(monkeypatch):
    readings, trims = iter([100, 150, 40, 141, 60, 160, 161, 0]), []
    monkeypatch.setattr(heap, "_SLACK", 100)
    monkeypatch.setattr(heap, "_least", 0)
    monkeypatch.setattr(heap, "_resident", lambda: next(readings))
    monkeypatch.setattr(heap, "trim", lambda: trims.append(True))
    layer, counts = GradientCheckpointingLayer(), []
    layer.forward = torch.clone
    apply_optimizations(layer)
    layer(torch.zeros(2))
    for _ in range(5):
        layer(torch.zeros(2, requires_grad=True))
        counts.append(len(trims))
    assert counts == [0, 1, 2, 2, 3]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's holes are handed back")
def test_a_hole_that_is_handed_back_takes_no_memory(monkeypatch):
    monkeypatch.setattr(heap, "_least", -heap._SLACK)
    blocks = [torch.ones(2**14) for _ in range(2000)]  # 131 MB, in pieces too small for a mapping of their own.
    kept, blocks = blocks[::20], None
    before = heap._resident()
    heap.trim_if_grown(torch.zeros(1, requires_grad=True))
    assert before - heap._resident() > 60e6
    assert all(block.eq(1).all() for block in kept)
