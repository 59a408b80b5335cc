import base64
import io
from html.parser import HTMLParser
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from peft import get_peft_model

import polyvlm
from polyvlm.cli.main import main

from ..helpers import read_json, read_lines, write_video

pytestmark = pytest.mark.usefixtures("table")


def evaluate(model, *options, out="out"):
    return main(["eval", str(model), "t.csv", "--out", out, "--max-new-tokens", "6", *options])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_bytes().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    def sources(self, name):
        return [attributes["src"] for tag, attributes in self.tags if tag == name]


def test_an_adapter_beside_its_base(minicpm):
    torch.manual_seed(0)
    model = minicpm.load()
    get_peft_model(model, polyvlm.lora_config(model, init_lora_weights=False, lora_alpha=99)).save_pretrained("adapter")
    assert evaluate("adapter", "--metric", "CER,exact") == evaluate(minicpm.folder, "--metric", "cer", out="base") == 0
    scores, lines = read_json("out/scores.json"), read_lines("out/predictions.jsonl")
    replies, references = ([line[key] for line in lines] for key in ("prediction", "references"))
    assert references == [["no"], ["yes"], ["no"], ["yes"], ["no"]]
    assert polyvlm.evaluate(replies, references, ["cer", "exact"]).items() <= scores.items()
    assert scores["base"]["cer"] == read_json("base/scores.json")["cer"] != scores["cer"]
    low, high = scores["interval"]["cer"]
    assert low <= scores["difference"]["cer"] == scores["cer"] - scores["base"]["cer"] <= high

    page = Page("out/report.html")
    order = [int(text.split()[1]) for text in page.texts if text.startswith("index ")]
    rates = [lines[index]["scores"]["cer"] for index in order]
    assert (len(order), len(page.sources("img"))) == (5, 5)
    assert rates == sorted(rates, reverse=True) != sorted(rates)
    base_replies = [line["prediction"] for line in read_lines("out/base-predictions.jsonl")]
    assert {text.strip() for text in replies + base_replies} <= set(page.texts)


def test_scoring_again_needs_no_model(minicpm, table, monkeypatch):
    assert evaluate(minicpm.folder, "--metric", "exact", "--choices", "yes") == 0
    assert read_json("out/scores.json")["exact"] == 0.4
    monkeypatch.delattr("polyvlm.inference.run.load_model")
    table.write_text(table.read_text().replace("0?,no", "0?,yes"))
    assert evaluate(minicpm.folder, "--metric", "anls", "--choices", "yes") == 0
    assert read_json("out/scores.json")["anls"] == 0.6


def test_bad_examples_are_named_and_left_out(minicpm, table, capsys):
    assert evaluate(minicpm.folder, "--metric", "json_fields") == 1
    assert "row 2: its reference 'no' is not JSON" in capsys.readouterr().err
    assert not Path("out").exists()
    table.write_text(table.read_text() + "gone.png,So?,yes\n0.png,So?,\n")
    assert evaluate(minicpm.folder, "--metric", "exact", "--choices", "yes") == 1
    assert {"exact": 0.4, "examples": 5, "errors": 2}.items() <= read_json("out/scores.json").items()
    assert "row 8: its reply is empty" in capsys.readouterr().err


def test_the_report_holds_all_media_and_keeps_data_as_text(checkpoints, table):
    markup = "<script>alert(1)</script>{{7*7}}"
    write_video("clip.mp4", 12, 6)
    with av.open("tone.wav", "w") as container:
        frame = av.AudioFrame.from_ndarray(np.ones((1, 8000), np.int16), layout="mono")
        frame.sample_rate = 16000
        container.mux(container.add_stream("pcm_s16le", rate=16000, layout="mono").encode(frame))
    Path("0.png").rename(name := "x' onload='a<b>.png")
    table.write_text(f"file,question,answer\n{name},{markup},{markup}\nclip.mp4,So?,a\ntone.wav,So?,b\n")
    options = ["--metric", "wer", "--choices", markup, "--max-new-tokens", "50"]
    assert evaluate(checkpoints("qwen2.5-omni").folder, *options) == 0
    page = Page("out/report.html")
    assert page.texts.count(markup) == 5
    assert not any(tag in ("script", "b") or "onload" in attributes for tag, attributes in page.tags)
    assert [source[:15] for source in page.sources("img")] == ["data:image/jpeg"] * 7
    [audio] = page.sources("audio")
    assert len(polyvlm.load_audio(io.BytesIO(base64.b64decode(audio.split(",")[1])))) == 8000
