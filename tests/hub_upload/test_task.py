"""An export is asked as its run was, by polyvlm, by its card and by programs that know nothing of tasks."""

import ast
import json
import shlex

import pytest
import torch
import transformers
from markdown_it import MarkdownIt

import polyvlm
from polyvlm.loading.load import load_processor
from polyvlm.processors.core.task import Task

from ..helpers import encode, image, read_json, user
from .common import export, snippet, stored_run

AWKWARD = 'Say "it\'s {0}" {{ x }} %} \\n\n```\n# 合计 \U0001f600\u2028'
QUESTION = [user(image(200, 120), {"type": "text", "text": "What?"})]


def with_task(tiny, folder, **fields):
    tiny.model.save_pretrained(folder)
    tiny.processor.with_task(Task(**fields)).save_pretrained(folder)
    return folder


def messages_of(folder):
    """The messages that the card's snippet sends."""
    names = {}
    for statement in ast.parse(snippet(folder)).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) in ("content", "messages"):
            exec(ast.unparse(statement), names)
    return names["messages"]


def vllm_flags(lines):
    [command] = [shlex.split(line.partition(": ")[2]) for line in lines if "vllm serve" in line]
    command = [part for part in command if part != "--trust-remote-code"]
    return dict(zip(command[3::2], command[4::2], strict=True))


def test_the_card_asks_the_runs_prompt_about_its_media(onevision, tmp_path):
    run = stored_run(onevision, tmp_path / "run", task={}, media=["video"])
    schema = {"type": "object", "properties": {"```": {"type": "string"}}}
    task, lines = Task(prompt=AWKWARD, system="<b>Be brief.", schema=schema, processor_kwargs={"num_frames": 2}), []
    task.save_pretrained(run)
    out = export(run, tmp_path / "out", progress=lines.append)
    assert task.describe() in lines
    content = [{"type": "video", "path": "video.mp4"}, {"type": "text", "text": AWKWARD}]
    for folder in (out, export(out, tmp_path / "again", "base")):
        assert load_processor(str(folder)).task == task
        assert messages_of(folder) == [{"role": "system", "content": task.system}, {"role": "user", "content": content}]
        tokens = MarkdownIt().parse((folder / "README.md").read_text(encoding="utf-8"))
        program, shown = (token.content for token in tokens if token.type == "fence")
        assert (program, json.loads(shown)) == (snippet(folder) + "\n", schema)


@pytest.mark.slow
def test_a_run_of_an_earlier_release_brings_its_task(checkpoints, tmp_path):
    tiny = checkpoints("qwen2.5-omni")
    run = stored_run(tiny, tmp_path / "run", {"prompt": "Count.", "processor_kwargs": {"num_frames": 2}})
    out = export(run, tmp_path / "out", check=True)
    options = {"use_audio_in_video": False, "num_frames": 2}
    assert read_json(out / "task.json") == {"prompt": "Count.", "processor_kwargs": options}
    assert [part["type"] for part in messages_of(out)[0]["content"]] == ["video", "text"]

    (run / "training.json").unlink()  # As if it was trained in Python, where it hears by default.
    assert read_json(export(run, tmp_path / "heard") / "task.json") == {
        "processor_kwargs": {"use_audio_in_video": True}
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stock", "code", "options"),
    [
        ("smolvlm", "Idefics3Processor", "bundled", {"do_image_splitting": False}),
        ("smolvlm", "Idefics3Processor", "base", {"max_image_size": {"longest_edge": 16}}),
        ("llava-onevision", "LlavaOnevisionProcessor", "base", {}),
        ("qwen2.5-omni", "Qwen2_5OmniProcessor", "base", {"max_pixels": 6 * 28 * 28}),
    ],
)
def test_transformers_own_processor_gives_the_inputs_of_training(checkpoints, name, stock, code, options, tmp_path):
    tiny = checkpoints(name)
    run = stored_run(tiny, tmp_path / "run", task={})
    tiny.processor.with_task(Task(system=AWKWARD, processor_kwargs=options)).save_pretrained(run)
    out = export(run, tmp_path / "out", code, check=True)
    theirs, trained = getattr(transformers, stock).from_pretrained(out), load_processor(str(run))
    for messages in (QUESTION, [{"role": "system", "content": [{"type": "text", "text": "Other"}]}, *QUESTION]):
        actual, expected = encode(theirs, messages), encode(trained, messages)
        assert actual.input_ids.tolist() == expected.input_ids.tolist()
        assert torch.equal(actual.pixel_values.flatten(), expected.pixel_values.flatten())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["intern-s1-mini", "minicpm-v-4.5"])
def test_a_base_exports_template_holds_the_task_until_another_replaces_it(checkpoints, name, tmp_path):
    def render(folder, **variables):
        tokenizer, messages = transformers.AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "Hi"}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)

    def expected(processor, **variables):
        return processor.apply_chat_template([user("Hi")], add_generation_prompt=True, **variables)

    tiny = checkpoints(name)
    run = with_task(tiny, tmp_path / "run", system="Be brief.", processor_kwargs={"enable_thinking": False})
    out, trained = export(run, tmp_path / "out", "base"), load_processor(str(run))
    assert render(out) == expected(trained)
    assert render(out, enable_thinking=True) == expected(trained, enable_thinking=True) != render(out)
    assert expected(polyvlm.load(out, task="none")[1]) == expected(tiny.processor)
    (out / "task.json").unlink()
    assert render(export(out, tmp_path / "again", "base")) == render(tiny.folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "flags", "keywords"),
    [
        (
            "minicpm-v-4.5",
            {"max_slice_nums": 1, "fps": 2},
            {
                "--mm-processor-kwargs": {"max_slice_nums": 1},
                "--media-io-kwargs": {"video": {"fps": 2}},
                "--default-chat-template-kwargs": {"enable_thinking": False},
            },
            "max_slice_nums=1, fps=2, enable_thinking=False",
        ),
        (
            "qwen2.5-omni",
            {"num_frames": 4},
            {"--mm-processor-kwargs": {"use_audio_in_video": True}, "--media-io-kwargs": {"video": {"num_frames": 4}}},
            "num_frames=4, load_audio_from_video=True",
        ),
        ("deepseek-v4-vision", {}, {"--default-chat-template-kwargs": {"enable_thinking": False}}, ""),
        ("llava-onevision", {"do_image_splitting": False}, {}, 'differ there: {"do_image_splitting": false}'),
    ],
)
def test_the_command_and_the_card_give_other_programs_arguments(checkpoints, name, options, flags, keywords, tmp_path):
    run, lines = with_task(checkpoints(name), tmp_path / "run", choices=["it's", "no"], processor_kwargs=options), []
    card = (export(run, tmp_path / "my model", "base", progress=lines.append) / "README.md").read_text()
    found = vllm_flags(lines)
    assert found.pop("--dtype") == "float32"
    assert {flag: json.loads(value) for flag, value in found.items()} == flags
    advice = lines[next(number for number, line in enumerate(lines) if "vllm serve" in line) :]
    assert json.loads(advice[1].partition(": ")[2]) == {"structured_outputs": {"choice": ["it's", "no"]}}
    assert advice[-1].endswith(keywords)
    assert all(line.partition(": ")[2] in card for line in advice)
    if "max_slice_nums" in options:
        assert read_json(tmp_path / "my model/preprocessor_config.json")["max_slice_nums"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "budget", "is_exact"),
    [("smolvlm", 9, True), ("smolvlm", 27, False), ("qwen2.5-omni", 20, True), ("intern-s1-mini", 20, True)],
)
def test_image_tokens_holds_in_transformers_own_image_processor(checkpoints, tmp_path, name, budget, is_exact):
    run, lines = with_task(checkpoints(name), tmp_path / "run", processor_kwargs={"image_tokens": budget}), []
    out = export(run, tmp_path / "out", "base", check=True, progress=lines.append)
    expected = encode(load_processor(str(run)), QUESTION)
    torch.testing.assert_close(dict(encode(load_processor(str(out)), QUESTION)), dict(expected))
    images = transformers.AutoImageProcessor.from_pretrained(out)
    tiled = {"crop_to_patches": True} if name.startswith("intern") else {}  # The authors' processor passes this.
    pixels = images([QUESTION[0]["content"][0]["image"]], return_tensors="pt", **tiled)["pixel_values"]
    assert pixels.numel() == expected["pixel_values"].numel() < checkpoints(name).inputs(QUESTION).pixel_values.numel()
    assert any("inputs can differ there" in line and "image_tokens" in line for line in lines) != is_exact


def test_the_tiling_that_train_chooses_holds_in_other_programs_without_a_caveat(checkpoints, tmp_path):
    size, lines = {"size": {"longest_edge": 24}}, []
    run = with_task(checkpoints("smolvlm"), tmp_path / "run", processor_kwargs={"images_kwargs": size})
    export(run, tmp_path / "out", "base", progress=lines.append)
    assert json.loads(vllm_flags(lines)["--mm-processor-kwargs"]) == size
    assert not any("can differ" in line or "videos_kwargs" in line for line in lines)
