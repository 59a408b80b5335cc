"""Each test runs on the GPU under `pytest -m gpu`, and on the CPU under `pytest -m slow`."""

import contextlib
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file
from transformers import CompileConfig

import polyvlm
from polyvlm.cli.main import main

from ..helpers import GREEDY, encode, pil_image, read_json, read_lines
from ..properties.test_01_official_in import GOLDENS, arguments, check
from ..properties.test_10_precision import real_logits, relative_error
from ..tiny import NAMES


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)])
def device(request):
    """Without a GPU this fails. A skip would exit with 0, like a pass."""
    if request.param == "cpu":
        return torch.device("cpu")
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        pytest.fail("torch finds no GPU. `pytest -m slow tests/devices` runs these tests on the CPU.", pytrace=False)
    return accelerator


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(params=NAMES)
def tiny(request, checkpoints):
    return checkpoints(request.param)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("golden", GOLDENS)
def test_the_goldens(device, shared, golden, dtype):
    with contextlib.chdir(shared / "goldens" / golden):
        model, processor = polyvlm.load("checkpoint", dtype=dtype, device_map=device)
        expected, errors = load_file("expected.safetensors", str(device)), []
        for case in read_json("cases.json"):
            inputs = encode(processor, case["messages"], **arguments(case)).to(device)
            if dtype == torch.float32:
                check(model, inputs, [case], expected)
            logits = model(**inputs).logits[0, -8:].detach().float()
            errors.append(relative_error(logits, expected[f"{case['name']}.logits"]))
    # The median, since rounding may send one token to another expert.
    assert torch.stack(errors).median() < max(4 * torch.finfo(dtype).eps, 1e-4)


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_quantized_logits_and_qlora(device, tiny, quantize):
    def load():
        return polyvlm.load(tiny.folder, quantize=quantize, dtype="float32", device_map=device)[0]

    model, conversations = load(), tiny.conversations()
    expected = real_logits(load().dequantize(), tiny.inputs(conversations))
    assert relative_error(real_logits(model, tiny.inputs(conversations)), expected) < 0.05
    torch.manual_seed(0)
    model = get_peft_model(model, polyvlm.lora_config(model)).train()
    batch, losses = polyvlm.ChatCollator(tiny.processor)(tiny.training_examples()[:4]).to(device), []
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.01)
    for _ in range(4):
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("name", ["smolvlm", "qwen2.5-omni"])
def test_compiled_decoding(device, checkpoints, name):
    tiny, compiling = checkpoints(name), CompileConfig(fullgraph=True)
    compiling._compile_all_devices = True
    model, inputs = tiny.load(device_map=device), tiny.inputs(tiny.conversations()[:2]).to(device)
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = model.generate(**inputs, **GREEDY, cache_implementation="static", compile_config=compiling)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert compiled.equal(model.generate(**inputs, **GREEDY))


def test_loading_with_compile(device, onevision):
    model = polyvlm.load(onevision.folder, dtype="float32", compile=True, device_map=device)[0]
    inputs = onevision.inputs(onevision.conversations()[:2]).to(device)
    assert model.compiled_steps or model.compile_options
    assert model.generate(**inputs, **GREEDY).equal(model.generate(**inputs, **GREEDY, disable_compile=True))


@pytest.mark.usefixtures("device")  # The commands take the GPU if there is one.
@pytest.mark.parametrize("method", ["--rank 4", "--quantize 4bit", "--full"])
def test_the_commands(minicpm, method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pil_image(40, 30).save("a.png")
    Path("t.csv").write_text("image,question,answer\na.png,Which?,one\n,Why?,two\n")
    for command in (
        f"info {minicpm.folder}",
        f"train {minicpm.folder} t.csv --out tuned --max-steps 4 --save-steps 2 --lr 0.01 --packing {method}",
        "chat tuned a.png --prompt Which? --max-new-tokens 3",
        "predict tuned t.csv --out p.jsonl --choices one,two",
        "eval tuned t.csv --metric exact --out scores --max-new-tokens 3",
        "export tuned exported",
    ):
        assert main(command.split()) == 0, command
    results = read_json("tuned/training.json")["results"]
    assert results["loss"] < results["first_loss"]
    assert {line["prediction"] for line in read_lines("p.jsonl")} <= {"one", "two"}
