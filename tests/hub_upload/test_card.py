"""The model card, and what must never be published."""

import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from peft import get_peft_model
from transformers import Trainer, TrainingArguments

from polyvlm import ChatCollator, lora_config
from polyvlm.cli.main import main

from ..helpers import read_json, tensors_in
from .common import contents, export, names_in, snippet, stored_run, tune

pytestmark = pytest.mark.slow

SECRET = "hf_" + "Secret00" * 4
MARKUP = "x`` <script>alert(1) [a](b) {{ 7 * 7 }}\n---\nlicense: mit\n# ``` *y*"


def card_of(folder):
    return ModelCard.load(folder / "README.md")


def base_with_card(tiny, folder, **metadata):
    shutil.copytree(tiny.folder, folder)
    (folder / "README.md").write_text(f"---\n{json.dumps(metadata)}\n---\n# The base\n")
    return folder


def assert_private(out, tmp_path):
    for name, body in contents(out).items():
        assert SECRET.encode() not in body, name
        assert b"hunter2" not in body, name
        assert str(tmp_path.parent).encode() not in body, name


def test_an_adapter_for_a_hub_model_names_it_and_takes_its_licence(onevision, hub, tmp_path):
    licence = {"license": "other", "license_name": "research-only", "license_link": "LICENSE"}
    base = base_with_card(onevision, tmp_path / "base", base_model="org/grandparent", **licence)
    hub.add("org/base", contents(base) | {"LICENSE": b"Terms", "pytorch_model.bin": b"The same weights again"})
    model = onevision.load()
    model.name_or_path = "org/base"
    tune(model, lora_config(model, r=4), tmp_path / "adapter", save_embedding_layers=False)
    hub.add("me/adapter", contents(tmp_path / "adapter"))
    out = export("me/adapter", tmp_path / "out")
    assert card_of(out).data.to_dict() == licence | {
        "library_name": "transformers",
        "pipeline_tag": "image-text-to-text",
        "base_model": "org/base",
        "base_model_relation": "finetune",
        "tags": ["polyvlm", "llava_onevision"],
    }
    assert "- rank: `4`" in card_of(out).text
    assert (out / "LICENSE").read_text() == "Terms"
    assert not (out / "pytorch_model.bin").exists()
    assert not any(path.is_symlink() for path in out.iterdir())

    again = export(out, tmp_path / "again")
    assert card_of(again).data.to_dict() == card_of(out).data.to_dict()
    assert "- rank: `4`" in card_of(again).text


@pytest.mark.parametrize("readme", [None, "No metadata", "---\n: [\n---\n", "---\nlicense: {a: 1}\n---\n"])
def test_an_unknown_licence_and_a_local_base_are_left_out(onevision, readme, tmp_path):
    base = shutil.copytree(onevision.folder, tmp_path / "base")
    if readme:
        (base / "README.md").write_text(readme)
    model = onevision.load()
    tune(model, lora_config(model, r=2), tmp_path / "adapter")
    (tmp_path / "adapter/README.md").write_text("---\nlicense: mit\n---\n")
    out = export(tmp_path / "adapter", tmp_path / "out", base_model=base)
    assert card_of(out).data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}
    assert "No card of the base model was found" in card_of(out).text
    assert_private(out, tmp_path)


def test_a_run_of_the_train_command(onevision, tmp_path):
    base = base_with_card(onevision, tmp_path / "base", license="other", license_name=MARKUP)
    data = tmp_path / f"{MARKUP} {SECRET}.jsonl"
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    data.write_text(4 * (json.dumps({"messages": turns}) + "\n"))
    options = ["--max-steps", "2", "--accumulate", "1", "--lr", "0.0123", "--eval-split", "0.25"]
    assert main(["train", str(base), str(data), "--out", str(tmp_path / "run"), *options]) == 0
    out = export(tmp_path / "run", tmp_path / MARKUP)
    card, results = card_of(out), read_json(tmp_path / "run/training.json")["results"]
    for line in ("learning rate: `0.0123`", "training examples: `3`", f"eval loss: `{results['eval_loss']:.4g}`"):
        assert f"- {line}\n" in card.text
    assert names_in(out) == {*names_in(base), "task.json"}
    assert_private(out, tmp_path)

    assert (card.data.license, card.data.license_name) == ("other", " ".join(MARKUP.split()))
    html = MarkdownIt().render(card.text)
    assert html.count("&lt;script&gt;") == 4  # The title, the snippet, the file's name and the licence's.
    assert not any(tag in html for tag in ("<script", "<a ", "<em>", "<hr"))
    assert html.count("<h1>") == html.count("<pre>") == 1
    names = {}
    exec(next(line for line in snippet(out).splitlines() if line.startswith("name = ")), names)
    assert names["name"] == MARKUP


@pytest.mark.parametrize("with_lora", [True, False])
def test_the_folder_of_a_stock_trainer(onevision, with_lora, tmp_path):
    model = onevision.load()
    model = get_peft_model(model, lora_config(model, r=2)) if with_lora else model
    arguments = TrainingArguments(
        tmp_path / "run", max_steps=2, save_steps=1, logging_steps=1, learning_rate=0.0123, hub_token=SECRET
    )
    rows, collator = onevision.training_examples()[3:4], ChatCollator(onevision.processor)
    trainer = Trainer(model, arguments, collator, rows, processing_class=onevision.processor)
    trainer.train()
    (tmp_path / "run/checkpoint-10").mkdir()  # Cut short.
    with pytest.warns(UserWarning, match="checkpoint-2 is exported"):
        out = export(tmp_path / "run", tmp_path / "out", "base", check=True)
    for line in (
        "learning rate: `0.0123`",
        "schedule: `linear`",
        f"loss: `{trainer.state.log_history[1]['loss']:.4g}`",
    ):
        assert f"- {line}\n" in card_of(out).text
    assert names_in(out) == names_in(onevision.folder)
    (model.merge_and_unload() if with_lora else model).save_pretrained(tmp_path / "last")
    torch.testing.assert_close(tensors_in(out), tensors_in(tmp_path / "last"))
    assert_private(out, tmp_path)


@pytest.mark.parametrize("code", ["base", "bundled"])
def test_configs_lose_local_paths_and_tokens(onevision, code, tmp_path):
    source = shutil.copytree(onevision.folder, tmp_path / "source")
    (source / ".env").write_text(SECRET)
    config = read_json(source / "config.json") | {"_name_or_path": str(source), "token": SECRET, "note": "and/or"}
    config["mirror"] = "https://ann:hunter2@example.org/model?signature=hunter2"
    config["vision_config"] |= {"_name_or_path": "google/siglip", "tower": str(tmp_path / "tower")}
    (source / "config.json").write_text(json.dumps(config))
    tokenizer = read_json(source / "tokenizer_config.json") | {"special_tokens_map_file": str(tmp_path / "map.json")}
    (source / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    out = export(source, tmp_path / "out", code, check=True)
    assert_private(out, tmp_path)
    written = read_json(out / "config.json")
    assert written.keys() - {"auto_map"} == config.keys()
    assert (written["note"], written["vision_config"]["_name_or_path"]) == ("and/or", "google/siglip")


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("https://ann:hunter2@example.org/private/data.csv?key=a/hunter2#hunter2", "data.csv"),
        ("https://ann:hunter2@example.org", "example.org"),
        ("C:\\Users\\hunter2\\data.csv", "data.csv"),
    ],
)
def test_a_runs_data_and_settings_reveal_no_location(onevision, location, shown, tmp_path):
    settings = {"rank": 2, "metrics": ["exact"], "rewards": [f"{tmp_path}/rewards.py:short"], "later": "ann/hunter2"}
    run = stored_run(onevision, tmp_path / "run", settings, data={"path": location, "sha256": ""})
    out = export(run, tmp_path / "out")
    assert_private(out, tmp_path)
    assert card_of(out).data.eval_results[0].dataset_name == shown
    assert f"- data: `{shown}`" in card_of(out).text
    assert "`rewards.py:short`" in card_of(out).text
