"""`--overwrite` replaces only what `train` or `demo` wrote, and a run's files hold no credentials."""

import os
import shutil
import socket
from pathlib import Path

import pytest

from polyvlm.cli.main import main

from .runs import assert_same_run, chat, contents, train, write_examples

pytestmark = pytest.mark.usefixtures("examples")


def assert_refused(model, cause, capsys, options="", data="examples.jsonl"):
    before = contents(".")
    assert train(model, "out", f"--overwrite {options}", data) == 1
    assert cause in capsys.readouterr().err
    assert contents(".") == before


@pytest.mark.slow
def test_a_run_is_replaced_and_other_files_stay(model):
    assert train(model, "out", "--full --max-steps 2 --eval-split 0.2 --system S") == 0
    for name in ("notes.txt", "model-notes.safetensors"):
        Path("out", name).write_text("mine")
    assert train(model, "out", "--overwrite") == train(model, "fresh") == 0
    Path("out/model-notes.safetensors").unlink()
    assert set(os.listdir("out")) == {"notes.txt", *os.listdir("fresh")}
    assert_same_run("out", "fresh")


@pytest.mark.parametrize("name", ["config.json", "training.json", "training.yaml", "checkpoint-1/optimizer.pt"])
def test_files_that_no_run_wrote_are_kept(model, name, capsys):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("{}")
    assert_refused(model, f"holds {Path(name).parts[0]}, which `polyvlm train` did not write", capsys)


@pytest.mark.slow
def test_what_was_added_to_a_run_or_is_read_from_it_is_kept(model, capsys):
    assert train(model, "out") == 0
    for name in ("out/config.json", "out/checkpoint-1/scores.json"):
        Path(name).write_text("{}")
        assert_refused(model, "did not write", capsys)
        Path(name).unlink()
    shutil.copytree("out/checkpoint-1", "out/checkpoint-99")
    assert_refused(model, "holds checkpoint-99", capsys)
    shutil.rmtree("out/checkpoint-99")

    Path("plot.png").symlink_to(Path("out/loss.png").resolve())
    write_examples("plots.jsonl", [chat("<image>What?", images=["plot.png"])])
    assert_refused(model, "plot.png, which it would replace", capsys, data="plots.jsonl")
    Path("linked").mkdir()
    for file in filter(Path.is_file, Path("out").iterdir()):
        Path("linked", file.name).symlink_to(file.resolve())
    assert_refused("linked", "which it would replace", capsys)
    assert_refused(model, "holds the model that this run starts from", capsys, "--task out")


def test_a_skipped_example_is_listed_without_the_credentials_of_its_url(model, examples, capsys):
    with socket.socket() as unused:  # It is bound and does not listen, so the download is refused.
        unused.bind(("127.0.0.1", 0))
        url = f"http://me:secret@127.0.0.1:{unused.getsockname()[1]}/a.png?token=secret"
        write_examples("examples.jsonl", [examples[0], chat("<image>What?", images=[url])])
        assert train(model, "out", "--skip-bad-rows") == 0
    assert "/a.png" in Path("out/skipped-rows.json").read_text()
    assert not [path for path, content in contents("out").items() if b"secret" in content and path.suffix == ".json"]
    assert "secret" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["config.json", "train.csv", "filled.xlsx", "README.md", "training.json"])
def test_the_demo_keeps_files_that_no_demo_wrote(name, capsys):
    Path("out").mkdir()
    Path("out", name).write_text("{}")
    assert main(["demo", "--out", "out", "--overwrite"]) == 1
    assert f"holds {name}" in capsys.readouterr().err
    assert os.listdir("out") == [name]
