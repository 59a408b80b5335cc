"""`polyvlm train`: its options, its checks and what it leaves."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DeepseekV4Config

from polyvlm import Chat, ChatCollator, read_dataset
from polyvlm.cli.main import main
from polyvlm.training.settings import Settings

from ..helpers import read_json, tensors_in, write_video
from .runs import assert_same_weights, chat, contents, train, write_examples

pytestmark = pytest.mark.usefixtures("examples")


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("polyvlm.training.run.load_model", lambda *_: pytest.fail("weights were loaded"))


def loss(folder, processor):
    with torch.no_grad():
        batch = ChatCollator(processor)(read_dataset("examples.jsonl"))
        return AutoModelForCausalLM.from_pretrained(folder)(**batch).loss.item()


def test_a_run_and_what_it_leaves(minicpm, tmp_path, monkeypatch, capsys):
    options = "--max-steps 3 --keep 2 --eval-data examples.jsonl --batch-size 7 --accumulate 1"
    assert train(os.path.relpath(minicpm.folder), "a/out", options) == 0
    out, printed = tmp_path / "a/out", capsys.readouterr().out
    record = read_json(out / "training.json")
    before, after = loss(minicpm.folder, minicpm.processor), loss(out, minicpm.processor)
    assert after < before
    results = {"steps": 3, "epochs": 3, "first_loss": before, "first_eval_loss": before, "eval_loss": after}
    assert record["results"] == pytest.approx(record["results"] | results, abs=1e-4)
    assert (record["format"], record["base_model"]) == (1, str(minicpm.folder))
    assert record["rows"] == {"training": 7, "evaluation": 7, "skipped": 0}
    assert record["trainable_parameters"] == sum(weight.numel() for weight in tensors_in(out).values())
    assert f"step 3/3  loss {record['results']['loss']:.4f}" in printed
    assert (0x1F, 0x77, 0xB4) in {colour for _, colour in Image.open(out / "loss.png").convert("RGB").getcolors(2**20)}
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    assert not list(out.glob(".*"))

    monkeypatch.chdir(out)
    for name in (".", "checkpoint-2"):
        assert main(["chat", name, "../../0.png", "--prompt", "Which?", "--max-new-tokens", "5"]) == 0
        talk = Chat(AutoModelForCausalLM.from_pretrained(name), minicpm.processor)
        answer = talk.send([{"type": "image", "path": "../../0.png"}, "Which?"], max_new_tokens=5)
        assert capsys.readouterr().out == answer + "\n"


@pytest.mark.slow
def test_epochs_the_split_and_the_seed(model):
    arguments = ["train", str(model), "examples.jsonl", "--eval-split", "0.3", "--epochs", "2", "--accumulate", "2"]
    for out, seed in (("first", "0"), ("again", "0"), ("other", "1")):
        assert main([*arguments, "--out", out, "--seed", seed, "--save-steps", "9"]) == 0
    first, other = read_json("first/training.json"), read_json("other/training.json")
    assert first["rows"] == {"training": 5, "evaluation": 2, "skipped": 0}
    assert (first["results"]["steps"], first["results"]["epochs"]) == (4, 2)
    assert first["results"]["first_eval_loss"] != other["results"]["first_eval_loss"]
    assert_same_weights("again", "first")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", ["--batch-size 1 --accumulate 7", "--packing --gradient-checkpointing", "--workers 1"]
)
def test_options_that_leave_the_step_as_it_is(onevision, examples, options):
    write_examples(
        "examples.jsonl", [*examples[1:], chat("<video>What?", "Grey.", videos=[write_video("clip.mp4", 2, fps=2)])]
    )
    assert train(onevision.folder, "whole", "--batch-size 7 --accumulate 1") == 0
    assert train(onevision.folder, "out", options) == 0
    steps = [read_json(f"{out}/checkpoint-1/trainer_state.json")["log_history"][0] for out in ("out", "whole")]
    assert steps[0] == pytest.approx(steps[1], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "trained"),
    [
        ("minicpm-v-4.5", "", ("llm.", "vpm.", "resampler.")),
        ("minicpm-v-4.5", "--parts language --parts connector", ("llm.", "resampler.")),
        ("qwen2.5-omni", "--parts connector --batch-size 1 --accumulate 7", ("thinker.visual.merger.",)),
        ("intern-s1-moe", "--parts experts", (".experts.",)),
    ],
)
def test_full_fine_tuning_changes_the_chosen_parts(checkpoints, name, options, trained):
    folder = checkpoints(name).folder
    assert train(folder, "out", f"--full {options}") == 0
    before, after = tensors_in(folder), tensors_in(Path("out"))
    assert after.keys() == before.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {key for key in before if any(part in key for part in trained)}


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--quantize 4bit", "--quantize 8bit", "--dtype bfloat16"])
def test_lora_in_fewer_bits(minicpm, options):
    assert train(minicpm.folder, "out", f"--rank 4 --parts language,connector {options}") == 0
    config, exact = read_json("out/adapter_config.json"), loss(minicpm.folder, minicpm.processor)
    assert (config["r"], config["lora_alpha"], "resampler" in str(config["target_modules"])) == (4, 8, True)
    assert all(weight.dtype == torch.float32 and weight.any() for weight in tensors_in(Path("out")).values())
    assert 1e-5 < abs(read_json("out/training.json")["results"]["first_loss"] - exact) < 0.5
    assert loss("out", minicpm.processor) < exact


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--full --lr 1e-3"])
def test_an_adapter_is_trained_further(minicpm, options):
    assert train(minicpm.folder, "first") == train("first", "second", options) == 0
    start = loss("first", minicpm.processor)
    shutil.rmtree("first")
    assert read_json("second/training.json")["results"]["first_loss"] == pytest.approx(start, abs=1e-4)
    assert loss("second", minicpm.processor) < start


def write_bad_examples(examples):
    Path("notes.png").write_text("not a picture")
    Path("beep.wav").touch()
    bad = {
        "no such file": chat("<image>", "A", images=["gone.png"]),
        "notes.png": chat("<image>", "A", images=["notes.png"]),
        "takes no audio": chat("<audio>", "A", audios=["beep.wav"]),
        "leaves no label": chat("x" * 500, "A"),
    }
    write_examples("bad.jsonl", [*bad.values(), *examples])
    with open("bad.jsonl", "a") as file:
        file.write('{"messages": "cut off')
    return dict(enumerate(bad, 1)) | {12: "not valid JSON"}


def test_bad_examples_are_listed_before_weights_load(model, examples, no_weights, capsys):
    causes = write_bad_examples(examples)
    assert train(model, "out", "--max-length 400", "bad.jsonl") == 1
    *listed, last = capsys.readouterr().err.splitlines()
    for text, (line, cause) in zip(listed, causes.items(), strict=True):
        assert text.startswith(f"bad.jsonl, line {line}: ")
        assert cause in text
    assert ("5 bad example" in last, "--skip-bad-rows" in last, Path("out").exists()) == (True, True, False)


@pytest.mark.slow
def test_skipping_bad_examples_equals_leaving_them_out(model, examples):
    write_bad_examples(examples)
    assert train(model, "out", "--max-length 400 --skip-bad-rows", "bad.jsonl") == train(model, "clean") == 0
    assert list(read_json("out/skipped-rows.json")["data"]) == ["0", "1", "2", "3", "11"]
    assert_same_weights("out", "clean")


def test_processor_options_reach_every_example(onevision, capsys):
    example = chat("<video>What?", "Grey.", videos=[write_video("clip.mp4", 9, fps=3)])
    write_examples("examples.jsonl", [example])
    [read] = read_dataset("examples.jsonl")
    collator = ChatCollator(onevision.processor)
    tokens = collator([read | {"chat_template_kwargs": {"num_frames": 2}}])["labels"].numel()
    assert train(onevision.folder, "out", f'--processor-kwargs {{"num_frames":2}} --max-length {tokens - 3}') == 0
    assert f"The longest has {tokens} tokens. --max-length cuts 1." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--full --quantize 4bit", "--quantize does not go with --full"),
        ("--full --rank 4", "--rank does not go with --full"),
        ("--parts eyes", "Choose among language"),
        ("--parts audio", "no example has media that passes through"),
        ("--parts experts --dropout 0.1", "--dropout does not go with the part `experts`"),
        ("--eval-split 0.1 --eval-data examples.jsonl", "--eval-data does not go with --eval-split"),
        ("--eval-split 1", "holds out all 7"),
        ("--eval-data gone.json", "gone.json cannot be read"),
        ("--media-root gone", "is not a folder"),
        ("--processor-kwargs fps=1", "Give a JSON object"),
        ('--processor-kwargs {"fsp":1}', "`fsp`"),
        ("--max-length 2 --skip-bad-rows", "every example of examples.jsonl is bad"),
        ("--max-steps 0", "--max-steps"),
        ("--lr inf", "--learning-rate is inf"),
        ("--out 0.png", "is not a folder"),
        ("--out .", "is not empty"),
    ],
)
def test_errors_come_before_the_weights_and_change_nothing(model, options, cause, no_weights, capsys):
    before = contents(".")
    assert train(model, "out", options) != 0
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert (contents("."), Path("out").exists()) == (before, False)


def test_a_text_only_deepseek_is_refused(capsys):
    DeepseekV4Config().save_pretrained("text")
    assert train("text", "out") == 1
    assert "text-only" in capsys.readouterr().err


def test_a_loss_that_is_no_number_stops_the_run(model, capsys):
    shutil.copytree(model, "model")
    weights = load_file("model/model.safetensors")
    weights["llm.model.norm.weight"].fill_(torch.nan)
    save_file(weights, "model/model.safetensors")
    assert train("model", "out") == 1
    assert "not a finite number at step 1" in capsys.readouterr().err
    assert set(os.listdir("out")) == {"training.json", "training.yaml", "media-checksums.json"}
    assert train(model, "out") == 0  # That run left nothing to lose.


def test_a_file_name_is_not_read_as_markup(model, examples, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    write_examples("rows [bold] [v2].jsonl", examples)
    assert train(model, "out [red]", data="rows [bold] [v2].jsonl") == 0
    shown = "".join(capsys.readouterr())
    assert shown.count("rows ") == shown.count("rows [bold] [v2].jsonl") > 0
    assert "out [red]" in shown


@pytest.mark.parametrize(
    ("width", "options", "rate"),
    [(576, {}, 1e-3), (3584, {}, 2e-4), (576, {"parts": ["language,vision"]}, 2e-4), (576, {"full": True}, 1e-5)],
)
def test_the_default_rate_follows_the_decoders_width_and_the_parts(model, width, options, rate):
    Path("config.json").write_text(json.dumps(read_json(model / "config.json") | {"hidden_size": width}))
    assert Settings(".", **options).completed().learning_rate == rate


def test_a_rate_that_was_given_is_not_taken_for_the_default(model, capsys):
    arguments = ["train", str(model), "examples.jsonl", "--out", "out", "--max-steps", "1"]
    assert (main([*arguments, "--lr", "2e-4"]), main(arguments)) == (0, 1)
    assert "learning-rate 0.0002 (now 0.001)" in capsys.readouterr().err
