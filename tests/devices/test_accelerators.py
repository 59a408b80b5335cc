"""What differs on a machine with accelerators, each with a stand-in on the CPU."""

import importlib

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations import hub_kernels

import polyvlm
from polyvlm import ChatCollator, InputError
from polyvlm.training.settings import Settings


def test_loading_and_training_ask_the_hub_for_no_kernels(onevision, monkeypatch):
    asked = []
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", lambda *args, **kwargs: asked.append(args))
    onevision.load().train()
    assert not asked
    onevision.load(use_kernels=True)
    assert asked


def test_data_parallel_names_the_remedy(onevision, monkeypatch):
    replicating = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(replicating, "_broadcast_coalesced_reshape", lambda tensors, devices, *_, **__: [tensors] * 2)
    with pytest.raises(InputError, match="torchrun"):
        replicating.replicate(onevision.model, [0, 1])


@pytest.mark.parametrize(("native", "expected"), [(True, "bfloat16"), (False, "float16")])
def test_one_dtype_for_running_and_training(onevision, tmp_path, monkeypatch, native, expected):
    onevision.load(dtype=torch.bfloat16).save_pretrained(tmp_path)
    onevision.processor.save_pretrained(tmp_path)
    load = AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda name, dtype, **_: load(name, dtype=dtype))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    assert polyvlm.load(tmp_path)[0].dtype == getattr(torch, expected)
    assert Settings(str(tmp_path)).completed().dtype == expected
    for options in ({"device_map": "cpu"}, {"dtype": "bfloat16"}):
        assert polyvlm.load(tmp_path, **options)[0].dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["llava-onevision", "minicpm-v-4.5", "qwen2.5-omni", "intern-s1-moe"])
def test_flash_attention_is_given_the_lengths_of_packed_examples(checkpoints, name, monkeypatch):
    tiny = checkpoints(name)
    model, seen = tiny.load(), []

    def attend(module, query, key, value, mask, **options):
        seen.append((mask, options["cu_seq_lens_q"].diff().tolist(), options["max_length_k"]))
        return query.transpose(1, 2), None

    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", attend)
    model.get_decoder().config._attn_implementation_internal = "flash_attention_2"
    model.config.get_text_config()._attn_implementation_internal = "flash_attention_2"
    examples = [tiny.training_examples()[3], {"prompt": "So?", "completion": "No."}]
    model(**ChatCollator(tiny.processor, packing=True)(examples))
    lengths = ChatCollator(tiny.processor)(examples)["attention_mask"].sum(1).tolist()
    assert seen == [(None, lengths, max(lengths))] * len(model.get_decoder().layers)
