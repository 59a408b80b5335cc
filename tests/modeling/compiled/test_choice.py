"""What `compile=True` does where the C++ step is not to be had, and what it keeps between runs."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import cached_assets_path
from peft import PromptTuningConfig, get_peft_model
from torch._dynamo.utils import counters

import polyvlm
from polyvlm.loading.load import load_model
from polyvlm.modeling.compiled import build, choice

from ...helpers import GREEDY, assert_close, count_calls, image, user
from .common import WITH_EXPERTS, WITH_LOGITS, assert_equals_plain, compiled, kernel_runs, with_adapter


@pytest.mark.parametrize("name", ["llava-onevision", "intern-s1-moe"])
@pytest.mark.parametrize(("compiler", "cause"), [("no-such-g++", "there is no C++ compiler"), ("false", "fails")])
def test_without_a_compiler_it_says_so_and_runs_as_usual(checkpoints, name, compiler, cause, monkeypatch, capsys):
    tiny = checkpoints(name)
    monkeypatch.setenv("CXX", compiler)
    model, inputs = compiled(tiny.folder), tiny.inputs([user("Hi")])
    assert cause in capsys.readouterr().err.partition("The model decodes without compiling: ")[2]
    assert model.generate(**inputs, **GREEDY).equal(tiny.model.generate(**inputs, **GREEDY))


@pytest.mark.usefixtures("needs_compiler")
def test_torch_compile_is_not_used_while_the_model_has_hooks(checkpoints):
    """Its code would ignore a hook that was added after its first call."""
    tiny = checkpoints("intern-s1-moe")
    model = compiled(tiny.folder)
    calls = count_calls(model.get_decoder().layers[0].mlp)
    with mock.patch.object(torch, "compile", side_effect=AssertionError("it was compiled")):
        model.generate(**tiny.inputs([user("Hi")]), **GREEDY)
    assert model.compile_options
    assert len(calls) == GREEDY["max_new_tokens"]


@pytest.mark.usefixtures("needs_compiler")
@pytest.mark.filterwarnings("error:The model decodes")
@pytest.mark.parametrize("obstacle", ["compiler", "experts", "adapter", "hook"])
def test_the_commands_default_falls_back_quietly(checkpoints, obstacle, tmp_path, monkeypatch, capsys):
    tiny = checkpoints("intern-s1-moe" if obstacle == "experts" else "llava-onevision")
    if obstacle == "compiler":
        monkeypatch.setenv("CXX", "no-such-g++")
    if obstacle == "adapter":
        with_adapter(base := tiny.load(), polyvlm.lora_config(base, use_dora=True)).save_pretrained(tmp_path)
    model = load_model(str(tmp_path if obstacle == "adapter" else tiny.folder), "float32", None, "cpu", compile=None)
    if obstacle == "hook":
        count_calls(model.get_decoder().layers[0].mlp)
    assert_equals_plain(model, tiny.inputs([user("Hi")]), uses_kernel=False)
    assert not model.compile_options
    assert not capsys.readouterr().err


@pytest.mark.usefixtures("needs_compiler")
def test_the_commands_default_keeps_the_head_of_a_quantized_model(onevision):
    model = load_model(str(onevision.folder), "float32", "4bit", "cpu", compile=None)
    assert_equals_plain(model, onevision.inputs([user("Hi")]))


@pytest.mark.usefixtures("needs_compiler")
def test_the_commands_default_leaves_a_wide_decoders_large_batches_to_bfloat16(onevision, monkeypatch):
    monkeypatch.setattr(choice, "emulated_dtypes", frozenset)
    monkeypatch.setattr(choice, "_NARROW_DECODER", 0)
    model = load_model(str(onevision.folder), "bfloat16", None, "cpu", compile=None)
    for count in (16, 17):
        with kernel_runs() as runs:
            model.generate(**onevision.inputs([[user("Hi")]] * count), max_new_tokens=2, min_new_tokens=2)
        assert runs.called == (count == 16)


def test_virtual_tokens_and_a_wrong_value(onevision, tmp_path, capsys):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    get_peft_model(onevision.load(), config).save_pretrained(tmp_path)
    assert compiled(tmp_path).compiled_steps is None
    assert "its adapter has virtual tokens" in capsys.readouterr().err
    with pytest.raises(polyvlm.InputError, match="`compile` is 'no'"):
        compiled(onevision.folder, compile="no")


@pytest.mark.slow
@pytest.mark.usefixtures("needs_compiler")
def test_the_wait_is_announced_and_the_code_is_kept(onevision, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path)
    for is_first in (True, False):
        build.library.cache_clear()
        assert compiled(onevision.folder).compiled_steps
        assert ("Compiling the decoder" in capsys.readouterr().err) == is_first
        assert len(list(tmp_path.glob("polyvlm/compiled/*/*"))) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("needs_compiler")
@pytest.mark.parametrize(
    "damage", [lambda code: code[: len(code) // 2], lambda code: code[:9000] + bytes(99) + code[9099:]]
)
def test_a_damaged_file_is_built_again(onevision, tmp_path, monkeypatch, capsys, damage):
    intact = Path(build.library(build.compiler(), build.FLAGS)._name)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path)
    (cached_assets_path("polyvlm", "compiled") / intact.name).write_bytes(damage(intact.read_bytes()))
    capsys.readouterr()
    for is_first in (True, False):
        build.library.cache_clear()
        assert_equals_plain(compiled(onevision.folder), onevision.inputs([user("Hi")]))
        assert ("Compiling the decoder" in capsys.readouterr().err) == is_first


@pytest.mark.slow
@pytest.mark.usefixtures("needs_compiler")
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_torch_compile_gives_the_plain_logits_and_stops_compiling(checkpoints, name, tmp_path, capsys):
    tiny = checkpoints(name)
    with_adapter(tiny.load()).save_pretrained(tmp_path)
    torch.compiler.reset()
    counters.clear()
    model, graphs = compiled(tmp_path), []
    assert "waits for `torch.compile`" in capsys.readouterr().err
    plain = polyvlm.load(tmp_path, dtype="float32", device_map="cpu")[0]
    for count, size in ((3, 40), (5, 90), (2, 150), (4, 70)):
        batch = tiny.inputs([[user(image(size, 30 + 9 * index), "Why?!" * index)] for index in range(count)])
        actual, expected = (one.generate(**batch, **WITH_LOGITS) for one in (model, plain))
        assert_close(actual.logits, expected.logits)
        assert actual.sequences.equal(expected.sequences)
        graphs.append(counters["stats"]["unique_graphs"])
    assert 0 < graphs[0] == graphs[-1]

    chats = [polyvlm.Chat(one, tiny.processor) for one in (model, plain)]
    for turn in ([image(50, 50), "What is this?"], "Why?", "And then?"):
        assert len({chat.send(turn, **GREEDY) for chat in chats}) == 1
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[-3] == graphs[-1]  # One sequence is a case of its own to the compiler.
