"""The defaults of `polyvlm train` that depend on the dataset: its length, its held-out examples and its tiles."""

import json
import math
from pathlib import Path

import pytest

from polyvlm.cli.main import main
from polyvlm.training import defaults
from polyvlm.training import run_folder as folders
from polyvlm.training.settings import Settings

from ..helpers import pil_image, read_json
from .runs import assert_same_run, chat, train, write_examples


@pytest.fixture
def model(checkpoints, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return checkpoints("smolvlm").folder


def record(out="out"):
    return read_json(Path(out, "training.json"))


@pytest.mark.parametrize(
    ("examples", "given", "expected"),
    [
        (86, {}, (12, 2, 264)),
        (1, {}, (250, 2, 250)),
        (600, {}, (3, 2, 450)),
        (665, {}, (3, 4, 252)),
        (86, {"batch_size": 8}, (23, 1, 253)),
        (86, {"processes": 2}, (12, 1, 264)),
        (86, {"accumulate": 1}, (6, 1, 258)),
        (86, {"epochs": 3}, (3, 4, 33)),
        (86, {"max_steps": 7}, (None, 4, 7)),
        (86, {"method": "dpo"}, (3, 4, 33)),
    ],
)
def test_a_small_dataset_gets_more_steps_unless_the_user_sets_the_length(examples, given, expected):
    settings = defaults.with_length(Settings("model", **given), examples)
    assert (settings.epochs, settings.accumulate, settings.total_steps(examples)) == expected


@pytest.mark.parametrize(("examples", "held_out"), [(19, 0), (20, 2), (160, 16), (50_000, 100)])
def test_the_number_of_examples_held_out(examples, held_out):
    assert round(examples * defaults.held_out_share(Settings("model"), examples)) == held_out


def test_a_run_has_learned_once_every_step_of_an_epoch_has():
    def history(*losses):
        return [{"loss": loss, "epoch": step / 4} for step, loss in enumerate(losses, 1)] + [{"eval_loss": 9}]

    loss = defaults.learned_loss([2, 4])
    assert math.exp(-3 * loss) == pytest.approx(0.9)
    assert defaults.has_learned(history(*[5] * 8, *[0.03] * 4), loss)
    assert not defaults.has_learned(history(*[5] * 8, 0.04, 0, 0, 0), loss)  # One step had the rare class.
    assert not defaults.has_learned(history(*[0] * 11), loss)  # No run gets fewer than three epochs.
    assert not defaults.has_learned(history(*[0] * 12), None)


def test_the_run_ends_with_the_score_and_says_when_a_constant_is_as_good(model, capsys):
    write_examples("examples.jsonl", [chat(f"Part {number}?", "ok") for number in range(20)])
    assert train(model, "out", "--max-steps 2 --save-steps 1") == 0
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.startswith("On the 2 held-out examples, exact is 0.0%. That is no better than a constant answer")
    assert "100.0%" in last_line
    assert record()["rows"] == {"training": 18, "evaluation": 2, "skipped": 0}
    history = read_json(Path("out/checkpoint-2/trainer_state.json"))["log_history"]
    assert [entry["step"] for entry in history if "eval_exact" in entry] == [2]

    assert train(model, "all", "--eval-split 0") == 0
    assert record("all")["rows"]["training"] == 20
    assert "held" not in capsys.readouterr().out


def test_examples_that_cannot_be_divided_are_all_trained_on(model, capsys):
    for name in range(2):
        pil_image(20, 20, name).save(f"{name}.png")
    write_examples("examples.jsonl", [chat(f"<image>{n}?", images=[f"{n % 2}.png"]) for n in range(20)])
    assert train(model, "out") == 0
    assert record()["rows"]["training"] == 20
    assert "No example is held out" in capsys.readouterr().out


@pytest.mark.slow
def test_a_small_table_is_learned_and_the_run_stops_also_when_it_resumes(model, capsys, monkeypatch):
    for number in range(24):
        pil_image(1, 1).point(lambda _, level=200 * (number % 2) + number: level).save(f"{number}.png")
    examples = [chat("<image>?", "ab"[number % 2], images=[f"{number}.png"]) for number in range(24)]
    write_examples("examples.jsonl", examples)
    command = ["train", str(model), "examples.jsonl", "--full", "--lr", "0.005", "--choices", "a,b", "--out"]
    assert main([*command, "whole"]) == 0
    output, results = capsys.readouterr().out, record("whole")["results"]
    assert results["steps"] < defaults.LEAST_STEPS
    assert f"the run stops at step {results['steps']}" in output
    assert output.endswith("exact is 100.0%. It began at 50.0%. A constant answer gets 50.0%.\n")

    with monkeypatch.context() as patch:  # It is killed after its last checkpoint.
        patch.setattr(folders, "copy_model", lambda *_: 1 / 0)
        assert main([*command, "resumed"]) == 1
    assert main([*command, "resumed"]) == 0
    assert_same_run("resumed", "whole")


@pytest.mark.parametrize(
    ("side", "options", "expected"),
    [
        (20, "", {"do_image_splitting": False}),
        (30, "", {}),
        (20, '--processor-kwargs {"enlarge_images":true}', {"enlarge_images": True}),
        (20, '--processor-kwargs {"image_tokens":45}', {"image_tokens": 45}),
    ],
)
def test_images_take_the_tiles_that_hold_the_largest(model, capsys, side, options, expected):
    for number, size in enumerate((10, side)):
        pil_image(size, size).save(f"{number}.png")
    write_examples("examples.jsonl", [chat("<image>?", images=[f"{number}.png"]) for number in range(2)])
    assert train(model, "out", options) == 0
    assert json.loads(Path("out/task.json").read_bytes()).get("processor_kwargs", {}) == expected
    assert ("9 tokens for that size, instead of 45" in capsys.readouterr().out) == ("do_image_splitting" in expected)
