"""The tutorial's commands as they stand on its page, and the demo that runs them, on a tiny model.

tests/test_packaging.py runs the demo on the released SmolVLM.
"""

import csv
import re
import shlex
from pathlib import Path

import openpyxl
import pytest
from PIL import Image

from polyvlm.cli.main import main
from polyvlm.utils.defaults import DEFAULT_MODEL

from .helpers import ROOT, read_json

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8").replace("\\\n", "")
COMMANDS = [shlex.split(line) for line in re.findall(r"^polyvlm (.*)", PAGE, re.MULTILINE)]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_table(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


def test_the_drawn_receipts_are_one_tile_each_and_no_shop_occurs_twice(capsys):
    assert main(["demo", "--draw-only", "--receipts", "12", "--out", "."]) == 0
    train, validation, new = map(read_table, ("train.csv", "validation.csv", "new.csv"))
    assert (len(train), len(validation), [list(row) for row in new]) == (6, 4, [["file"]] * 2)
    assert len({row["shop"].lower() for row in train + validation}) == 10
    assert [Image.open(row["file"]).size for row in train + validation + new] == [(512, 512)] * 12
    assert main(["demo", "--draw-only", "--out", ".", "--overwrite"]) == 1
    assert ("not an empty folder" in capsys.readouterr().err, read_table("train.csv")) == (True, train)


@pytest.mark.slow
def test_the_tutorial(checkpoints):
    short = ["--max-new-tokens", "8"]
    quick = {"demo": ["--receipts", "6"], "train": ["--max-steps", "1"], "eval": short, "predict": short}
    for command in COMMANDS:
        arguments = [str(checkpoints("smolvlm").folder) if word == DEFAULT_MODEL else word for word in command]
        assert main([*arguments, *quick.get(command[0], ())]) == 0
    scores = read_json("scores/scores.json")
    assert list(scores["fields"]) == list(scores["base"]["fields"]) == ["shop", "date", "invoice", "total"]
    header, row = openpyxl.load_workbook("filled.xlsx").active.values
    assert (header[:2], "needs_review" in header, row[0]) == (("file", "predicted_shop"), True, "scans/005.png")


@pytest.mark.slow
def test_the_demo_runs_the_tutorials_commands_and_replaces_only_its_own_files(checkpoints, monkeypatch, capsys):
    def outline(command):
        return [command[0], *(word for word in command if word.startswith("--") and word != "--max-steps")]

    monkeypatch.setattr("polyvlm.cli.demo_run.DEFAULT_MODEL", str(checkpoints("smolvlm").folder))
    demo = ["demo", "--out", "out", "--steps", "1", "--overwrite", "--receipts"]
    assert main([*demo, "7"]) == 0
    printed = map(shlex.split, re.findall(r"^\$ polyvlm (.*)", capsys.readouterr().out, re.MULTILINE))
    assert list(map(outline, printed)) == list(map(outline, COMMANDS[1:5]))

    Path("out/scans/007.png").write_text("Mine")
    assert main([*demo, "8"]) == 1
    assert "holds scans/007.png, which no demo wrote" in capsys.readouterr().err
    assert main([*demo, "6"]) == 0
    assert sorted(path.stem for path in Path("out/scans").iterdir()) == [f"00{n}" for n in (0, 1, 2, 3, 4, 5, 7)]
    assert all(Path("out", name).is_file() for name in ("filled.xlsx", "scores/report.html", "config.json"))
    assert not list(Path("out").glob(".*"))
