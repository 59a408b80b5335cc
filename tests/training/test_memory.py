import re
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

import polyvlm
from polyvlm.cli.main import main
from polyvlm.loading.load import load_config, parse_config
from polyvlm.training import callbacks, run
from polyvlm.training.memory import BatchSize, MemoryModel, Workload
from polyvlm.training.memory_check import MemoryCheck
from polyvlm.training.settings import Settings

from ..helpers import read_json
from .runs import train

pytestmark = pytest.mark.usefixtures("examples")


@pytest.mark.parametrize("method", ["--full", ""])
def test_an_offloaded_model_is_not_trained(model, method, monkeypatch, capsys):
    load = AutoModelForCausalLM.from_pretrained
    placement = {"device_map": "auto", "max_memory": {"cpu": int(0.9 * 4 * load(model).num_parameters())}}
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda name, **options: load(name, **options | placement)
    )
    assert train(model, "out", method) == 1
    assert re.search("weights found no room.*--quantize", capsys.readouterr().err)
    assert not Path("out").exists()


def test_an_estimate_that_exceeds_the_free_memory_only_warns(model, monkeypatch, capsys):
    monkeypatch.setattr(run, "available_memory", lambda: 0.5e9)
    assert train(model, "out") == 0
    assert re.search(r"needs about 50\d.\d MB more memory than is free. Use a smaller model", capsys.readouterr().err)


def test_running_out_of_memory_gets_advice_and_the_run_resumes(model, capsys):
    def fail(self, args, state, control, **kwargs):
        if state.global_step == 1:
            raise torch.OutOfMemoryError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(callbacks.Checkpoints, "on_step_begin", fail)
        assert train(model, "out", "--max-steps 2") == 1
    assert re.search("ran out of memory.*--gradient-checkpointing", capsys.readouterr().err)
    largest = read_json("out/training.json")["largest_batch"]
    assert train(model, "out", "--max-steps 2 --gradient-checkpointing") == 0
    assert "Resuming from out/checkpoint-1" in capsys.readouterr().out
    assert read_json("out/training.json")["largest_batch"] == largest
    assert min(largest.values()) > 0


def test_the_advice_names_only_what_fits(shared):
    model = MemoryModel(parse_config(read_json(shared / "checkpoints/MiniCPM-V-2_6/config.json"), "8B"))

    def advice(gigabytes, **settings):
        workload = Workload(
            Settings("8B", dtype="bfloat16", **settings), BatchSize(2048, 256), True, torch.device("cuda")
        )
        return MemoryCheck(model, workload, gigabytes * 1e9).advice()

    assert advice(10).startswith("It would fit with: `--quantize 4bit`")
    assert ("--quantize 8bit" in advice(10), "--quantize 8bit" in advice(16)) == (False, True)
    assert re.search("would fit with: LoRA, without `--full`.*--use_fsdp --num_processes 2", advice(80, full=True))
    assert advice(1).startswith("Use a smaller model")


def test_every_family_has_an_estimate_whose_counts_are_pefts(tiny, capsys):
    model, settings = tiny.load(), Settings(str(tiny.folder), parts=["language", "vision", "connector"]).completed()
    estimates = MemoryModel(model.config)
    bare, with_media = (
        estimates.estimate(Workload(settings, BatchSize(9, 9, values), False, torch.device("cpu")))
        for values in (0, 10**6)
    )
    trained = get_peft_model(model, polyvlm.lora_config(model, settings.parts)).get_nb_trainable_parameters()[0]
    assert bare.optimizer == 12 * trained
    assert with_media.activations > bare.activations + 4 * 10**6
    assert main(["info", str(tiny.folder)]) == 0
    assert re.search(r"QLoRA +1.\d GB +1.\d GB", capsys.readouterr().out)


def test_a_quantized_checkpoint_is_counted_as_it_is_stored(model):
    polyvlm.load(model, quantize="4bit")[0].save_pretrained("stored")
    workload = Workload(Settings("", dtype="float32"), BatchSize(), False, torch.device("cpu"))
    plain, stored = (MemoryModel(load_config(str(name))) for name in (model, "stored"))
    assert stored.estimate(workload) == plain.estimate(workload.changed(quantize="4bit")) != plain.estimate(workload)
