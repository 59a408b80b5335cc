"""`polyvlm info` and `--quantize`."""

import json
import re
import shutil

import pytest
import torch

from polyvlm import Chat
from polyvlm.cli.main import main
from polyvlm.loading.load import load_model
from polyvlm.modeling.quantization.plan import memory
from polyvlm.utils.defaults import Quantization

from ..helpers import Checkpoint
from ..modeling.quantization.common import quantized_layers


def shown(capsys, folder):
    assert main(["info", str(folder)]) == 0
    return dict(re.findall(r"^ *(\S+(?: in)?)  +(\S.*)$", capsys.readouterr().out, re.MULTILINE))


def test_info_needs_the_config_alone(tiny, tmp_path, capsys):
    shutil.copy(tiny.folder / "config.json", tmp_path)
    lines = shown(capsys, tmp_path)
    counts = {name: int(value.replace(",", "")) for name, value in lines.items() if re.fullmatch(r"[\d,]+", value)}
    assert lines["Modalities"] == ", ".join(("text", *tiny.modalities))
    assert counts.pop("total") == sum(counts.values()) == tiny.model.num_parameters()
    assert counts["language"] + counts.get("experts", 0) == tiny.model.get_decoder().num_parameters()
    assert ("audio" in counts) == ("audio" in tiny.modalities)


@pytest.mark.slow
def test_info_on_the_real_deepseek(shared, tmp_path, capsys):
    source = shared / "checkpoints/DeepSeek-V4-Flash-Vision-Exp/config.reconstructed.json"
    shutil.copy(source, tmp_path / "config.json")
    lines = shown(capsys, tmp_path)
    assert (lines["Family"], lines["Stored in"]) == ("DeepSeek-V4-Flash-Vision", "fp8")
    assert lines["experts"] == f"{43 * 256 * 3 * 2048 * 4096:,}"
    assert lines["bfloat16"].startswith("569.")


def test_info_refuses_other_models(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"}))
    assert main(["info", str(tmp_path)]) == 1
    assert "deepseek_v4" in capsys.readouterr().err


@pytest.mark.parametrize(("quantize", "precision"), [("4bit", "4-bit"), ("8bit", "8-bit")])
def test_computed_memory_is_what_a_loaded_model_holds(checkpoints, tmp_path, quantize, precision):
    tiny = Checkpoint.build(checkpoints("deepseek-v4-vision").spec, tmp_path, moe_intermediate_size=512)
    state = load_model(str(tmp_path), "bfloat16", Quantization(quantize)).state_dict()
    # Each layer also has tables of codes, which take about 1 kB at any size.
    held = sum(value.nbytes for name, value in state.items() if not re.search("quant_map|quant_state", name))
    assert memory(tiny.load(dtype=torch.bfloat16))[precision] == pytest.approx(held, rel=0.005)


@pytest.mark.parametrize("quantize", list(Quantization))
def test_chat_with_quantize(onevision, quantize, capsys, caplog):
    options = ["--prompt", "Hello", "--max-new-tokens", "12", "--temperature", "0", "--quantize", quantize]
    assert main(["chat", str(onevision.folder), *options]) == 0
    assert not caplog.records
    model = load_model(str(onevision.folder), "auto", quantize)
    assert {type(layer).__name__[6] for layer in quantized_layers(model).values()} == {quantize[0]}
    expected = Chat(model, onevision.processor).send("Hello", max_new_tokens=12, do_sample=False)
    assert capsys.readouterr() == (expected + "\n", "")
