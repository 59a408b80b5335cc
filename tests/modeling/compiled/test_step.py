"""The C++ decoding step gives what the plain one gives."""

import copy
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig
from transformers import BitsAndBytesConfig

import polyvlm
from polyvlm.modeling.compiled import build, step
from polyvlm.modeling.compiled.choice import compile_decoding

from ...helpers import GREEDY, Checkpoint, assert_close, count_calls, image, user
from ...tiny import NAMES, TINY_MODELS
from ...tiny.base import sizes
from .common import WITH_EXPERTS, WITH_LOGITS, assert_equals_plain, compiled, kernel_runs, with_adapter

pytestmark = pytest.mark.usefixtures("needs_compiler")
slow = pytest.mark.slow
DENSE = [pytest.param(name, marks=() if name in NAMES else slow) for name in TINY_MODELS if name not in WITH_EXPERTS]


@pytest.fixture(params=DENSE)
def dense(request, checkpoints):
    return checkpoints(request.param)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for whole vectors and whole 4-bit blocks, with five heads to a key."""
    spec = TINY_MODELS["llava-onevision"]

    def wider():
        config, processor = spec.build()
        config["text_config"] |= sizes(640, 320, 2, 10, num_key_value_heads=2)
        return config, processor

    return Checkpoint.build(replace(spec, build=wider), tmp_path_factory.mktemp("wide"))


def texts(checkpoint, count):
    """Their lengths lie on both sides of the kernel's chunks of the cache."""
    return checkpoint.inputs([[user("0123456789" * (1 + 27 * index % 29))] for index in range(count)])


def test_a_padded_batch_with_and_without_an_adapter(dense):
    model, batch = compiled(dense.folder), dense.inputs(dense.conversations())
    base = assert_equals_plain(model, batch)
    adapted = with_adapter(model)
    assert not torch.allclose(assert_equals_plain(adapted, batch).logits[1], base.logits[1], atol=0.01)
    with adapted.disable_adapter():
        assert_close(assert_equals_plain(adapted, batch).logits, base.logits)


def test_follow_up_turns(dense):
    model = compiled(dense.folder)
    turns = [[image(90, 60, 1), "What is this?"], "Why?", [image(30, 70, 2), "And this?"]]

    def converse(**options):
        chat, seen = polyvlm.Chat(model, dense.processor), []
        watch = [lambda ids, scores: seen.append(scores.clone()) or scores]
        return [chat.send(turn, logits_processor=watch, **GREEDY, **options) for turn in turns], seen

    expected = converse(disable_compile=True)
    with kernel_runs() as runs:
        actual = converse()
    assert (actual[0], runs.call_count) == (expected[0], len(expected[1]) - len(turns))
    assert_close(actual[1], expected[1])


def test_a_returned_cache_goes_on(dense):
    model, inputs = compiled(dense.folder), dense.inputs(dense.conversations()[0])
    expected = model.generate(**inputs, **WITH_LOGITS | {"max_new_tokens": 10, "min_new_tokens": 10})
    start = model.generate(**inputs, **WITH_LOGITS)
    rest = assert_equals_plain(model, {"input_ids": start.sequences, "cache": start.cache})
    assert_close(rest.logits, expected.logits[5:])


def test_samples_and_a_cache_that_outgrows_its_room(onevision, monkeypatch):
    model, inputs = compiled(onevision.folder), onevision.inputs([user("Hi")])
    assert_equals_plain(
        model, onevision.inputs(onevision.conversations()[:2]), do_sample=True, top_k=1, num_return_sequences=3
    )
    monkeypatch.setattr(step, "_SPARE_TOKENS", 0)
    length = 4 * inputs.input_ids.shape[1]
    assert_equals_plain(model, inputs, max_new_tokens=length, min_new_tokens=length)


@pytest.fixture(params=["native", *(pytest.param(name, marks=slow) for name in ("x86-64-v3", "x86-64"))])
def instructions(request, monkeypatch):
    """The kernel has code for AVX512, for AVX2 and for any other CPU."""
    if request.param != "native":
        if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            pytest.skip("this CPU cannot run them")
        monkeypatch.setattr(build, "FLAGS", (*build.FLAGS, f"-march={request.param}"))


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize(("count", "threads"), [(1, 1), (2, 2), (7, 3)])
def test_real_widths_on_any_number_of_threads(wide, count, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_equals_plain(with_adapter(compiled(wide.folder)), texts(wide, count))


def one_step(model, ids, cache, **options):
    """The logits of one step after `cache`, which may come from another model."""
    mask = torch.ones_like(ids)
    inputs = {"input_ids": ids[:, -1:], "position_ids": mask.sum(1, keepdim=True) - 1, "cache": copy.deepcopy(cache)}
    for layer in inputs["cache"].layers:
        layer.keys, layer.values = layer.keys.to(model.dtype), layer.values.to(model.dtype)
    with torch.no_grad():
        return (step.KernelSteps(model) if model.compiled_steps else model)(**inputs, **options).logits


def after_a_prompt(model, count):
    ids = torch.randint(200, (count, 140), generator=torch.Generator().manual_seed(0))
    start = model.generate(input_ids=ids, max_new_tokens=1, return_dict_in_generate=True)
    return start.sequences, start.cache


def error(actual, expected):
    return (actual.float() - expected).norm() / expected.norm()


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_closer_to_float32_than_the_plain_step_is(wide, dtype):
    model, plain = compiled(wide.folder, dtype=dtype), wide.load(dtype=dtype)
    ids, cache = after_a_prompt(plain, 5)
    expected = one_step(wide.load(dtype=dtype).float(), ids, cache)
    assert error(one_step(model, ids, cache), expected) < error(one_step(plain, ids, cache), expected) / 4


FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.float32}
QUANTIZED = {
    "8bit": {"load_in_8bit": True},
    "nf4": FOUR_BITS | {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": FOUR_BITS,
}


@pytest.mark.usefixtures("instructions")
@pytest.mark.parametrize("count", [1, 7])
@pytest.mark.parametrize(("kind", "is_wide"), [*((kind, True) for kind in QUANTIZED), ("nf4", False)])
def test_quantized_weights_give_what_their_values_give(wide, onevision, kind, is_wide, count):
    """The head is held in 8 bits too."""
    checkpoint = wide if is_wide else onevision
    model, plain = (checkpoint.load(quantization_config=BitsAndBytesConfig(**QUANTIZED[kind])) for _ in range(2))
    compile_decoding(model)
    plain = plain.dequantize()
    scales = plain.lm_head.weight.abs().amax(1, keepdim=True) / 127
    plain.lm_head.weight = torch.nn.Parameter((plain.lm_head.weight / scales).round() * scales)
    ids, cache = after_a_prompt(plain, count)
    assert_close(one_step(model, ids, cache), one_step(plain, ids, cache))

    model, plain = (with_adapter(one).get_base_model() for one in (model, plain))
    assert_close(one_step(model, ids, cache), one_step(plain, ids, cache))


@pytest.mark.parametrize("quantize", ["8bit", "4bit"])
def test_a_saved_quantized_checkpoint_and_a_changed_head(onevision, quantize, tmp_path):
    model, inputs = compiled(onevision.folder, quantize=quantize), onevision.inputs(onevision.conversations()[:2])
    expected = model.generate(**inputs, **WITH_LOGITS)
    model.save_pretrained(tmp_path)
    onevision.processor.save_pretrained(tmp_path)
    with kernel_runs() as runs:
        assert_close(compiled(tmp_path).generate(**inputs, **WITH_LOGITS).logits, expected.logits)
    assert runs.call_count == len(expected.logits) - 1

    model.resize_token_embeddings(20_000, mean_resizing=False)  # A sample of so many weights would miss the edit.
    model.generate(**inputs, **GREEDY)
    model.lm_head.weight.data[3] = 0
    assert all(logits[:, 3].eq(0).all() for logits in model.generate(**inputs, **WITH_LOGITS).logits)


def test_what_the_kernel_lacks_runs_the_plain_way(onevision):
    model, inputs, steps = compiled(onevision.folder), onevision.inputs([user("Hi")]), GREEDY["max_new_tokens"]
    for options in (
        {"output_hidden_states": True},
        {"use_cache": False},
        {"num_beams": 2},
        {"cache_implementation": "static"},
    ):
        assert_equals_plain(model, inputs, uses_kernel=False, **options)
    dora = with_adapter(model, LoraConfig(target_modules=r".*language.*q_proj", use_dora=True))
    with pytest.warns(UserWarning, match="such as DoRA. Merge them"):
        assert_equals_plain(dora, inputs, uses_kernel=False)
    assert_equals_plain(model := dora.merge_and_unload(), inputs)

    calls = count_calls(model.get_decoder().layers[1].mlp)
    with pytest.warns(UserWarning, match="it has hooks"):
        assert_equals_plain(model, inputs, uses_kernel=False)
    assert len(calls) == 2 * steps


def test_each_sequence_keeps_its_own_adapter(onevision):
    adapted, batch = with_adapter(compiled(onevision.folder)), texts(onevision, 2)
    with pytest.warns(UserWarning, match="it has hooks"):
        assert_equals_plain(adapted, batch, uses_kernel=False, adapter_names=["default", "__base__"])
