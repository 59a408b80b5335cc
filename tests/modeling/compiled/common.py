import copy
from contextlib import contextmanager
from unittest import mock

import torch
from peft import get_peft_model

import polyvlm

from ...helpers import GREEDY, assert_close

WITH_LOGITS = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
WITH_EXPERTS = ("intern-s1-moe", "deepseek-v4-vision")


def compiled(folder, **options):
    return polyvlm.load(folder, **{"dtype": "float32", "compile": True, "device_map": "cpu"} | options)[0]


@contextmanager
def plain_passes(model):
    """A mock that counts the decoder's passes in torch. A hook would turn the compiled step off."""
    decoder = model.get_decoder()
    with mock.patch.object(decoder, "forward", wraps=decoder.forward) as forward:
        yield forward


def assert_equals_plain(model, inputs, passes=1, **options):
    """The compiled steps give the plain ones' logits and tokens, and torch has run so many passes."""
    expected = model.generate(**copy.deepcopy(inputs), **WITH_LOGITS | options, disable_compile=True)
    with plain_passes(model) as forward:
        actual = model.generate(**copy.deepcopy(inputs), **WITH_LOGITS | options)
    assert forward.call_count == passes
    assert_close(actual.logits, expected.logits)
    assert actual.sequences.equal(expected.sequences)
    return actual


@torch.no_grad()
def with_adapter(model, config=None):
    torch.manual_seed(0)
    adapted = get_peft_model(model, config or polyvlm.lora_config(model, r=5))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.add_(0.1 * torch.randn_like(weight))
    return adapted.eval()
