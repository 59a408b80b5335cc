"""The released checkpoints on a real question. `pytest -m released` downloads 2 to 35 GB for each, and 480 for one."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForCausalLM

from polyvlm import Chat
from polyvlm.loading.load import load_processor

from .tiny import TINY_MODELS


def disc(colour):
    canvas = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(canvas).ellipse((170, 90, 470, 390), fill=colour)
    return canvas


@pytest.mark.released
@pytest.mark.parametrize("hub_id", [hub_id for tiny in TINY_MODELS.values() for hub_id in tiny.hub_ids])
def test_released_checkpoint_answers(hub_id):
    options = {"dtype": torch.bfloat16, "device_map": "auto", "output_loading_info": True}
    model, report = AutoModelForCausalLM.from_pretrained(hub_id, **options)
    assert not any(report.values())
    processor = load_processor(hub_id)

    parts = {"red": {"type": "image", "image": disc("red")}, "blue": {"type": "image", "image": disc("blue")}}
    if "video" in model.config.supported_modalities:
        parts["green"] = {"type": "video", "video": [disc("green")] * 2}
    for colour, part in parts.items():
        question = [part, "What colour is the circle? Answer with one word."]
        answer = Chat(model, processor, enable_thinking=False).send(question, do_sample=False, max_new_tokens=64)
        assert colour in answer.lower()
        assert len(answer.split()) < 30, "the model did not stop at the end of its turn"
