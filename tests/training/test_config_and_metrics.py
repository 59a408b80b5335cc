from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import polyvlm
from polyvlm.cli.main import main
from polyvlm.training import scoring

from ..helpers import read_json
from .runs import assert_same_run, assert_same_weights, interrupt, train

pytestmark = pytest.mark.usefixtures("examples")


def test_flags_override_the_config_and_a_run_writes_its_own(model, monkeypatch):
    Path("t.csv").write_text("File;Says\n0.png;007\n1.png;NA\n")
    Path("c.yaml").write_text(
        f"model: {model}\ndata: [t.csv, t.csv]\nout: 007\nprompt: no\ncolumns: {{response: says}}\nmax-steps: 9\n"
        "lr: 1e-2\nrank: 2\nalpha:\npacking: true\nprocessor_kwargs: {max_slice_nums: 1}\n"
    )
    assert main(["train", "--config", "c.yaml", "--rank", "3", "--epochs", "1", "--no-packing"]) == 0
    record = read_json("007/training.json")
    expected = {"prompt": "no", "learning_rate": 0.01, "rank": 3, "alpha": 6, "max_steps": None, "packing": False}
    assert (expected | {"processor_kwargs": {"max_slice_nums": 1}}).items() <= record["settings"].items()
    assert record["rows"]["training"] == 4
    assert yaml.safe_load(Path("007/training.yaml").read_text())["rank"] == 3
    monkeypatch.chdir("007")
    assert main(["train", "--config", "training.yaml", "--out", "../again"]) == 0
    assert_same_run("../again", ".")


@pytest.mark.parametrize(
    ("options", "config", "cause"),
    [
        ("", "epocs: 2", "`epocs` is not a flag"),
        ("", "lr: 1\nlearning_rate: 2", "twice"),
        ("", "epochs: many", "--epochs"),
        ("", "prompt: {a: b}", "in quotes"),
        ("", "- a", "no settings"),
        ("", "a: [", "cannot be read as YAML"),
        ("--metric exact", "{}", "--eval-split"),
        ("--metric json_fields --eval-split 0.2", "{}", "is not JSON"),
        ("--max-new-tokens 3", "{}", "Name a metric"),
        ("--report-to tensorbored", "{}", "'tensorbored', which is not installed"),
    ],
)
def test_what_is_refused_before_anything_is_written(model, options, config, cause, capsys):
    Path("c.yaml").write_text(config)
    assert train(model, "out", f"--config c.yaml {options}") != 0
    assert cause in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.slow
def test_the_scores_reach_the_tracker_and_the_card_and_are_those_of_eval(model):
    options = "--max-steps 3 --save-steps 2 --metric cer,exact --max-new-tokens 5 --eval-data examples.jsonl"
    assert train(model, "out", f"{options} --report-to tensorboard") == train(model, "plain", "--max-steps 3") == 0
    assert_same_weights("out/checkpoint-3", "plain")
    assert main(["eval", "out", "examples.jsonl", "--metric", "cer", "--max-new-tokens", "5", "--out", "scores"]) == 0
    results, scores = read_json("out/training.json")["results"], read_json("scores/scores.json")
    assert (results["first_eval_cer"], results["eval_cer"]) == (scores["base"]["cer"], scores["cer"])
    [events] = Path("out/runs").iterdir()
    assert [event.step for event in EventAccumulator(str(events)).Reload().Scalars("eval/cer")] == [0, 2, 3]
    for source, out in (("out", "export"), ("export", "again")):
        listed = ModelCard.load(polyvlm.export(source, out) / "README.md").data.eval_results
        assert [(one.metric_type, one.metric_value) for one in listed] == [
            ("cer", scores["cer"]),
            ("exact", results["eval_exact"]),
        ]
    assert not Path("export/training.yaml").exists()


@pytest.mark.slow
def test_the_best_checkpoint_outlasts_pruning_and_an_interruption(model, monkeypatch):
    rates = iter([0.1, 0.9, 0.3, 0.8, 0.7, 0.7, 0.6])  # From step 0 on. Step 4 runs twice.
    monkeypatch.setattr(scoring, "evaluate", lambda *_, **__: {"wer": next(rates)})
    options = "--max-steps 5 --save-steps 1 --keep 1 --eval-split 0.2 --metric wer --max-new-tokens 1"
    interrupt(model, "out", options, 4)
    assert train(model, "out", options) == 0
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-5"]
    assert_same_weights("out", "out/checkpoint-2")
    assert {"steps": 5, "best_step": 2, "eval_wer": 0.3}.items() <= read_json("out/training.json")["results"].items()
