"""The code of the fine-tuning guide, run on a tiny model in place of the released one."""

import re
import shlex

import pytest

from polyvlm.cli.main import main

from ..helpers import ROOT, pil_image, read_json, tensors_in

GUIDE = (ROOT / "docs/fine-tuning.md").read_text(encoding="utf-8")


@pytest.fixture
def code(onevision, tmp_path, monkeypatch):
    """The guide's code by language, in a folder that has its data."""
    monkeypatch.chdir(tmp_path)
    text = GUIDE.replace("HuggingFaceTB/SmolVLM-256M-Instruct", onevision.folder.as_posix())
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    code = {language: "".join(block for kind, block in blocks if kind == language) for language, _ in blocks}
    (tmp_path / "examples.jsonl").write_text(code["json"])
    pil_image(40, 30).save("cat.jpg")
    return code


@pytest.mark.slow
def test_the_commands(code):
    assert [main(shlex.split(line)[1:]) for line in code["sh"].splitlines()] == [0, 0]
    record = read_json("tuned/training.json")
    assert record["results"]["loss"] < record["results"]["first_loss"]
    reference = (ROOT / "docs/training-reference.md").read_text(encoding="utf-8")
    documented = {name.replace("-", "_") for name in re.findall(r"`(?:--)?([\w-]+)", reference)}
    assert {*record, *record["settings"], *record["rows"], *record["results"]} <= documented


def test_the_script(code, onevision, tmp_path):
    exec(code["python"], {})
    before, after = tensors_in(onevision.folder), tensors_in(tmp_path / "merged")
    changed = {name.split(".")[0] for name in before if not before[name].bfloat16().equal(after[name])}
    assert changed == {"language_model", "multi_modal_projector"}
    for folder in ("merged", "run/checkpoint-3"):
        assert main(["chat", folder, "cat.jpg", "--prompt", "Who is it?", "--max-new-tokens", "2"]) == 0
