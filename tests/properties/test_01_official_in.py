"""Official checkpoints load whole and give the authors' outputs."""

import contextlib
import re
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoProcessor

from polyvlm.loading.registry import FAMILIES

from ..helpers import assert_close, encode, official_shapes, pattern, read_json
from ..tiny import TINY_MODELS

GOLDENS = [tiny.golden for tiny in TINY_MODELS.values() if tiny.golden]
REAL_CONFIGS = {name: config for tiny in TINY_MODELS.values() for name, config in tiny.real_configs.items()}
TEMPLATE_ARGUMENTS = ("enable_thinking", "thinking_mode")
EIGHT_STEPS = {"do_sample": False, "max_new_tokens": 8}


def test_every_registered_family_has_a_tiny_model():
    built = {tiny.build()[0]["model_type"] for tiny in TINY_MODELS.values()}
    assert built == {family.model.config_class.model_type for family in FAMILIES}


@pytest.fixture(params=[*GOLDENS, "deepseek-v4-vision:-fp8"])
def golden(request, shared):
    folder, _, variant = request.param.partition(":")
    with contextlib.chdir(shared / "goldens" / folder):
        model, report = AutoModelForCausalLM.from_pretrained(
            f"checkpoint{variant}", dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values())
        yield (
            model,
            AutoProcessor.from_pretrained(f"checkpoint{variant}"),
            read_json("cases.json"),
            load_file(f"expected{variant}.safetensors"),
        )


def arguments(case):
    options = dict(case.get("processor_kwargs", {}))
    variables = {name: options.pop(name) for name in TEMPLATE_ARGUMENTS if name in options}
    return {"add_generation_prompt": True, "processor_kwargs": options, **variables}


def check(model, inputs, cases, expected):
    output = model(**inputs, output_hidden_states=True)
    generated = model.generate(**inputs, **EIGHT_STEPS)
    for row, case in enumerate(cases):
        name = case["name"]
        ids = inputs.input_ids[row][inputs.attention_mask[row] == 1]
        assert ids.tolist() == expected[f"{name}.input_ids"].flatten().tolist(), name
        features = output.hidden_states[0][row][inputs.mm_token_type_ids[row] > 0]
        # A decoder with several residual streams starts each with the embedding.
        assert_close(features[:, 0] if features.ndim == 3 else features, expected[f"{name}.media_features"])
        assert_close(output.logits[row, -8:], expected[f"{name}.logits"])
        assert generated[row, -8:].tolist() == expected[f"{name}.generated"].flatten().tolist(), name


def test_golden_case_by_case(golden):
    model, processor, cases, expected = golden
    for case in cases:
        assert processor.apply_chat_template(case["messages"], **arguments(case)) == case["prompt"]
        check(model, encode(processor, case["messages"], **arguments(case)), [case], expected)


@pytest.mark.slow
def test_golden_as_one_left_padded_batch(golden):
    model, processor, cases, expected = golden
    plain = [case for case in cases if not case.get("processor_kwargs")]
    check(model, encode(processor, [case["messages"] for case in plain]), plain, expected)

    # One call has one set of options, so the batch of all cases is put together from its rows.
    rows = [processor.encode_conversation(case["messages"], **arguments(case)) for case in cases]
    check(model, processor.collate(rows, "left"), cases, expected)


@pytest.mark.parametrize("name", REAL_CONFIGS)
def test_real_config_gives_the_real_tensors(name, shared):
    folder = shared / "checkpoints" / name
    listed = Counter()
    for line in (folder / "tensors.txt").read_text().splitlines():
        if line.strip() and not line.startswith("#"):
            tensor, before, shape, after = re.fullmatch(r"(\S+)(.*)\[(.*)\](.*)", line).groups()
            listed[pattern(tensor), tuple(map(int, shape.split(",")))] += int((before + after).strip(" x"))
    config = REAL_CONFIGS[name] or read_json(folder / "config.json")
    assert official_shapes(config(folder.parent) if callable(config) else config) == listed
