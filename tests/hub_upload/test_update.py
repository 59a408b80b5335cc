"""An export keeps what training changed, and says so truthfully when `--dtype` rounds part of it away."""

import json
import re

import pytest
import torch
from huggingface_hub import ModelCard
from peft import get_peft_model
from transformers import AutoModelForCausalLM

import polyvlm
from polyvlm.hub_upload import lora

from ..helpers import encode, read_json, tensors_in, user
from .common import export, stored_run, tune


@pytest.fixture(params=[torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def dtype(request):
    return request.param


def small_update(tiny, dtype, folder):
    """A 16-bit base, and an adapter for it that moves each weight by about its last bit. Returns the tuned model."""
    tiny.load(dtype=dtype).save_pretrained(folder / "base")
    tiny.processor.save_pretrained(folder / "base")
    model = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    torch.manual_seed(0)
    model = get_peft_model(model, polyvlm.lora_config(model, r=2)).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1 * torch.finfo(dtype).eps)
    model.save_pretrained(folder / "adapter")
    return model


@torch.no_grad()
def lost_share(exported, tuned, tiny):
    inputs = encode(tiny.processor, [user("What is this?")])
    expected = tuned(**inputs).logits
    with tuned.disable_adapter():
        update = expected - tuned(**inputs).logits
    return (exported(**inputs).logits - expected).norm() / update.norm()


@pytest.mark.parametrize("code", ["bundled", pytest.param("base", marks=pytest.mark.slow)])
def test_the_default_keeps_a_small_update_however_it_is_loaded(onevision, dtype, code, tmp_path):
    tuned, lines = small_update(onevision, dtype, tmp_path), []
    out = export(tmp_path / "adapter", tmp_path / "out", code, check=True, progress=lines.append)
    for model in (AutoModelForCausalLM.from_pretrained(out), polyvlm.load(out)[0]):
        assert lost_share(model, tuned, onevision) < 0.02
    wide = [name for name, tensor in tensors_in(out).items() if tensor.dtype == torch.float32]
    assert len(wide) == len(tensors_in(tmp_path / "adapter")) // 2
    [line] = [line for line in lines if "on disk" in line]
    for folder in (out, tmp_path / "base"):
        assert f" {sum(tensor.nbytes for tensor in tensors_in(folder).values()) / 1e3:.1f} kB " in line


@pytest.mark.slow
def test_every_family_keeps_a_small_update(tiny, tmp_path):
    tuned = small_update(tiny, torch.bfloat16, tmp_path)
    again = export(export(tmp_path / "adapter", tmp_path / "out", check=True), tmp_path / "again")
    assert lost_share(AutoModelForCausalLM.from_pretrained(again), tuned, tiny) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("full", [False, True])
def test_rounding_that_was_asked_for_is_measured_against_the_update(onevision, dtype, full, tmp_path):
    tuned, source = small_update(onevision, dtype, tmp_path), tmp_path / "adapter"
    if full:
        source = export(source, tmp_path / "full", "base", dtype="float32")
    with pytest.warns(UserWarning, match="of what training changed") as caught:
        out = export(source, tmp_path / "out", dtype=dtype, base_model=tmp_path / "base", check=True)
    [reported] = re.findall(r"(\d+)% of what", " ".join(str(warning.message) for warning in caught))
    lost = lost_share(AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32), tuned, onevision)
    assert 0.1 < lost / 2 < int(reported) / 100 < 2 * lost  # The check has another prompt.
    assert "% of what training changed" in ModelCard.load(out / "README.md").text
    assert {tensor.dtype for tensor in tensors_in(out).values()} == {dtype}


@pytest.mark.slow
def test_the_check_catches_a_wrong_merge_of_a_small_update(onevision, tmp_path, monkeypatch):
    small_update(onevision, torch.float16, tmp_path)
    scaling = lora.Adapter._scaling
    monkeypatch.setattr(lora.Adapter, "_scaling", lambda *args, **kwargs: 0.6 * scaling(*args, **kwargs))
    with pytest.raises(RuntimeError, match=r"logits differ.*e-0[45], (39|40)\.\d+% of what training changed"):
        export(tmp_path / "adapter", tmp_path / "out", check=True)


@pytest.mark.slow
def test_an_adapter_that_changes_nothing_passes(onevision, tmp_path):
    model = onevision.load()
    get_peft_model(model, polyvlm.lora_config(model, r=2)).save_pretrained(tmp_path / "adapter")
    out = export(tmp_path / "adapter", tmp_path / "out", check=True)
    torch.testing.assert_close(tensors_in(out), tensors_in(onevision.folder), atol=0, rtol=0)


@pytest.mark.slow
def test_float32_weights_of_a_tuned_model_load_unrounded_whatever_its_config_says(onevision, tmp_path):
    onevision.model.save_pretrained(tmp_path / "full")
    config = read_json(tmp_path / "full/config.json") | {"torch_dtype": "bfloat16"}
    (tmp_path / "full/config.json").write_text(json.dumps(config))
    out = export(tmp_path / "full", tmp_path / "out", base_model=onevision.folder)
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.float32


@pytest.mark.slow
def test_a_cast_that_overflows_is_refused(onevision, tmp_path):
    model = onevision.load()
    model.lm_head.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path / "full")
    with pytest.raises(polyvlm.InputError, match=r"not finite in torch\.float16"):
        export(tmp_path / "full", tmp_path / "out", base_model=onevision.folder, dtype="float16")


@pytest.mark.slow
def test_scores_on_a_quantized_base_are_not_given_as_the_exports(onevision, tmp_path):
    settings, lines = {"quantize": "4bit", "metrics": ["exact"]}, []
    run = stored_run(onevision, tmp_path / "run", settings, data={"path": "data.csv", "sha256": ""})
    card = ModelCard.load(export(run, tmp_path / "out", progress=lines.append) / "README.md")
    assert not card.data.eval_results
    assert "scored on quantized weights" in card.text
    assert any("4bit" in line and "polyvlm eval" in line for line in lines)


@pytest.mark.slow
def test_a_qlora_adapter_can_be_merged_into_the_weights_that_it_was_trained_on(onevision, tmp_path):
    model, processor = polyvlm.load(onevision.folder, quantize="4bit")
    model.save_pretrained(tmp_path / "base")
    processor.save_pretrained(tmp_path / "base")
    tuned = tune(model, polyvlm.lora_config(model, r=2), tmp_path / "adapter")
    out = export(tmp_path / "adapter", tmp_path / "out", base_model=tmp_path / "base", check=True)
    assert lost_share(AutoModelForCausalLM.from_pretrained(out), tuned, onevision) < 0.02
