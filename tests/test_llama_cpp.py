"""A GGUF export through llama.cpp's real converter, in its real server.

The converter knows only released tokenizers, so the tiny model has SmolVLM's. Its weights are random, which makes its
probabilities depend on the whole prompt and on each tile. They also lie close together, so that rounding would decide
some token of a long reply. So the check compares a short one, and the test compares the probabilities themselves.
"""

import json
import os
import shutil
import warnings

import pytest
import torch
from PIL import ImageOps
from transformers import AutoProcessor, Idefics3ImageProcessor

import polyvlm
from polyvlm.hub_upload.gguf import check
from polyvlm.processors.core.task import Task
from polyvlm.processors.smolvlm.processor import Idefics3Processor

from .helpers import Checkpoint, encode, pil_image, user
from .hub_upload.common import tune
from .tiny.base import Tiny, sizes
from .tiny.smolvlm import HUB_ID

pytestmark = pytest.mark.demo
SYSTEM = 'Say """nothing""" else.\nFROM here {{ on }}, naïvely.'
PROMPT = "What is the total?"
# Older releases of llama.cpp stretch an image to its tiles in another way, so this one fills them as it is.
IMAGE = pil_image(384, 256)


@pytest.fixture(scope="module")
def llama_cpp():
    folder = os.environ.get("POLYVLM_LLAMA_CPP")
    if not folder or not shutil.which("llama-server"):
        reason = "set POLYVLM_LLAMA_CPP to llama.cpp's source, and put llama-server on the PATH"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return folder


def build():
    released = AutoProcessor.from_pretrained(HUB_ID)
    images = Idefics3ImageProcessor(size={"longest_edge": 1024}, max_image_size={"longest_edge": 256})
    processor = Idefics3Processor(images, released.tokenizer, 16, released.chat_template)
    text = sizes(64, 96, 2, 2, num_key_value_heads=2, vocab_size=len(released.tokenizer), model_type="llama")
    return {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "image_token_id": processor.image_token_id,
        "scale_factor": 4,
        "text_config": text | {"architectures": ["VLlama3ForCausalLM"], "rms_norm_eps": 1e-5, "rope_theta": 1e5},
        "vision_config": sizes(32, 64, 2, 2, image_size=256, patch_size=16, layer_norm_eps=1e-6),
        "tie_word_embeddings": False,
    }, processor


def tuned_run(folder, **options):
    """Saves `folder / "run"`, and returns its model and processor."""
    base = Checkpoint.build(Tiny("smolvlm", build, "", (), None), folder / "base")
    model = base.load()
    model = tune(model, polyvlm.lora_config(model, r=2), folder / "run", seed=1)
    processor = base.processor.with_task(Task(prompt=PROMPT, system=SYSTEM, processor_kwargs=options))
    processor.save_pretrained(folder / "run")
    return model, processor


@torch.no_grad()
def source_logprobs(model, processor, image):
    inputs = encode(processor, [user({"type": "image", "image": image}, PROMPT)])
    return model(**inputs).logits[0, -1].log_softmax(-1)


def served_logprobs(export, image):
    """The ids of the 20 likeliest first tokens, and their log-probabilities."""
    messages = check._messages(image, PROMPT)
    files = ["--model", str(export / "model.gguf"), "--mmproj", str(export / "mmproj.gguf")]
    with check._serving(["llama-server", *files, "--jinja", "--ctx-size", "1024"]) as send:
        answer = send(
            "/v1/chat/completions", {"messages": messages, "max_tokens": 1, "logprobs": True, "top_logprobs": 20}
        )
    tokens = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return [token["id"] for token in tokens], torch.tensor([token["logprob"] for token in tokens])


def test_a_run_with_its_own_tiles_and_system_prompt_gives_the_same_reply(llama_cpp, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_sample_image", lambda: IMAGE)
    monkeypatch.setattr(check, "_NEW_TOKENS", 3)  # With this seed, each leads the next likeliest by 0.15 or more.
    model, processor = tuned_run(tmp_path, size={"longest_edge": 384}, max_image_size={"longest_edge": 128})
    run, lines = tmp_path / "run", []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*llama.cpp")
        out = polyvlm.export(
            run, tmp_path / "out", format="gguf", llama_cpp=llama_cpp, dtype="float32", progress=lines.append
        )
    assert any("has the source's" in line and "and its reply" in line for line in lines), lines
    files = ["Modelfile", "README.md", "mmproj.gguf", "model.gguf", "polyvlm_export.json", "task.json"]
    assert sorted(os.listdir(out)) == json.loads((out / "polyvlm_export.json").read_text())["files"] == files
    assert os.fsencode(tmp_path) not in b"".join((out / name).read_bytes() for name in files)

    ids, served = served_logprobs(out, IMAGE)
    expected, mirrored = (source_logprobs(model, processor, image)[ids] for image in (IMAGE, ImageOps.mirror(IMAGE)))
    # llama.cpp keeps its cache and a table for GELU in float16, and scales the overview with its own filter.
    assert (served - expected).abs().max() < 0.03 < (served - mirrored).abs().max()
