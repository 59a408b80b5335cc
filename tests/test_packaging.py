"""The wheel, and the demo on pretrained weights outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from huggingface_hub import ModelCard
from PIL import Image

from .helpers import ROOT

SUBPACKAGES = ("cli", "configs", "hub_upload", "modeling", "processors", "training")


def run(*command, cwd, **environment):
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the sources, so that building leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("api", *SUBPACKAGES):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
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
        f"polyvlm/{path.relative_to(ROOT).as_posix()}" for name in SUBPACKAGES for path in (ROOT / name).rglob("*.py")
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.mark.demo
@pytest.mark.parametrize(("origin", "steps"), [("wheel", 100), ("git", 2)])
def test_the_demo_runs_from_an_installed_copy(origin, steps, source, wheel, tmp_path):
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
    digits = 100 if steps > 2 else 4
    output = run(command, "demo", "--out", "out", "--steps", str(steps), "--test-digits", str(digits), **installed)
    before, after = map(float, re.findall(r"Accuracy \w+ training: ([\d.]+)%", output))
    assert "logits match" in output
    card = ModelCard.load(tmp_path / "out/README.md")
    assert len(card.data.base_model) == 2
    assert f"eval accuracy: `{after / 100:.4g}`" in card.text
    assert Image.open(tmp_path / "out/samples.png").width > 500
    answer = run(
        command,
        "chat",
        "out",
        "out/digit.png",
        "--prompt",
        "Which digit is this?",
        "--max-new-tokens",
        "4",
        **installed,
    )
    assert answer.strip()
    if steps > 2:
        assert before <= 15 < 30 <= after  # Guessing gives 10%.
        assert re.fullmatch(r"\d\n", answer)
