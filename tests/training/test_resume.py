"""`polyvlm train` loses nothing: not to a kill, and not to a second command."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from polyvlm.cli.main import main
from polyvlm.training.run_folder import RunFolder

from ..helpers import read_json
from .runs import assert_same_run, command, contents, interrupt, launch_two, train, write_examples

# Two steps to an epoch, the second one short. Dropout and the evaluation draw random numbers.
RUN = "--max-steps 5 --accumulate 2 --eval-split 0.1 --warmup 0.4"
LORA = f"{RUN} --dropout 0.2"

pytestmark = [pytest.mark.usefixtures("examples"), pytest.mark.slow]


def test_a_killed_process(model, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # The threads decide the order of sums.
    options = f"{LORA} --max-steps 8 --save-steps 1"
    with subprocess.Popen(
        [sys.executable, "-m", "polyvlm", *command(model, "out", options)], stdout=subprocess.PIPE
    ) as process:
        next(line for line in process.stdout if line.startswith(b"step 3/8  evaluation"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert main(["chat", "out"]) == 1
    assert "Pass one of its folders: checkpoint-" in capsys.readouterr().err
    assert train(model, "out", options) == train(model, "unbroken", options) == 0
    assert "Resuming from out/checkpoint-" in capsys.readouterr().out
    assert_same_run("out", "unbroken")


@pytest.mark.parametrize("options", [LORA, f"{LORA} --quantize 4bit", f"{RUN} --full"], ids=["lora", "qlora", "full"])
def test_resuming_at_an_epochs_end_and_within_one(model, options, capsys):
    for step in (3, 4):
        interrupt(model, "out", options, step)
    assert train(model, "out", f"{options} --keep 1") == train(model, "unbroken", options) == 0
    resumed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Resuming")]
    assert resumed == ["Resuming from out/checkpoint-2.", "Resuming from out/checkpoint-3."]
    assert_same_run("out", "unbroken")
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-5"]


def test_resuming_a_model_with_scaled_rotations(checkpoints):
    model = checkpoints("minicpm-v-4.0").folder
    interrupt(model, "out", f"{RUN} --full", 3)
    assert train(model, "out", f"{RUN} --full") == train(model, "unbroken", f"{RUN} --full") == 0
    assert_same_run("out", "unbroken")


def test_damaged_checkpoints_are_passed_over(model, capsys):
    interrupt(model, "out", LORA, 4)
    os.truncate("out/checkpoint-3/optimizer.pt", 100)
    os.remove("out/checkpoint-2/rng_state.pth")
    shutil.copytree("out/checkpoint-1", "out/checkpoint-10")
    assert train(model, "out", LORA) == train(model, "unbroken", LORA) == 0
    assert "Resuming from out/checkpoint-1." in capsys.readouterr().out
    assert_same_run("out", "unbroken")


def test_a_stop_while_the_result_is_copied(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", lambda _, draft: draft.write_text("half") / 0)
        assert train(model, "out", "--accumulate 1") == 1
    assert train(model, "out", "--accumulate 1") == train(model, "unbroken", "--accumulate 1") == 0
    assert_same_run("out", "unbroken")
    assert not list(Path("out").glob(".*"))


def test_examples_that_were_skipped_stay_skipped(model):
    options = f"{LORA} --max-steps 3 --skip-bad-rows"
    os.rename("1.png", "away")
    assert train(model, "unbroken", options) == 0
    interrupt(model, "out", options, 2)
    os.rename("away", "1.png")
    assert train(model, "out", options) == 0
    assert_same_run("out", "unbroken")


@pytest.mark.parametrize("finished", [False, True])
def test_another_command_changes_nothing(model, examples, finished, capsys):
    train(model, "out", "--max-steps 2") if finished else interrupt(model, "out", "--max-steps 2", 2)
    before = contents("out")
    write_examples("other.jsonl", examples[1:])
    for arguments, cause in (
        (command(model, "out", "--max-steps 3 --seed 4"), "max-steps 2 (now 3), seed 0 (now 4)"),
        (command(model, "out", "--max-steps 2", "other.jsonl"), "other data"),
        (command(model, "out", "--overwrite --max-length 2"), "is bad"),
        (command("out/checkpoint-1", "out", "--overwrite"), "holds the model that this run starts from"),
    ):
        assert main(arguments) == 1
        assert cause in capsys.readouterr().err
    if finished:
        assert train(model, "out", "--max-steps 2") == 0
        assert "already finished" in capsys.readouterr().out
    assert contents("out") == before


def test_changed_media_is_named_and_nothing_is_lost(model, capsys):
    interrupt(model, "out", LORA, 3)
    before, content = contents("out"), Path("1.png").read_bytes()
    shutil.copy("2.png", "1.png")
    assert train(model, "out", LORA) == 1
    assert "examples.jsonl, line 2" in capsys.readouterr().err
    assert contents("out") == before
    Path("1.png").write_bytes(content)
    assert train(model, "out", LORA) == 0


def test_a_checkpoint_that_cannot_be_written_is_named_and_the_run_resumes(model, capsys):
    resource = pytest.importorskip("resource")
    interrupt(model, "out", LORA, 3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("out/checkpoint-2/optimizer.pt").stat().st_size - 999, limits[1]))
    try:
        assert train(model, "out", LORA) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    error = capsys.readouterr().err.splitlines()[-1]
    assert ("out/checkpoint-3 could not be written" in error, "the same command then resumes" in error) == (True, True)
    assert train(model, "out", LORA) == train(model, "unbroken", LORA) == 0
    assert_same_run("out", "unbroken")


def test_a_folder_in_use_is_refused(model, capsys):
    with RunFolder(Path("out")).claim():
        assert train(model, "out", "--overwrite") == 1
    assert "another run is writing to out" in capsys.readouterr().err


def in_two_processes(model):
    torch.distributed.init_process_group("gloo")
    options = f"{LORA} --batch-size 1 --parts language,vision --metric cer --max-new-tokens 2"
    assert train(model, "refused", data="bad.jsonl") == 1
    assert train(model, "step", "--batch-size 2 --accumulate 2", "eight.jsonl") == 0
    assert train(model, "unbroken", options) == 0
    interrupt(model, "out", options, 4)
    assert train(model, "out", options) == 0
    torch.distributed.destroy_process_group()


def test_two_processes(model, examples):
    write_examples("bad.jsonl", [examples[0], {}])
    write_examples("eight.jsonl", [*examples, examples[0]])
    result = launch_two(in_two_processes, model)
    assert result.returncode == 0, result.stderr
    assert (result.stdout.count("Checked 8 examples"), result.stdout.count("Done.")) == (1, 3)
    assert (result.stderr.count("bad.jsonl, line 2: "), Path("refused").exists()) == (1, False)
    assert "Resuming from out/checkpoint-3." in result.stdout
    assert_same_run("out", "unbroken")
    assert train(model, "alone", "--batch-size 8 --accumulate 1", "eight.jsonl") == 0
    steps = [read_json(f"{out}/checkpoint-1/trainer_state.json")["log_history"][0] for out in ("step", "alone")]
    assert steps[0] == pytest.approx(steps[1], rel=1e-5)
