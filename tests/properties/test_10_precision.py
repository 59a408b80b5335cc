"""Precisions and attention kernels agree."""

import pytest
import torch
from transformers.utils import is_flash_attn_2_available

from ..helpers import GREEDY, assert_close


def real_logits(model, batch):
    return model(**batch.to(model.device)).logits[batch.attention_mask == 1].float().cpu()


def relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_within_its_rounding(tiny, dtype, attention):
    batch = tiny.inputs(tiny.conversations())
    model = tiny.load(dtype=dtype, attn_implementation=attention)
    kept = model._keep_in_fp32_modules_strict
    assert {weight.dtype for name, weight in model.named_parameters() if not any(k in name for k in kept)} == {dtype}
    assert relative_error(real_logits(model, batch), real_logits(tiny.model, batch)) < 4 * torch.finfo(dtype).eps
    assert model.generate(**batch, **GREEDY).shape[1] == batch.input_ids.shape[1] + 5


def test_eager_equals_sdpa(tiny, monkeypatch):
    batch = tiny.inputs(tiny.conversations())
    expected = real_logits(tiny.load(attn_implementation="sdpa"), batch)
    switched = tiny.load()
    switched.set_attn_implementation("eager")
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")  # No part may still use it.
    assert_close(real_logits(tiny.load(attn_implementation="eager"), batch), expected)
    assert_close(real_logits(switched, batch), expected)


@pytest.mark.skipif(not is_flash_attn_2_available(), reason="needs a GPU and flash-attn")
def test_flash_attention(tiny):
    if not tiny.model._supports_flash_attn:
        pytest.skip("this family refuses flash attention, which its own tests check")
    expected = real_logits(tiny.model, tiny.inputs(tiny.conversations()))
    model = tiny.load(dtype=torch.float16, attn_implementation="flash_attention_2", device_map="cuda")
    actual = real_logits(model, tiny.inputs(tiny.conversations()))
    assert relative_error(actual, expected) < 4 * torch.finfo(torch.float16).eps
