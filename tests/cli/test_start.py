"""The command reads its arguments before it imports torch, and decodes with the compiled step by default."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from polyvlm.cli.main import app, main
from polyvlm.modeling.compiled.step import KernelSteps

from ..helpers import approximate_lines, read_lines
from ..modeling.compiled.common import with_adapter
from ..serving.common import client_of, command, serving, text

COMMANDS = [one.name or one.callback.__name__ for one in app.registered_commands]
SCRIPT = [str(Path(sys.executable).with_name("polyvlm"))]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ([*SCRIPT, "--help"], "Run and fine-tune"),
        ([*SCRIPT, "train", "--bach-size", "2"], "No such option"),
        *(pytest.param([*SCRIPT, name, "--help"], "Usage", marks=pytest.mark.slow) for name in COMMANDS),
    ],
)
def test_help_and_a_mistyped_flag_import_nothing_large(arguments, shown):
    result = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert shown in result.stdout + result.stderr
    assert imported & {"typer", "torch", "transformers", "numpy"} == {"typer"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "sys.argv = ['polyvlm']; import polyvlm",
        "sys.argv[1:] = ['--help']; import polyvlm_command; polyvlm_command.main(); from polyvlm import evaluate",
    ],
)
def test_importing_registers_the_families(minicpm, start):
    """Within the command a file with rewards may import polyvlm, and then gets all of it."""
    config = f"transformers.AutoConfig.from_pretrained({str(minicpm.folder)!r})"
    code = f"import sys, transformers; {start}; print({config}.__module__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1].startswith("polyvlm.")


@pytest.mark.usefixtures("table", "needs_compiler")
@pytest.mark.parametrize(
    "arguments", ["chat 0.png --prompt Why?", "predict t.csv --out p.jsonl", "eval t.csv --out e --metric exact"]
)
def test_compiling_is_the_default_and_changes_no_result(minicpm, arguments, capsys):
    name, *rest = arguments.split()
    results = []
    for flags in (["--no-compile"], []):
        flags += ["--max-new-tokens", "4", "--temperature=0" if name == "chat" else "--overwrite"]
        with mock.patch.object(KernelSteps, "_show", autospec=True, side_effect=KernelSteps._show) as steps:
            assert main([name, str(minicpm.folder), *rest, *flags]) == 0
        assert steps.called == ("--no-compile" not in flags)
        results.append(
            [capsys.readouterr().out, *map(read_lines if results else approximate_lines, Path().rglob("*.jsonl"))]
        )
    assert results[0] == results[1]


@pytest.mark.usefixtures("table", "needs_compiler")
def test_predictions_resume_with_and_without_the_default(minicpm, capsys):
    command = ["predict", str(minicpm.folder), "t.csv", "--out", "p.jsonl", "--max-new-tokens=2", "--quantize=8bit"]
    assert main([*command, "--no-compile"]) == main(command) == 0
    assert "has 5 of the 5 predictions already" in capsys.readouterr().out
    assert main([*command, "--compile"]) == 1  # Its head would be in 8 bits.


@pytest.mark.slow
def test_serve_takes_compile(minicpm, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-g++")
    with command(minicpm.folder, "--compile") as (url, process):
        assert any("decodes without compiling" in line for line in process.stderr)
        assert isinstance(text(client_of(url), "Hi"), str)


@pytest.mark.usefixtures("needs_compiler")
def test_a_served_adapter_and_its_base_decode_compiled(minicpm, tmp_path):
    with_adapter(minicpm.load()).save_pretrained(tmp_path)
    replies = []
    for compile in (False, True):
        with serving(tmp_path, compile) as client:
            for name in ("tiny", "base"):
                with mock.patch.object(KernelSteps, "_show", autospec=True, side_effect=KernelSteps._show) as steps:
                    replies.append(text(client, "Hi", model=name))
                assert steps.called == compile
    assert replies[:2] == replies[2:] != replies[:1] * 2
