"""The tutorial's scripts and commands, as they stand on its page, on the released SmolVLM."""

import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
from huggingface_hub import ModelCard

from polyvlm.cli.main import main

from .helpers import ROOT, read_json, read_lines


@pytest.mark.demo
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    for introduction, language, code in re.findall(r"([^\n]*)\n\n```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, {})
        elif language == "sh":
            assert main(shlex.split(code.replace("\\\n", ""))[1:]) == 0
        elif language != "text":
            Path(re.search(r" as `(.+?)`", introduction)[1]).write_text(code)

    scores = read_json("scores/scores.json")
    assert scores["examples"] == 20
    assert scores["interval"]["json_fields"][0] > 0
    predictions = [line["prediction"] for line in read_lines("predictions.jsonl")]
    for file in ("scores/predictions.jsonl", "shipped.jsonl"):
        assert [line["prediction"] for line in read_lines(file)] == predictions
    for prediction in predictions:
        jsonschema.validate(json.loads(prediction), read_json("receipt.json"))
    [result] = ModelCard.load("receipt-reader/README.md").data.eval_results
    assert result.metric_value == read_json("tuned/training.json")["results"]["eval_json_fields"]
