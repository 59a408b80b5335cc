"""`predict` and `eval` replace only their own files, reuse only current predictions, and leak no credentials."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

import polyvlm
from polyvlm.cli.main import main
from polyvlm.data.checks import media_checksum
from polyvlm.inference.run import PredictionRun

from ..helpers import read_json, read_lines
from ..serving.test_access import pictures

pytestmark = pytest.mark.usefixtures("table")


def predict(model, *options, data="t.csv", out="p.jsonl"):
    return main(["predict", str(model), data, "--out", out, "--max-new-tokens", "2", *options])


def evaluate(model, *options, data="t.csv", out="out"):
    return main(["eval", str(model), data, "--out", out, "--metric", "exact", "--max-new-tokens", "2", *options])


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_an_input_is_never_replaced(minicpm, link, capsys):
    Path("d.jsonl").write_text(content := '{"index": 0, "error": "none", "prompt": "a", "response": "b"}\n')
    if link:
        link("d.jsonl", "predictions.jsonl")
        assert evaluate(minicpm.folder, "--overwrite", data="d.jsonl", out=".") == 1
    assert predict(minicpm.folder, "--overwrite", data="d.jsonl", out="predictions.jsonl" if link else "d.jsonl") == 1
    assert "is an input" in capsys.readouterr().err
    assert Path("d.jsonl").read_text() == content


@pytest.mark.parametrize("name", ["scores.json", "report.html", "predictions.jsonl", "base-predictions.jsonl"])
def test_eval_replaces_no_file_of_the_users(minicpm, name):
    assert evaluate(minicpm.folder) == 0
    Path("out", name).write_text('{"mine": 1}')
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    assert evaluate(minicpm.folder) == evaluate(minicpm.folder, "--overwrite") == 1
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_predict_replaces_no_results_of_eval(minicpm):
    assert evaluate(minicpm.folder) == 0
    assert predict(minicpm.folder, "--overwrite", out="out/predictions.jsonl") == 1
    assert "scores" in read_lines("out/predictions.jsonl")[0]


@pytest.mark.parametrize("out", ["p.XLS", "p.tsv", "p.json", "p"])
def test_an_unknown_extension_is_refused(minicpm, out, capsys):
    assert (predict(minicpm.folder, out=out), Path(out).exists()) == (1, False)
    assert ".csv, .xlsx, .parquet or .jsonl" in capsys.readouterr().err


def test_one_lock_holds_from_the_first_prediction_to_the_scores(minicpm, monkeypatch, capsys):
    write, others = PredictionRun.write, []

    def write_and_start_another(*arguments):
        file = write(*arguments)
        others.append(evaluate(minicpm.folder, "--overwrite"))
        return file

    monkeypatch.setattr(PredictionRun, "write", write_and_start_another)
    assert (evaluate(minicpm.folder, "--base", str(minicpm.folder)), others) == (0, [1, 1])
    assert capsys.readouterr().err.count("another run is writing to out.") == 2


@pytest.mark.parametrize("name", ["config.json", "chat_template.jinja", "preprocessor_config.json", "task.json"])
def test_predictions_are_not_reused_after_a_file_of_the_model_has_changed(minicpm, name, capsys):
    model = Path(shutil.copytree(minicpm.folder, "model"))
    assert predict(model) == 0
    (model / name).write_text('{"system": "Hi"}' if name == "task.json" else (model / name).read_text() + " ")
    assert predict(model) == 1
    assert "is for another model" in capsys.readouterr().err


def test_predictions_of_the_first_format_resume_unless_a_config_is_newer(minicpm):
    """Their lines have no `config`, and this is their checksum."""
    model = Path(shutil.copytree(minicpm.folder, "model")).resolve()
    weights = (model / "model.safetensors").stat()
    identity = [str(model), [weights.st_size, weights.st_mtime_ns]]
    settings = [identity, "auto", None, None, {}, {"max_new_tokens": 2, "do_sample": False}]
    example = polyvlm.read_dataset("t.csv")[0]
    text = json.dumps([settings, [example["messages"][:-1], None, None], media_checksum(example)], sort_keys=True)
    line = {"index": 0, "prediction": "kept", "finish_reason": "stop", "media": []}
    stored = json.dumps(line | {"checksum": hashlib.sha256(text.encode()).hexdigest()[:16]}) + "\n"
    Path("p.jsonl").write_text(stored)
    assert predict(model) == 0
    assert (Path("p.jsonl").read_text().startswith(stored), len(read_lines("p.jsonl"))) == (True, 5)
    os.utime(model / "config.json", ns=(0, Path("p.jsonl").stat().st_mtime_ns + 10**9))
    Path("p.jsonl").write_text(stored)
    assert predict(model) == 1


def test_no_result_holds_a_urls_credentials(minicpm, table, capsys):
    with pictures() as (host, _):
        urls = [f"http://{host}/a.png?token=s3cret", f"http://me:s3cret@{host}/b.png", f"http://{host}/to/?sig=s3cret"]
        table.write_text("image,question,answer\n" + "".join(f"{url},So?,yes\n" for url in urls))
        evaluate(minicpm.folder)
    written = [path.read_text() for path in Path("out").iterdir()]
    assert (len(written), read_json("out/scores.json")["examples"] > 0) == (3, True)
    assert "s3cret" not in "".join([*written, *capsys.readouterr()])


def test_a_command_shows_what_it_took_its_input_to_mean(minicpm, table, capsys):
    table.write_text("question,article,answer\nWho won?,Leeds beat York.,Leeds\n")
    assert evaluate(minicpm.folder, "--system", "Be brief.", "--choices", "?", "--metric", "choice") == 0
    output = capsys.readouterr()
    assert 'Task: system "Be brief."; choices ["?"].' in output.err
    assert all(text in output.err for text in ("article", "    Be brief.<|im_end|>", "    Who won?<|im_end|>"))
    assert "Leeds" not in output.err
    table.write_text("question,A,B,answer\nWho won?,Leeds,York,A\n")
    assert evaluate(minicpm.folder, "--choices", "?", "--metric", "choice", out="lettered") == 0
    assert read_json("lettered/scores.json")["no_choice"] == 1
    assert "1 replies of" in capsys.readouterr().out
