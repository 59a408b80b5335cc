"""`polyvlm train --method dpo` and `--method grpo`."""

import math
import multiprocessing
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import polyvlm
from polyvlm.cli.main import main

from ..helpers import ROOT, assert_close, image, pil_image, read_json, user, write_video
from .runs import assert_same_run, assert_same_weights, interrupt, launch_two, train, write_examples

DPO = "--method dpo"
GRPO = "--method grpo --reward rewards.py:length --num-generations 3 --max-new-tokens 4"
RUN = "--max-steps 5 --accumulate 2 --eval-split 0.2 --warmup 0.4"  # Two steps to an epoch.
REWARDS = """
def length(completions, _wanted, **kwargs):
    return [-abs(len(messages[0]["content"]) - wanted) for messages, wanted in zip(completions, _wanted)]

def strict(completions):
    return [0] * len(completions)
"""


@pytest.fixture(autouse=True)
def pairs(examples):
    """In ms-swift's layout, which GRPO reads too."""
    clip = {"messages": [user({"type": "video"}, "What?"), examples[0]["messages"][1]], "videos": ["a.mp4"]}
    write_video("a.mp4", frames=4, fps=2)
    Path("rewards.py").write_text(REWARDS)
    pairs = [row | {"rejected_response": "No idea", "_wanted": 2} for row in (*examples, clip)]
    write_examples("examples.jsonl", pairs)
    return pairs


@pytest.mark.slow
def test_dpo_learns_the_preferences_and_exports(model, capsys):
    assert train(model, "out", f"{DPO} --max-steps 6 --eval-data examples.jsonl --metric exact") == 0
    assert "  accuracy " in capsys.readouterr().out
    results = read_json("out/training.json")["results"]
    assert results["first_eval_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert (results["eval_rewards/accuracies"], results["eval_loss"] < 0.5) == (1, True)
    assert not [*Path("out").glob("**/ref"), *Path("out").glob("README.md")]

    assert main(["export", "out", "exported"]) == 0
    assert "DPO, LoRA, merged" in Path("exported/README.md").read_text()
    tuned, processor = polyvlm.load("out", dtype="float32")
    inputs = processor.apply_chat_template([user(image(40, 30), "Which?")], tokenize=True, return_dict=True)
    inputs = inputs.convert_to_tensors("pt")
    assert_close(AutoModelForCausalLM.from_pretrained("exported")(**inputs).logits, tuned(**inputs).logits)


@pytest.mark.slow
def test_grpo_raises_a_metric_and_its_card_names_no_folder(model, capsys, tmp_path):
    options = "--method grpo --reward CER --max-new-tokens 8 --max-steps 12 --accumulate 1 --eval-data examples.jsonl"
    assert train(model, "out", f"{options} --reward rewards.py:length") == 0
    assert "evaluation reward -" in capsys.readouterr().out
    first, *_, last = (
        one for one in read_json("out/checkpoint-12/trainer_state.json")["log_history"] if "eval_loss" in one
    )
    assert first["eval_reward"] < last["eval_reward"] < 0
    assert last["eval_reward"] == pytest.approx(last["eval_rewards/cer/mean"] + last["eval_rewards/length/mean"])
    assert main(["export", "out", "exported"]) == 0
    card = Path("exported/README.md").read_text()
    assert ("cer, rewards.py:length" in card, str(tmp_path) in card) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("options", [DPO, f"{DPO} --full", f"{GRPO} --quantize 4bit", f"{GRPO} --full --beta 0.1"])
def test_resuming_at_an_epochs_end_and_within_one(model, options, capsys):
    for step in (3, 4):
        interrupt(model, "out", f"{RUN} {options}", step)
    assert train(model, "out", f"{RUN} {options}") == train(model, "unbroken", f"{RUN} {options}") == 0
    assert "Resuming from out/checkpoint-3." in capsys.readouterr().out
    assert_same_run("out", "unbroken")


@pytest.mark.slow
def test_an_adapter_that_is_trained_further_is_its_own_reference(model):
    assert train(model, "first", "--max-steps 3") == 0
    interrupt("first", "out", f"{RUN} {DPO}", 4)
    assert train("first", "out", f"{RUN} {DPO}") == train("first", "unbroken", f"{RUN} {DPO}") == 0
    assert_same_run("out", "unbroken")
    assert read_json("out/training.json")["results"]["first_eval_loss"] == pytest.approx(math.log(2), abs=1e-5)


def in_two_processes(model):
    torch.distributed.init_process_group("gloo")
    for name, options in (("dpo", DPO), ("grpo", f"{GRPO} --beta 0.1")):
        options = f"{RUN} {options} --batch-size 1"
        interrupt(model, name, options, 4)
        assert train(model, name, options) == train(model, f"unbroken-{name}", options) == 0
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes(model):
    result = launch_two(in_two_processes, model)
    assert result.returncode == 0, result.stderr
    for name in ("dpo", "grpo"):
        assert f"Resuming from {name}/checkpoint-3." in result.stdout
        assert_same_run(name, f"unbroken-{name}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--reward exact", "--reward does not go with --method sft"),
        ("--beta 0.1", "--beta does not go with --method sft"),
        ("--columns rejected=bad", "only `--method dpo` reads"),
        (f"{DPO} --num-generations 4", "--num-generations does not go with --method dpo"),
        (f"{DPO} --packing", "--packing does not go with --method dpo"),
        (f"{DPO} --beta 0", "learns nothing"),
        ("--method grpo", "needs a reward"),
        ("--method grpo --reward accuracy", "Give FILE.py:FUNCTION, or one of exact"),
        ("--method grpo --reward other.py:length", "there is no file other.py"),
        ("--method grpo --reward rewards.py:width", "has no function `width`"),
        ("--method grpo --reward rewards.py:strict", "needs `**kwargs`"),
        ("--method grpo --reward json_fields", "is not JSON"),
        (f"{GRPO} --batch-size 9", "a whole batch of 9 examples"),
    ],
)
def test_bad_arguments_are_refused_before_training(model, options, message, capsys):
    assert train(model, "out", options) == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_the_data_is_checked_first(model, pairs, capsys):
    write_examples("examples.jsonl", [*pairs, pairs[3] | {"rejected_response": "I"}, pairs[0] | {"images": ["x.png"]}])
    assert train(model, "out", DPO) == 1
    errors = capsys.readouterr().err
    assert "line 9: its chosen and its rejected reply are the same" in errors
    assert "line 10: image 'x.png'" in errors


def test_without_trl_the_extra_is_named(model, monkeypatch, capsys):
    for name in [name for name in sys.modules if name.startswith("polyvlm.training.trl_trainers")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "trl", None)
    assert train(model, "out", DPO) == 1
    assert '".[trl]"' in capsys.readouterr().err


@pytest.mark.slow
def test_the_examples_in_the_docs(onevision):
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "docs/dpo-and-grpo.md").read_text(), re.DOTALL | re.MULTILINE)
    commands, table, reward, script = blocks[:4]
    shutil.copytree(onevision.folder, "tuned")
    pil_image(40, 30).save("cat.jpg")
    write_video("clip.mp4", frames=4, fps=2)
    Path("pairs.csv").write_text(table)
    Path("questions.csv").write_text("image,question,answer\ncat.jpg,What?,cat\ncat.jpg,Who?,Tom\n")
    Path("rewards.py").write_text(reward)
    for line, more in zip(commands.splitlines(), ("", "--reward rewards.py:short --max-new-tokens 3"), strict=True):
        assert main(f"{line} --max-steps 1 --accumulate 1 {more}".split()[1:]) == 0
    script = script.replace('"preferring"', '"script", use_cpu=True, max_steps=1')
    exec(script, {"model": onevision.load(), "processor": onevision.processor})
    assert Path("script/checkpoint-1/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_grpos_workers_may_be_spawned(model):
    """That is the default on macOS and Windows. Such workers get pickled copies of the data and the processor."""
    options = f"{GRPO} --reward cer"
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        assert train(model, "spawned", f"{options} --accumulate 1 --workers 1") == 0
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert train(model, "alone", f"{options} --accumulate 1") == 0
    assert_same_weights("spawned", "alone")
