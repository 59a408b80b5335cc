import copy
from unittest import mock

import torch
from peft import get_peft_model

import polyvlm
from polyvlm.modeling.compiled.step import KernelSteps

from ...helpers import GREEDY, assert_close

WITH_LOGITS = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
WITH_EXPERTS = ("intern-s1-moe", "deepseek-v4-vision")


def compiled(folder, **options):
    return polyvlm.load(folder, **{"dtype": "float32", "compile": True, "device_map": "cpu"} | options)[0]


def kernel_runs():
    """A mock that counts the steps that the kernel runs."""
    return mock.patch.object(KernelSteps, "_show", autospec=True, side_effect=KernelSteps._show)


def assert_equals_plain(model, inputs, uses_kernel=True, **options):
    """`generate` gives the plain logits and tokens, and the kernel runs all steps after the prompt, or none."""
    expected = model.generate(**copy.deepcopy(inputs), **WITH_LOGITS | options, disable_compile=True)
    with kernel_runs() as runs:
        actual = model.generate(**copy.deepcopy(inputs), **WITH_LOGITS | options)
    has_prompt = "cache" not in inputs or inputs["input_ids"].shape[1] > inputs["cache"].get_seq_length() + 1
    assert runs.call_count == (len(actual.logits) - has_prompt if uses_kernel else 0)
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
