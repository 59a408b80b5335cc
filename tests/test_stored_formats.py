"""What earlier releases stored still opens. `scripts/write_stored_formats.py` wrote each archive with its release."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import polyvlm
from polyvlm.cli.main import main

from .helpers import assert_close, encode, read_json, tensors_in, user

NAMES = ("llava-onevision", "minicpm-v-2.0", "minicpm-v-4.5", "intern-s1-moe", "qwen2.5-omni", "deepseek-v4-vision")
QUESTION = [user({"type": "image", "path": "a.png"}, "What?")]
TRAIN = ["train", NAMES[0], "data.jsonl", "--out", "run", "--rank", "1", "--keep", "2"]


@pytest.fixture(autouse=True, params=["format-1"])
def stored(request, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("stored") / f"{request.param}.zip", tmp_path)
    for file in (*tmp_path.glob("*/adapter_config.json"), tmp_path / "run/training.json"):
        file.write_text(re.sub("FOLDER_*", tmp_path.as_posix(), file.read_text()))
    monkeypatch.chdir(tmp_path)


@torch.no_grad()
def assert_answers_as(name, model, processor):
    assert_close(model(**encode(processor, QUESTION)).logits[0, -1], load_file("logits.safetensors")[name])


@pytest.mark.parametrize("name", NAMES)
def test_adapters_and_quantized_checkpoints(name):
    base, processor = polyvlm.load(name)
    assert_answers_as(f"{name}.adapter", PeftModel.from_pretrained(base, f"{name}.adapter"), processor)
    assert_answers_as(f"{name}.adapter", *polyvlm.load(f"{name}.adapter"))
    assert_answers_as(f"{name}.4bit", AutoModelForCausalLM.from_pretrained(f"{name}.4bit"), processor)


@pytest.mark.parametrize("name", ["run", "export"])
def test_a_run_and_an_export_load_and_export_again(name):
    assert_answers_as(name, *polyvlm.load(name))
    assert_answers_as(name, *polyvlm.load(polyvlm.export(name, "again", check=False)))
    assert "learning rate: `0.0002`" in Path("again/README.md").read_text()


def test_the_same_command_knows_a_finished_run_and_resumes_an_interrupted_one(capsys):
    assert main(TRAIN) == 0
    assert "already finished" in capsys.readouterr().out
    expected = {name: weight.clone() for name, weight in tensors_in(Path("run")).items()}
    shutil.rmtree("run/checkpoint-3")
    Path("run/adapter_model.safetensors").unlink()
    Path("run/training.json").write_text(json.dumps(read_json("run/training.json") | {"results": None}))
    assert main(TRAIN) == 0
    assert "Resuming from" in capsys.readouterr().out
    assert_close(tensors_in(Path("run")), expected, 1e-6)
    assert main(TRAIN) == 0
    assert "already finished" in capsys.readouterr().out
    assert main([*TRAIN, "--overwrite"]) == 0
    assert read_json("run/training.json")["settings"]["learning_rate"] == 1e-3
