import base64
import io
import json
import re
import shutil
from collections import Counter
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
    assert str(Path.cwd()) not in Path("out/report.html").read_text()
    assert not any(tag in ("script", "b") or "onload" in attributes for tag, attributes in page.tags)
    assert [source[:15] for source in page.sources("img")] == ["data:image/jpeg"] * 7
    [audio] = page.sources("audio")
    assert len(polyvlm.load_audio(io.BytesIO(base64.b64decode(audio.split(",")[1])))) == 8000


def rescore(model, lines, *options):
    """Evaluate as if the model had given the replies in `lines`."""
    if not Path("out").exists():
        assert evaluate(model, *options) == 0
    kept = ("index", "media", "checksum", "config")
    stored = ({key: line[key] for key in kept} for line in read_lines("out/predictions.jsonl"))
    changed = (old | {"finish_reason": "stop"} | new for old, new in zip(stored, lines, strict=True))
    Path("out/predictions.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in changed))
    assert evaluate(model, *options) == 0
    return read_json("out/scores.json")


def test_each_field_and_what_passes_without_review(minicpm, table, capsys):
    table.write_text("image,shop,<b>\n" + "".join(f"{n}.png,{'Ace' if n < 3 else 'Bo'},{n or ''}\n" for n in range(5)))
    replies = [("Ace", None), ("Ace", "1"), ("ACE", "<i>"), ("Bo", "<i>"), ("Bo", "4")]
    confidences = [(0.9, 0.99), (0.95, 0.6125), (0.61, 0.2), (0.8, 0.3)]
    lines = [{"prediction": json.dumps({"shop": shop, "<b>": number})} for shop, number in replies]
    for line, (shop, number) in zip(lines, confidences, strict=False):
        line |= {"confidence": shop * number, "field_confidence": {"shop": shop, "<b>": number}}
    scores = rescore(minicpm.folder, lines, "--fields", "shop,<b>", "--review-below", "0.25")
    assert (scores["json_fields"], scores["fields"]) == (0.7, {"shop": 0.8, "<b>": 0.6})
    assert (scores["constant"]["json_fields"], scores["constant"]["fields"]) == (0.4, {"shop": 0.6, "<b>": 0.2})
    rows, fields = scores["review"]["rows"], scores["review"]["fields"]
    assert (rows["auroc"], rows["lowest"]["threshold"], rows["lowest"]["share"]) == (1, 0.58, 0.4)
    assert (fields["lowest"]["threshold"], fields["checked"]["passed"], fields["checked"]["accuracy"]) == (
        0.612,
        7,
        5 / 7,
    )

    printed, page = capsys.readouterr().out, Page("out/report.html")
    for text in (printed, " ".join(page.texts)):
        assert re.search(r"<b> +60.0% +20.0%", text)
        assert "give --review-below 0.612 to predict. Then 5 of 10 fields pass (50%), and 100.0%" in text
        assert "Fields that are cut off or have no confidence, and so never pass: 2." in text
    marked = [text.partition(",")[0] for text in page.texts if "(wrong)" in text]
    assert marked == ["shop (wrong)", "<b> (wrong)", "<b> (wrong)"]
    assert Counter(tag for tag, _ in page.tags if tag in ("svg", "b", "i")) == {"svg": 2}
    assert "higher is better" in page.texts

    assert rescore(minicpm.folder, lines, "--fields", "shop,<b>", "--normalize")["fields"] == {"shop": 1, "<b>": 0.6}


def test_what_passes_is_what_predict_leaves_unmarked(minicpm):
    lines = [{"prediction": "no", "confidence": value} for value in (0.7, 0.69999, 0.9, 0.9)] + [{"prediction": "no"}]
    lines[3]["finish_reason"] = "length"
    checked = rescore(minicpm.folder, lines, "--review-below", "0.7")["review"]["rows"]["checked"]
    shutil.copy("out/predictions.jsonl", "marked.jsonl")
    predict = ["predict", str(minicpm.folder), "t.csv", "--out", "marked.jsonl", "--max-new-tokens", "6"]
    assert main([*predict, "--review-below", "0.7"]) == 0
    assert [line["index"] for line in read_lines("marked.jsonl") if not line["needs_review"]] == [0, 2]
    assert (checked["passed"], checked["accuracy"]) == (2, 1)


def test_a_classifier_that_always_gives_one_class(minicpm, table, capsys):
    table.write_text(table.read_text().replace("answer", "label"))
    scores = rescore(minicpm.folder, [{"prediction": "No."}] * 5)
    assert (scores["exact"], scores["f1"]) == (scores["constant"]["exact"], scores["constant"]["f1"]) == (0.6, 0.375)
    assert scores["confusion"] == {"no": {"no": 3}, "yes": {"no": 2}}
    assert scores["classes"]["yes"] == {"examples": 2, "precision": None, "recall": 0, "f1": 0}
    printed = capsys.readouterr().out
    assert (
        'Always answering "no" scores exact 0.6000 and f1 0.3750.\nBy exact and f1, the model is no better' in printed
    )
    assert re.search(r"no +yes\n +no +3 +0\n +yes +2 +0\n", printed)
    assert ("review" not in scores, "No complete reply has a confidence" in printed) == (True, True)


def test_many_classes_are_listed_worst_first(minicpm, capsys):
    options = ["--choices", ",".join([*(f"class {number}" for number in range(50)), "no", "yes"])]
    rescore(minicpm.folder, [{"prediction": text} for text in ("no", "class 7", "no", "what", "no")], *options)
    for text in (capsys.readouterr().out.rpartition("Always")[2], " ".join(Page("out/report.html").texts)):
        assert re.search(r"F1\s+yes +2 +- +0.0% +0.0%\s+no +3 +100.0%", text)
        assert re.search(r"yes +class 7 +1\s+yes +\(no class\) +1\s", text)
        assert "which the macro F1 leaves out: 50." in text
