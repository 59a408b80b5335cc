"""Checkpoints, messages and media that the tests share."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from polyvlm.loading.load import load_processor, parse_config

from .tiny.base import Tiny, randomize

ROOT = Path(__file__).parent.parent
GREEDY = {"do_sample": False, "max_new_tokens": 5, "min_new_tokens": 5}


@dataclass
class Checkpoint:
    spec: Tiny
    folder: Path

    @classmethod
    def build(cls, spec, folder, **options):
        config, processor = spec.build(**options)
        randomize(model_from_config(config)).save_pretrained(folder)
        processor.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config))
        return cls(spec, folder)

    def load(self, **kwargs):
        """A model of its own, for a test that changes it."""
        return AutoModelForCausalLM.from_pretrained(self.folder, **{"dtype": torch.float32} | kwargs)

    @cached_property
    def model(self):
        return self.load()

    @cached_property
    def processor(self):
        return load_processor(str(self.folder))

    @property
    def modalities(self):
        return self.model.config.supported_modalities

    def inputs(self, conversation, **kwargs):
        return encode(self.processor, conversation, **kwargs)

    def conversations(self):
        """One about an image, a video and an image, then every other mix that the family takes."""
        moving = video if "video" in self.modalities else lambda frames, seed: image(30 * frames, 50, seed)
        return [
            [user(image(90, 60, 1), "What is this?")],
            [user(moving(3, 2), "What happens?")],
            [user(image(40, 130, 3), "And the other one?")],
            [user("Just text, and a little longer than the rest.")],
            [user(moving(2, 4), "Watch."), reply("Seen."), user(image(50, 50, 5), "From that?")],
            [user("Compare", image(20, 70, 6), "with", image(100, 40, 7), moving(1, 8), moving(4, 9))],
            *([user(*content)] for content in self.spec.extra_contents()),
        ]

    def training_examples(self):
        return [{"messages": [*messages, reply("Yes" + "!" * n)]} for n, messages in enumerate(self.conversations())]


def model_from_config(config):
    return AutoModelForCausalLM.from_config(parse_config(config, "tiny"))


def official_shapes(config):
    """The (name pattern, shape) counts of what a model with `config` would save. No memory is allocated."""
    with torch.device("meta"):
        model = model_from_config(config)
    tensors = {name: value for name, value in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return Counter(
        (pattern(name), tuple(value.shape)) for name, value in revert_weight_conversion(model, tensors).items()
    )


def pattern(name):
    return re.sub(r"\.(\d+|N|\{\w\})(?=\.)", ".N", name)


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def approximate_lines(path):
    """The lines of a file of predictions. The last digits of a confidence depend on the batch and the kernels."""
    return [
        {key: pytest.approx(value, rel=1e-4, abs=0) if key == "confidence" else value for key, value in line.items()}
        for line in read_lines(path)
    ]


def tensors_in(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def encode(processor, conversation, **kwargs):
    defaults = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(conversation, **defaults | kwargs)


def without(inputs, *names):
    return {name: value for name, value in inputs.items() if name not in names}


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def count_calls(module):
    """A list that gets the first argument of each call of `module`."""
    calls = []
    module.register_forward_pre_hook(lambda _, args: calls.append(args[0] if args else None))
    return calls


def pil_image(width, height, seed=0):
    colours = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BILINEAR)


def image(width, height, seed=0):
    return {"type": "image", "image": pil_image(width, height, seed)}


def video(frames, seed=0):
    return {"type": "video", "video": [pil_image(48, 36, 100 * seed + index) for index in range(frames)]}


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def reply(text, **fields):
    return {"role": "assistant", "content": [{"type": "text", "text": text}], **fields}


def write_video(path, frames, fps, codec="libx264", **options):
    """A clip whose frame `i` has the grey level `8 * i`, modulo 256."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=Fraction(fps), width=48, height=32, pix_fmt="yuv420p")
        for index in range(frames):
            pixels = np.full((32, 48, 3), 8 * index % 256, dtype=np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return str(path)
