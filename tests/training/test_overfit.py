"""Each family learns a few mixed examples, and another process gets the replies back from what was saved."""

import json
import subprocess
import sys
import wave

import numpy as np
import pytest
from peft import PeftModel
from transformers import AutoProcessor

from ..helpers import pil_image, write_video
from ..tiny import TINY_MODELS
from .runs import chat, train, write_examples

STEPS = 70
NO_THINKING = '--processor-kwargs {"enable_thinking":false}'
ASK = """
import json, sys
import polyvlm

for folder, data in json.load(sys.stdin):
    model, processor = polyvlm.load(folder)
    replies = []
    for example in polyvlm.read_dataset(data):
        inputs = processor.apply_chat_template(
            example["messages"][:-1], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt",
            enable_thinking=False,
        )
        output = model.generate(**inputs, max_new_tokens=8, do_sample=False)
        replies.append(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    print(json.dumps(replies))
"""


def write_mixed_examples(folder, modalities):
    """One question throughout, so that only the media tells the examples apart. Returns the replies."""
    examples = [chat("?", "no")]
    for seed, answer in enumerate(("ab", "cd")):
        pil_image(20, 20, seed).save(folder / f"{seed}.png")
        examples.append(chat("<image>?", answer, images=[f"{seed}.png"]))
    if "video" in modalities:
        examples.append(chat("<video>?", "ef", videos=[write_video(folder / "clip.mp4", 2, fps=2)]))
    if "audio" in modalities:
        with wave.open(str(folder / "beep.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((9000 * np.sin(np.arange(4000) / 5)).astype("<i2").tobytes())
        examples.append(chat("<audio>?", "gh", audios=["beep.wav"]))
    write_examples(folder / "examples.jsonl", examples)
    return [example["messages"][-1]["content"] for example in examples]


@pytest.fixture
def families(checkpoints):
    """The last tiny model of each processor class."""
    return {type(checkpoints(name).processor): name for name in TINY_MODELS}.values()


@pytest.mark.slow
def test_the_replies_come_back_in_a_new_process(families, checkpoints, tmp_path):
    expected = {}
    for name in families:
        tiny, folder = checkpoints(name), tmp_path / name
        folder.mkdir()
        replies, data, out = (
            write_mixed_examples(folder, tiny.modalities),
            str(folder / "examples.jsonl"),
            folder / "out",
        )
        options = f"--max-steps {STEPS} --save-steps {STEPS} --batch-size 5 --parts language,connector --packing"
        assert train(tiny.folder, out, f"{options} {NO_THINKING}", data) == 0
        PeftModel.from_pretrained(tiny.load(), out).merge_and_unload().save_pretrained(folder / "merged")
        AutoProcessor.from_pretrained(out).save_pretrained(folder / "merged")
        for saved in (out, out / f"checkpoint-{STEPS}", folder / "merged"):
            expected[str(saved), data] = [tiny.spec.reply_prefix + text for text in replies]
    asked = json.dumps(list(expected))
    result = subprocess.run([sys.executable, "-c", ASK], input=asked, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert dict(zip(expected, map(json.loads, result.stdout.splitlines()), strict=True)) == expected
