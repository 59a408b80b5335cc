"""Write the archive that `tests/test_stored_formats.py` opens, with the release whose formats it is to hold.

    python scripts/write_stored_formats.py OUT.zip

Run it in a checkout of that release, with the release installed.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoProcessor, BitsAndBytesConfig

import polyvlm
from polyvlm.cli.main import main as command

NAMES = ("llava-onevision", "minicpm-v-2.0", "minicpm-v-4.5", "intern-s1-moe", "qwen2.5-omni", "deepseek-v4-vision")
QUESTION = {"role": "user", "content": [{"type": "image", "path": "a.png"}, {"type": "text", "text": "What?"}]}


@torch.no_grad()
def logits_of(model: torch.nn.Module, base: str) -> torch.Tensor:
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = AutoProcessor.from_pretrained(base).apply_chat_template([QUESTION], **options)
    return model.eval()(**inputs).logits[0, -1].clone()


def write() -> None:
    from tests.helpers import Checkpoint
    from tests.tiny import TINY_MODELS

    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)).save("a.png")
    logits = {}
    for name in NAMES:
        tiny = Checkpoint.build(TINY_MODELS[name], Path(name).resolve())
        weights = load_file(file := f"{name}/model.safetensors")  # On a coarse grid they compress well.
        save_file({key: ((8 * value).round() / 8).to(value.dtype) for key, value in weights.items()}, file)
        model = tiny.load()
        parts = [p for p in ("language", "experts", "connector", "vision", "audio") if model.base_model.lora_targets(p)]
        adapted = get_peft_model(model, polyvlm.lora_config(model, parts, r=1, init_lora_weights=False))
        quantized = tiny.load(quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu")
        for folder, stored in ((f"{name}.adapter", adapted), (f"{name}.4bit", quantized)):
            stored.save_pretrained(folder)
            logits[folder] = logits_of(stored, name)

    example = {"messages": [QUESTION, {"role": "assistant", "content": "Noise."}]}
    Path("data.jsonl").write_text(json.dumps(example) + "\n")
    command(["train", NAMES[0], "data.jsonl", "--out", "run", "--rank", "1", "--keep", "2"])
    polyvlm.export("run", "export", check=False)
    logits |= {name: logits_of(AutoModelForCausalLM.from_pretrained(name), NAMES[0]) for name in ("run", "export")}
    save_file(logits, "logits.safetensors")
    for file in (*Path().rglob("*.json"), *Path().rglob("*.md")):  # A checkpoint's files must keep their sizes.
        file.write_text(file.read_text().replace(os.getcwd(), "FOLDER".ljust(len(os.getcwd()), "_")))


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve().with_suffix("")
    sys.path.insert(0, os.getcwd())
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        write()
        shutil.make_archive(str(archive), "zip")
