"""The wheel, and the demo on pretrained weights outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas
import pytest
import sklearn
from huggingface_hub import ModelCard

from polyvlm.utils.defaults import DEFAULT_MODEL

from .helpers import ROOT, read_json

SUBPACKAGES = "cli configs data evaluation hub_upload inference loading modeling processors serving training utils"


def run(*command, cwd, **environment):
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the sources, so that building leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("api", *SUBPACKAGES.split()):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("polyvlm_command.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_file(wheel):
    expected = {f"polyvlm/{path.name}" for path in (ROOT / "api").iterdir() if path.is_file()}
    expected |= {
        f"polyvlm/{path.relative_to(ROOT).as_posix()}"
        for name in SUBPACKAGES.split()
        for path in (ROOT / name).rglob("*.py")
    }
    others = ("evaluation/report.html.jinja", "modeling/compiled/step.cpp", "modeling/compiled/matmul.h")
    expected |= {f"polyvlm/serving/static/{path.name}" for path in (ROOT / "serving/static").iterdir()}
    expected |= {"polyvlm_command.py", *(f"polyvlm/{name}" for name in others)}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.mark.demo
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_readmes_command_and_the_demo_run_from_an_installed_copy(origin, source, wheel, tmp_path):
    requirement = wheel
    if origin == "git":
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Sources")):
            run("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement, cwd=tmp_path)
    installed = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert run(sys.executable, "-c", "import polyvlm.cli; print(polyvlm.cli.__file__)", **installed).startswith(
        str(site)
    )

    command = site / "bin/polyvlm"
    if origin == "git":
        readme = (ROOT / "README.md").read_text().replace("\\\n", "")
        [question] = re.findall(r"polyvlm chat +(\S*/sklearn/.*)", readme)
        file, *options = shlex.split(question)
        photo = Path(sklearn.__file__).parent / file.partition("/sklearn/")[2]
        assert "orange" in run(command, "chat", photo, *options, **installed).lower()
        return

    demo = [command, "demo", "--out", "out", "--steps", "10", "--receipts", "24"]
    with subprocess.Popen(
        demo, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, stdout=subprocess.PIPE
    ) as first:
        next(line for line in first.stdout if line.startswith(b"step  3/10"))
        first.kill()
    output, out = run(*demo, **installed), tmp_path / "out"
    assert ("Resuming from" in output, "logits match" in output) == (True, True)
    scores = read_json(out / "scores/scores.json")
    assert scores["json_fields"] > max(scores["base"]["json_fields"], scores["constant"]["json_fields"])
    card = ModelCard.load(out / "README.md")
    assert (card.data.base_model, card.data.license) == (DEFAULT_MODEL, "apache-2.0")
    assert not list(out.glob(".*"))

    run(command, "predict", "out", "out/new.csv", "--out", "again.xlsx", **installed)
    tuned, shipped = (pandas.read_excel(path, dtype=str) for path in (out / "filled.xlsx", tmp_path / "again.xlsx"))
    assert (tuned.filter(like="predicted_").shape, "needs_review" in tuned) == ((4, 4), True)
    # The adapter runs in bfloat16 and the export does not, so rounding may decide a value between two near equals.
    is_sure = tuned.filter(like="confidence_").astype(float).to_numpy() > 0.6
    expected, actual = (table.filter(like="predicted_").fillna("").to_numpy()[is_sure] for table in (tuned, shipped))
    assert is_sure.any()
    assert list(actual) == list(expected)
