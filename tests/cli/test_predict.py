import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import polyvlm
from polyvlm.cli.main import main
from polyvlm.inference.batch import Batch
from polyvlm.utils.atomic_files import locked

from ..helpers import approximate_lines, pil_image, read_lines

OUT = Path("p.jsonl")
pytestmark = pytest.mark.usefixtures("table")


def command(model, *options):
    return ["predict", str(model), "t.csv", "--out", str(OUT), "--max-new-tokens", "4", *options]


@pytest.fixture
def run(minicpm):
    return lambda *options: main(command(minicpm.folder, *options))


@pytest.fixture
def asked(monkeypatch):
    """Every prompt that reaches the model."""
    prompts, init = [], Batch.__init__
    monkeypatch.setattr(Batch, "__init__", lambda self, new, *rest: prompts.extend(new) or init(self, new, *rest))
    return prompts


def test_the_lines(run, minicpm, capsys):
    assert run() == 0
    expected = polyvlm.predict(minicpm.model, minicpm.processor, "t.csv", max_new_tokens=4)
    assert [(one["index"], one["prediction"], one["finish_reason"], one["media"]) for one in read_lines(OUT)] == [
        (index, one.text, "length", [str(Path(f"{index}.png").resolve())]) for index, one in enumerate(expected)
    ]
    assert "cut off 5 of them" in capsys.readouterr().out


def test_a_file_that_ends_within_a_line_is_completed(run, asked):
    assert run() == 0
    whole, expected = OUT.read_bytes(), approximate_lines(OUT)
    third = len(b"".join(whole.splitlines(keepends=True)[:3]))
    for size, left in ((4, 5), (third - 1, 3), (third + 30, 2), (len(whole), 0)):
        OUT.write_bytes(whole[:size])
        asked.clear()
        assert run("--batch-size", "2") == 0
        assert (read_lines(OUT), len(asked)) == (expected, left)


def test_bad_examples_are_lines_and_are_tried_again(run, asked, capsys):
    Path("1.png").rename("away.png")
    assert run() == 1
    assert ["error" in line for line in read_lines(OUT)] == [False, True, False, False, False]
    assert "t.csv, row 3: image '1.png'" in capsys.readouterr().err
    Path("away.png").rename("1.png")
    assert (run(), len(asked)) == (0, 5)
    mended = approximate_lines(OUT)
    assert (run("--overwrite"), len(asked), read_lines(OUT)) == (0, 10, mended)


def test_what_another_command_wrote_is_not_lost(run, table, minicpm, capsys):
    def assert_refused(cause, status):
        assert (status, OUT.read_bytes()) == (1, before)
        assert cause in capsys.readouterr().err

    for before in (b"notes", b'{"index": 0, "prediction": "mine"}\n'):
        OUT.write_bytes(before)
        assert_refused("did not write its line 1", run())
        assert_refused("did not write its line 1", run("--overwrite"))
    OUT.unlink()
    assert run() == 0
    before = OUT.read_bytes()
    with locked(Path(f".{OUT}.lock"), OUT):
        assert_refused("another run", run("--overwrite"))
    assert_refused("line 1, is for another", run("--choices", "a,b"))
    assert_refused("line 1, is for another", main(command(shutil.copytree(minicpm.folder, "other"))))
    pil_image(30, 20, 9).save("4.png")
    assert_refused("line 5, is for another", run())
    table.write_text(table.read_text().replace("Is it 2", "Was it 2"))
    assert_refused("line 3, is for another", run())


def test_a_schema_and_choices(run, minicpm, capsys):
    assert run("--choices", 'a, "b,c"', "--max-new-tokens", "9", "--temperature", "9") == 0
    assert {line["prediction"] for line in read_lines(OUT)} <= {"a", "b,c"}
    Path("s.json").write_text('{"enum": [true]}', encoding="utf-8-sig")
    capsys.readouterr()
    assert main(["chat", str(minicpm.folder), "--prompt", "So?", "--schema", "s.json"]) == 0
    assert capsys.readouterr().out.strip() == "true"
    assert run("--schema", "t.csv") == 1
    assert "--schema t.csv cannot be read" in capsys.readouterr().err


@pytest.mark.slow
def test_two_processes_write_what_one_does(run, minicpm, table):
    table.write_text(table.read_text() + "gone.png,So?,no\n" + "".join(f",Text {n}?,no\n" for n in range(7)))
    assert run() == 1
    expected = approximate_lines(OUT)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = command(minicpm.folder, "--batch-size", "1", "--overwrite")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*launch, "--nproc-per-node=2", "-m", "polyvlm", *arguments], env=environment, capture_output=True, text=True
    )
    assert read_lines(OUT) == expected
    assert (result.returncode, result.stdout.count("has 12 predictions"), result.stderr.count("gone.png")) == (1, 1, 1)
