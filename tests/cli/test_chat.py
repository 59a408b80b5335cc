"""The `polyvlm` command."""

import io
import os
import shutil
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file

from polyvlm import Chat, load_document, lora_config
from polyvlm.cli.main import main

from ..helpers import pil_image, write_video

SHORT = ["--max-new-tokens", "6"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("POLYVLM_DEBUG", raising=False)
    pil_image(60, 50).save("a picture.png")
    write_video("clip.mp4", 10, fps=5)
    (tmp_path / "notes.png").write_text("not a picture")


IMAGE, VIDEO = {"type": "image", "path": "a picture.png"}, {"type": "video", "path": "clip.mp4"}


def replies(model, processor, *contents):
    chat = Chat(model, processor)
    return "".join(chat.send(content, max_new_tokens=6) + "\n" for content in contents)


def test_one_answer(tiny, capsys):
    parts = [IMAGE, VIDEO] if "video" in tiny.modalities else [IMAGE]
    assert main(["chat", str(tiny.folder), *(part["path"] for part in parts), "--prompt", "What?", *SHORT]) == 0
    assert capsys.readouterr().out == replies(tiny.model, tiny.processor, [*parts, "What?"])


def test_chosen_pages_of_a_document(onevision, capsys):
    pil_image(40, 30, 1).save("a.pdf", save_all=True, append_images=[pil_image(40, 30, 2)])
    assert main(["chat", str(onevision.folder), "a.pdf", "--pages", "2", "--prompt", "What?", *SHORT]) == 0
    page = {"type": "image", "image": load_document("a.pdf")[1]}
    assert capsys.readouterr().out == replies(onevision.model, onevision.processor, [page, "What?"])


def test_audio_and_a_video_with_its_audio(checkpoints, shared, capsys):
    omni, sound, clip = checkpoints("qwen2.5-omni"), str(shared / "media/bear-id3.mp3"), str(shared / "media/snd.mp4")
    assert main(["chat", str(omni.folder), sound, clip, "--prompt", "What?", *SHORT]) == 0
    parts = [{"type": "audio", "path": sound}, {"type": "video", "path": clip, "use_audio_in_video": True}]
    assert capsys.readouterr().out == replies(omni.model, omni.processor, [*parts, "What?"])


def test_a_conversation_in_which_files_are_added(onevision, capsys, monkeypatch):
    lines = ["What?", "", "/add clip.mp4 'a picture.png'", "And?", "/reset", "/add a picture.png", "So?", "/quit", "No"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    assert main(["chat", str(onevision.folder), "a picture.png", *SHORT]) == 0
    expected = replies(onevision.model, onevision.processor, [IMAGE, "What?"], [VIDEO, IMAGE, "And?"])
    assert capsys.readouterr().out == expected + replies(onevision.model, onevision.processor, [IMAGE, "So?"])


@pytest.mark.parametrize("at_terminal", [True, False])
def test_an_error_ends_a_conversation_only_in_a_pipe(onevision, capsys, monkeypatch, at_terminal):
    stdin = io.StringIO("/add gone.png\nHello\n")
    stdin.isatty = lambda: at_terminal
    monkeypatch.setattr("sys.stdin", stdin)
    assert main(["chat", str(onevision.folder), *SHORT]) == (0 if at_terminal else 1)
    output = capsys.readouterr()
    assert "no such file" in output.err
    assert (replies(onevision.model, onevision.processor, "Hello") in output.out) == at_terminal


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="it names a pipe")
@pytest.mark.parametrize("part", [IMAGE, VIDEO], ids=["image", "video"])
def test_a_file_from_a_pipe(onevision, part, capsys):
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(Path(part["path"]).read_bytes())
        assert main(["chat", str(onevision.folder), f"/dev/fd/{reader}", "--prompt", "What?", *SHORT]) == 0
    assert capsys.readouterr().out == replies(onevision.model, onevision.processor, [part, "What?"])


@pytest.mark.parametrize(("at_terminal", "shown"), [(True, "a\\x1b[2J\tb\n"), (False, "a\x1b[2J\tb\n")])
def test_an_escape_in_a_reply_does_not_act_on_the_terminal(onevision, at_terminal, shown, capsys, monkeypatch):
    monkeypatch.setattr(Chat, "stream", lambda *_, **__: (piece for piece in ["a\x1b", "[2J\tb"]))
    monkeypatch.setattr("sys.stdout.isatty", lambda: at_terminal)
    assert main(["chat", str(onevision.folder), "--prompt", "Read this."]) == 0
    assert capsys.readouterr().out == shown


@pytest.mark.slow
def test_an_adapter(tiny, capsys):
    model = tiny.load()
    torch.manual_seed(0)
    model = get_peft_model(model, lora_config(model, init_lora_weights=False)).eval()
    model.save_pretrained("adapter")
    assert main(["chat", "adapter", "a picture.png", "--prompt", "What?", *SHORT]) == 0
    answer = capsys.readouterr().out
    assert (
        answer
        == replies(model, tiny.processor, [IMAGE, "What?"])
        != replies(tiny.model, tiny.processor, [IMAGE, "What?"])
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["chat", "./nowhere", "--prompt", "Hi"], "no folder './nowhere'"),
        (["chat", ".", "--prompt", "Hi"], "no config.json"),
        (["chat", "other", "--prompt", "Hi"], "of type llama"),
        (["chat", "partial", "--prompt", "Hi"], "lacks 1 weights"),
        (["chat", "model", "gone.png", "--prompt", "Hi"], "'gone.png': there is no such file"),
        (["chat", "model", "notes.png", "--prompt", "Hi"], "notes.png"),
        (["chat", "model", "clip.mp4", "--prompt", "Hi"], "takes no video"),
        (["chat", "model", "--max-new-tokens", "0"], "--max-new-tokens"),
        (["info"], "MODEL"),
        (["demo", "--out", "model"], "--overwrite"),
        (["demo", "--out", "clip.mp4", "--overwrite"], "not an empty folder"),
    ],
    ids=str,
)
def test_errors_print_one_line(checkpoints, tmp_path, capsys, arguments, cause):
    for name in ("model", "partial", "other"):
        shutil.copytree(checkpoints("minicpm-v-2.5").folder, name)
    (tmp_path / "other/config.json").write_text('{"model_type": "llama"}')
    save_file(dict(list(load_file("model/model.safetensors").items())[1:]), "partial/model.safetensors")
    assert main(arguments) != 0
    output = capsys.readouterr()
    [line] = output.err.splitlines()
    assert (line.startswith("error: "), cause in line, output.out) == (True, True, ""), line


def test_thinking_can_be_turned_off(checkpoints, capsys):
    tiny, answers = checkpoints("intern-s1-mini"), []
    for flag, thinks in (("--thinking", True), ("--no-thinking", False)):
        assert main(["chat", str(tiny.folder), "--prompt", "What?", flag, *SHORT]) == 0
        chat = Chat(tiny.model, tiny.processor, enable_thinking=thinks)
        answers.append(capsys.readouterr().out)
        assert answers[-1] == chat.send("What?", do_sample=False, max_new_tokens=int(SHORT[1])) + "\n"
    assert answers[0] != answers[1]


def test_image_tokens_is_named_before_a_slow_image_and_then_limits_it(checkpoints, capsys):
    intern = checkpoints("intern-s1-mini")
    pil_image(400, 300).save("large.png")
    command = ["chat", str(intern.folder), *["large.png"] * 12, "--prompt", "What?", *SHORT]
    assert main(command) == 0
    assert "These 12 images take 624 tokens, which is slow on a CPU" in (advice := capsys.readouterr().err)
    assert "`--image-tokens 20`, or as few as 4." in advice
    assert main([*command, "--image-tokens", "20"]) == 0
    limited, parts = capsys.readouterr(), [{"type": "image", "path": "large.png", "image_tokens": 20}] * 12
    assert limited.out == replies(intern.model, intern.processor, [*parts, "What?"])
    assert "slow" not in limited.err
    assert main([*command, "--image-tokens", "3"]) == 1
    assert "needs at least 4" in capsys.readouterr().err
