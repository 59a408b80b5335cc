"""Bundled exports, used in one new process that cannot import polyvlm."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoProcessor, BitsAndBytesConfig

from polyvlm import ChatCollator
from polyvlm.loading.load import load_processor
from polyvlm.processors.core.task import Task

from ..helpers import assert_close, encode, pil_image, read_json, reply, user
from ..properties.test_01_official_in import GOLDENS, arguments
from .common import contents, export, logits_of, snippet
from .hub import serving

VARIANTS = [*GOLDENS, "deepseek-v4-vision:-fp8"]
FAMILIES = ["llava-onevision", "minicpm-v-4.5", "intern-s1-moe", "qwen2.5-omni", "deepseek-v4-vision"]
# A run's options for each family. Omni's run says nothing of a video's audio, and so trained with it.
OPTIONS = {
    "llava-onevision": {"do_image_splitting": False, "num_frames": 2},
    "minicpm-v-4.5": {"max_slice_nums": 1, "num_frames": 2, "enable_thinking": True},
    "intern-s1-mini": {"max_patches": 1, "num_frames": 2, "enable_thinking": False},
    "qwen2.5-omni": {"max_pixels": 6 * 28 * 28, "num_frames": 2},
    "deepseek-v4-vision": {"thinking_mode": "thinking"},
    "smolvlm": {"max_image_size": {"longest_edge": 16}, "do_image_splitting": False, "num_frames": 2},
    "smolvlm2": {"max_image_size": {"longest_edge": 16}, "num_frames": 3, "fps": 2},
}


class Stranger:
    def __init__(self, folder, results):
        self.folder, self.results = folder, results
        self.question = [user({"type": "image", "path": str(folder / "image.jpg")}, "What?")]

    def __getitem__(self, key):
        assert "error" not in self.results[key], self.results[key]["error"]
        return self.results[key]["value"]


@pytest.fixture(scope="module")
def stranger(shared, checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stranger")
    pil_image(70, 50).save(folder / "image.jpg")
    jobs = {}
    for variant in VARIANTS:
        name, _, suffix = variant.partition(":")
        golden = shared / "goldens" / name
        out = export(golden / f"checkpoint{suffix}", folder / (name + suffix))
        cases = {case["name"]: (case["messages"], arguments(case)) for case in read_json(golden / "cases.json")}
        jobs[f"golden {variant}"] = ("golden", str(out), cases, str(golden))
    for name in FAMILIES:
        jobs[f"saved {name}"] = ("tune_and_save", name, f"saved/{name}")
        jobs[f"four-bit {name}"] = ("four_bit", name)
        jobs[f"others {name}"] = ("other_classes", name)
    for name, options in OPTIONS.items():
        tiny, run = checkpoints(name), folder / f"run {name}"
        tiny.model.save_pretrained(run)
        task = Task(prompt="Describe it.", system="Be brief.", processor_kwargs=options)
        tiny.processor.with_task(task).save_pretrained(run)
        media = {"image": folder / "image.jpg", "video": shared / "media/snd.mp4"}
        chats = [[user({"type": kind, "path": str(path)})] for kind, path in media.items() if kind in tiny.modalities]
        jobs[f"task {name}"] = ("inputs", str(export(run, folder / f"task {name}")), chats)
    jobs["snippet with a task"] = ("run", snippet(folder / "task smolvlm").replace("video.mp4", str(media["video"])))
    # What `save_pretrained` wrote has other files than a release, and here it comes from a hub.
    resaved = export(checkpoints("minicpm-v-2.6").folder, folder / "resaved")
    jobs["chat"] = ("chat", "minicpm-v-4.5")
    jobs["snippet"] = ("run", snippet(folder / "llava-onevision"))
    jobs["from the hub"] = ("run", snippet(resaved).replace('"resaved"', '"me/model"'))
    (folder / "jobs.json").write_text(json.dumps(jobs))
    with serving() as hub:
        hub.add("me/model", contents(resaved))
        environment = os.environ | {"HF_HOME": str(folder / "home"), "HF_ENDPOINT": hub.url, "NO_PROXY": "127.0.0.1"}
        for name in ("HF_HUB_CACHE", "HF_MODULES_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            environment.pop(name, None)
        script = Path(__file__).with_name("stranger.py")
        subprocess.run(
            [sys.executable, "-I", script], cwd=folder, env=environment, stdin=subprocess.DEVNULL, check=True
        )
    return Stranger(folder, torch.load(folder / "results.pt"))


# One test for all, since every worker that ran a part would start the process again.
@pytest.mark.slow
def test_bundled_exports_work_without_polyvlm(stranger, shared, subtests, tmp_path):
    for variant in VARIANTS:
        with subtests.test(f"golden {variant}"):
            name, _, suffix = variant.partition(":")
            expected = load_file(shared / "goldens" / name / f"expected{suffix}.safetensors")
            seen = stranger[f"golden {variant}"]
            assert seen.keys() == {key for key in expected if key.endswith((".input_ids", ".logits", ".generated"))}
            for key, value in seen.items():
                assert_close(value, expected[key].reshape(value.shape).to(value.dtype))
    for name in FAMILIES:
        for compare in (lora_and_saving, four_bit, other_classes):
            with subtests.test(f"{compare.__name__} {name}"):
                compare(stranger, name, tmp_path / name)
    for name in OPTIONS:
        with subtests.test(f"task {name}"):
            inputs_of_training(stranger, name)
    for name in ("snippet", "snippet with a task", "from the hub", "chat"):
        with subtests.test(name):
            assert stranger[name].strip()


def inputs_of_training(stranger, name):
    collator = ChatCollator(load_processor(str(stranger.folder / f"run {name}")))
    *_, chats = read_json(stranger.folder / "jobs.json")[f"task {name}"]
    for messages, seen in zip(chats, stranger[f"task {name}"], strict=True):
        batch = collator([{"messages": [*messages, reply("Yes")]}])
        length = int((batch.pop("labels")[0] != -100).nonzero()[0])
        per_token = ("input_ids", "attention_mask", "mm_token_type_ids")
        expected = {key: value[:, :length] if key in per_token else value for key, value in batch.items()}
        torch.testing.assert_close(seen, expected, atol=0, rtol=0)


def lora_and_saving(stranger, name, out):
    before, tuned, reloaded = stranger[f"saved {name}"]
    assert not torch.allclose(before, tuned, atol=1e-3)
    assert_close(reloaded, tuned)
    # That folder is also one for polyvlm, which can export it again.
    again = export(stranger.folder / "saved" / name, out)
    assert_close(logits_of(again, stranger.question), tuned)
    assert {path.name for path in again.glob("*.py")} == {path.name for path in (stranger.folder / name).glob("*.py")}


def four_bit(stranger, name, out):
    quantized, logits = stranger[f"four-bit {name}"]
    settings = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(stranger.folder / name, dtype=torch.float32, **settings)
    assert quantized
    assert quantized == [name for name, module in model.named_modules() if type(module).__name__ == "Linear4bit"]
    assert_close(
        logits, model(**encode(AutoProcessor.from_pretrained(stranger.folder / name), stranger.question)).logits
    )


def other_classes(stranger, name, out):
    auto_model, answer = stranger[f"others {name}"]
    assert auto_model.endswith("ForCausalLM" if "minicpm" in name else "Model")
    assert isinstance(answer, str)
