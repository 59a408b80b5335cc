import copy

import pytest
import torch
from peft import get_peft_model
from torch import nn
from transformers import AttentionInterface

from polyvlm import lora_config
from polyvlm.modeling.layers.encoder import PackedAttention
from polyvlm.modeling.optimizations import deduplicate_inputs as repeats

from ...helpers import assert_close, count_calls, image, pil_image, user
from ...properties.test_08_training import gradients


@pytest.fixture
def attended(monkeypatch):
    """A list that gets the number of tokens in each call of a tower's attention."""
    counts, attend = [], PackedAttention.attend

    def counting(layer, query, *rest):
        if hasattr(layer, "fused_qkv"):
            counts.append(len(query))
        return attend(layer, query, *rest)

    monkeypatch.setattr(PackedAttention, "attend", counting)
    return counts


def test_an_image_in_several_sequences_is_encoded_once(tiny, attended, monkeypatch):
    first, second = image(90, 60, 1), image(90, 60, 2)
    model = tiny.load()
    model(**tiny.inputs([[user(first, "What?")], [user(second, "Who?")]]))
    distinct = sum(attended)
    batch = tiny.inputs([[user(picture, "Why?")] for picture in (first, second, second, first, first)])

    def run():
        attended.clear()
        output = model(**batch)
        output.logits.square().mean().backward()
        return {"logits": output.logits, "states": output.image_outputs.last_hidden_state, **gradients(model)}

    actual = run()
    assert sum(attended) == distinct
    monkeypatch.setattr(repeats, "_first_equals", lambda segments, _: list(range(len(segments))))
    assert_close(actual, run(), 1e-5)
    assert sum(attended) > 2 * distinct


@pytest.mark.parametrize("name", ["llava-onevision", "minicpm-v-4.5", "intern-s1-moe", "qwen2.5-omni"])
@torch.no_grad()
def test_a_still_video_costs_what_its_start_does(checkpoints, attended, name):
    tiny, totals = checkpoints(name), []
    for count in (2, 8):
        attended.clear()
        tiny.model(**tiny.inputs([user({"type": "video", "video": [pil_image(48, 36)] * count})]))
        totals.append(sum(attended))
    assert totals[0] == totals[1] > 0


def test_only_equal_values_in_an_equal_layout_are_repeats():
    rows = torch.tensor([[1.0, 2], [2, 1], [2, 1], [2, 1], [torch.nan, 1], [torch.nan, 1], [2, 1]])
    assert repeats._first_equals(list(rows), "aaabaaa") == [0, 1, 1, 3, 4, 5, 1]


@pytest.mark.parametrize("reason", ["dropout", "adapter's dropout", "drop path", "hook", "pixels' gradient"])
def test_repeats_run_where_each_has_a_result_of_its_own(checkpoints, attended, reason):
    tiny = checkpoints("intern-s1-moe")
    model, inputs = tiny.load().train(), tiny.inputs([user(image(20, 20))])
    tower, tiles = model.base_model.vision_tower, inputs.pixel_values[:1].repeat(2, 1, 1, 1)
    for block in tower.used_blocks():
        block.drop_path.p = 0.0
    tower(tiles)
    once = attended[-1]
    if reason == "dropout":
        block.self_attn.dropout = 0.1
    elif reason == "adapter's dropout":
        get_peft_model(model, lora_config(model, ["vision"], lora_dropout=0.1)).train()
    elif reason == "drop path":
        block.drop_path.p = 0.1
    elif reason == "hook":
        count_calls(block)
    else:
        tiles.requires_grad_()
    tower(tiles)
    assert attended[-1] == 2 * once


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
