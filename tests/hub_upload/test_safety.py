"""OUT appears whole or not at all, the source stays as it is, and a wrong export does not pass its check."""

import errno
import multiprocessing
import os
import resource
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from polyvlm import InputError, lora_config
from polyvlm.cli.main import main
from polyvlm.hub_upload import lora, tensors
from polyvlm.hub_upload.manifest import MANIFEST

from ..helpers import read_json
from .common import contents, export, stored_run, tune


@pytest.fixture
def source(onevision, tmp_path):
    return shutil.copytree(onevision.folder, tmp_path / "source")


@pytest.fixture
def adapter(minicpm, tmp_path):
    model = minicpm.load()
    tune(model, lora_config(model, r=2), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.slow
def test_the_command_checks_its_export_in_a_new_process(adapter, hub, tmp_path, capsys):
    assert main(["export", str(adapter), str(tmp_path / "out"), "--dtype", "bfloat16", "--push", "me/model"]) == 0
    printed = capsys.readouterr().out
    assert "logits match" in printed
    assert f"{hub.url}/me/model" in printed
    assert (hub.files["me/model"], hub.private["me/model"]) == (contents(tmp_path / "out"), True)

    assert main(["export", str(adapter), str(tmp_path / "out"), "--no-check"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "--overwrite" in line
    assert main(["export", str(adapter), str(tmp_path / "out"), "--no-check", "--overwrite", "--code", "base"]) == 0
    assert "logits" not in capsys.readouterr().out
    assert "auto_map" not in read_json(tmp_path / "out/config.json")
    assert not list((tmp_path / "out").glob("*.py"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_the_check_catches_a_wrong_merge(adapter, dtype, tmp_path, monkeypatch):
    scaling = lora.Adapter._scaling
    monkeypatch.setattr(lora.Adapter, "_scaling", lambda *args, **kwargs: 0.9 * scaling(*args, **kwargs))
    with pytest.raises(RuntimeError, match="logits differ"):
        export(adapter, tmp_path / "out", dtype=dtype, check=True)
    assert os.listdir(tmp_path) == ["adapter"]


@pytest.mark.slow
def test_the_check_narrows_to_the_memory_that_is_free(adapter, minicpm, tmp_path, monkeypatch):
    free = SimpleNamespace(available=3 * minicpm.model.num_parameters())
    monkeypatch.setattr(psutil, "virtual_memory", lambda: free)
    export(adapter, tmp_path / "narrow", check=True)
    free.available //= 2
    with pytest.raises(InputError, match="--no-check"):
        export(adapter, tmp_path / "out", check=True)
    assert sorted(os.listdir(tmp_path)) == ["adapter", "narrow"]


def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("has_out", [False, True])
def test_a_full_disk_changes_nothing(source, has_out, tmp_path):
    if has_out:
        export(source, tmp_path / "out", "base")
    before, names = contents(tmp_path), set(os.listdir(tmp_path))

    def fill():
        # Writing beyond this limit fails as it does on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, [(source / "model.safetensors").stat().st_size // 2] * 2)
        with pytest.raises(OSError, match="too large"):
            export(source, tmp_path / "out", overwrite=True)

    assert in_child(fill) == 0
    assert (contents(tmp_path), set(os.listdir(tmp_path))) == (before, names)


def test_a_disk_with_too_little_room_is_noticed_first(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match="needs"):
        export(source, tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]


def test_a_kill_leaves_no_out_and_the_next_export_clears_up(source, tmp_path):
    before = contents(source)

    def die_among_the_tensors():
        read, calls = tensors.LazyTensor.rounded, iter(range(10))
        tensors.LazyTensor.rounded = lambda *args: (
            read(*args) if next(calls) < 9 else os.kill(os.getpid(), signal.SIGKILL)
        )
        export(source, tmp_path / "out")

    assert in_child(die_among_the_tensors) == -signal.SIGKILL
    assert list(tmp_path.glob(".*/draft/model.safetensors"))
    assert not (tmp_path / "out").exists()
    assert contents(source) == before
    export(source, tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]


def test_a_second_export_to_the_same_place_waits_its_turn(source, tmp_path):
    def interfere(step):
        with pytest.raises(InputError, match="another export"):
            export(source, tmp_path / "out")

    assert (export(source, tmp_path / "out", progress=interfere) / "model.safetensors").exists()


def test_what_out_may_be(source, tmp_path):
    (tmp_path / "file").write_text("Mine")
    before = contents(tmp_path)
    for out, message in (
        (source, "must not replace"),
        (tmp_path, "must not replace"),
        (tmp_path / "file", "not a folder"),
    ):
        with pytest.raises(InputError, match=message):
            export(source, out, overwrite=True)
    assert contents(tmp_path) == before
    (tmp_path / "empty").mkdir()
    expected = contents(export(source, tmp_path / "empty")).keys()
    for name in ("first", "second"):
        assert contents(export(source, source / name)).keys() == expected


def test_only_a_models_files_are_exported(source, tmp_path):
    expected = contents(export(source, tmp_path / "clean", "base")).keys()
    others = ["customers.csv", "scores/report.html", "tokenizer_notes.md", "LICENSE_PLATES.csv", "train.py"]
    for name in (*others, "assets/scan.png", "my_config.json", "model-old.safetensors", "v1/config.json"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("Mine")
    lines = []
    assert contents(export(source, tmp_path / "out", "base", progress=lines.append)).keys() == expected
    assert any(line.startswith("Left out:") and "customers.csv" in line for line in lines)
    assert b"Mine" not in contents(export(source, tmp_path / "bundled")).values()


@pytest.mark.parametrize("has_manifest", [True, False], ids=["this release", "an earlier release"])
def test_overwriting_keeps_what_the_user_added_or_edited(source, has_manifest, tmp_path):
    expected = contents(export(source, tmp_path / "clean/out", "base"))
    out = export(source, tmp_path / "out")
    mine = {"notes.txt": b"Mine", "scores/report.html": b"Mine", "app.py": b"Mine", "LICENSE": b"Mine"}
    mine["README.md"] = (out / "README.md").read_bytes() + b"More"
    for name, body in mine.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(body)
    if not has_manifest:
        (out / MANIFEST).unlink()
    for _ in range(2):
        with pytest.warns(UserWarning, match="README.md is kept"):
            assert contents(export(source, out, "base", overwrite=True)) == expected | mine


@pytest.mark.slow
def test_overwriting_replaces_no_other_model_and_no_input(onevision, source, tmp_path):
    earlier = export(source, tmp_path / "earlier", "base")
    for name in ("data", "notes", "linked"):
        (tmp_path / name).mkdir()
    (tmp_path / "data/train.csv").write_text("Mine")
    (tmp_path / "notes/README.md").write_text("Mine")
    (tmp_path / "link").symlink_to(tmp_path / "data")
    for file in earlier.iterdir():
        (tmp_path / "linked" / file.name).symlink_to(file)
    run = stored_run(onevision, tmp_path / "run", data={"path": str(tmp_path / "data/train.csv"), "sha256": ""})
    further = stored_run(onevision, tmp_path / "further", base_model=str(earlier))
    before = contents(tmp_path)
    for model, out, message in (
        (run, "data", "must not replace"),
        (run, "link", "must not replace"),
        (further, "earlier", "must not replace"),
        (tmp_path / "linked", "earlier", "must not replace"),
        (run, "source", "no export wrote"),
        (source, "run", "no export wrote"),
        (source, "notes", "README.md, which no export wrote"),
    ):
        with pytest.raises(InputError, match=message):
            export(model, tmp_path / out, "base", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_file_that_is_in_use_leaves_the_earlier_export_whole(source, tmp_path, monkeypatch):
    """Windows renames no file that a program has open, replaces none by renaming, and has no `is_mount` in 3.11."""
    rename = Path.rename

    def rename_as_on_windows(path, target):
        if os.path.lexists(target) or path in in_use:
            raise PermissionError(errno.EACCES, "The process cannot access the file")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_as_on_windows)
    monkeypatch.delattr(Path, "is_mount")
    in_use = [tmp_path / "out/model.safetensors"]
    (tmp_path / "out").mkdir()
    before = contents(export(source, tmp_path / "out"))
    with pytest.raises(OSError, match="cannot access"):
        export(source, tmp_path / "out", "base", overwrite=True)
    assert contents(tmp_path / "out") == before
    in_use.clear()
    assert not list(export(source, tmp_path / "out", "base", overwrite=True).glob("*.py"))


def drop_a_tensor(folder):
    save_file(dict(list(load_file(folder / "model.safetensors").items())[1:]), folder / "fewer")
    (folder / "fewer").replace(folder / "model.safetensors")


ERRORS = {
    "no folder": shutil.rmtree,
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "a text-only deepseek_v4": lambda folder: (folder / "config.json").write_text('{"model_type": "deepseek_v4"}'),
    "another format": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "damaged": lambda folder: os.truncate(folder / "model.safetensors", 20000),
    "lacks 1 weights": drop_a_tensor,
    "no tokenizer.*--base-model": lambda folder: [file.unlink() for file in folder.glob("tokenizer*")],
    "processor.*does not load": lambda folder: (folder / "processor_config.json").unlink(),
}


@pytest.mark.parametrize("message", ERRORS)
def test_a_bad_source_is_refused(source, message, tmp_path):
    ERRORS[message](source)
    with pytest.raises(InputError, match=message):
        export(source, tmp_path / "out")
    assert set(os.listdir(tmp_path)) <= {"source"}


def test_bad_arguments_are_refused(source, minicpm, tmp_path):
    for options in ({"code": "flat"}, {"dtype": "int8"}, {"code": "base", "base_model": minicpm.folder}):
        with pytest.raises(InputError, match=r"Choose|of type minicpmv"):
            export(source, tmp_path / "out", **options)
    with pytest.raises(InputError, match="could not be fetched"):
        export("nobody/nothing", tmp_path / "out")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_model(source, tmp_path):
    """One shard of 256 MB, in tensors of 4 MB."""
    skipped = {f"talker.{number}": torch.zeros(2**20) for number in range(64)}
    save_file(load_file(source / "model.safetensors") | skipped, source / "large")
    (source / "large").replace(source / "model.safetensors")
    del skipped

    def measure():
        export(source, tmp_path / "out", "base", progress=lambda step: peaks.append(peak()))
        assert peak() - peaks[0] < 64 * 1024

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    peaks = []
    assert in_child(measure) == 0
