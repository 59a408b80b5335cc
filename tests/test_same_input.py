"""After a run with a task, every way of asking the model gives it the token ids and media tensors of training."""

import csv
import io
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from transformers import Trainer

import polyvlm
from polyvlm.cli.main import main
from polyvlm.inference.batch import Batch
from polyvlm.modeling.core.backbone import MAIN_INPUTS, MultimodalModel

from .helpers import pil_image
from .serving.common import about, ask, serving

PROMPT, SYSTEM = "Name it.", "Be brief."
OPTIONS = {"num_frames": 3, "max_slice_nums": 1, "max_patches": 2, "do_image_splitting": False, "max_pixels": 6272}
ONE_STEP = ["--batch-size", "1", "--epochs", "1", "--save-steps", "1", "--feature-cache", "0"]
ONE_TOKEN = ["--max-new-tokens", "1", "--batch-size", "1"]
WITHOUT_POLYVLM = """
import json, sys
sys.modules["polyvlm"] = None
import torch
from transformers import AutoProcessor

processor = AutoProcessor.from_pretrained("export", trust_remote_code=True)
options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
torch.save([dict(processor.apply_chat_template(one, **options)) for one in json.loads(sys.argv[1])], "inputs.pt")
"""


class Seen:
    """The prompts that have reached a model, and the tiles or patches of its media. Callers group those differently."""

    def __init__(self):
        self.prompts, self.media = set(), set()

    def add_media(self, inputs):
        for name in (name for name in MAIN_INPUTS.values() if inputs.get(name) is not None):
            self.media |= {(name, row.shape, hash(row.float().numpy().tobytes())) for row in inputs[name]}


@contextmanager
def watching():
    """It looks at the last step before the model in training, in inference, and before the encoders."""
    seen = Seen()
    step, generate, encode = Trainer.training_step, Batch.generate, MultimodalModel.encode_media

    def watched_step(trainer, model, inputs, *args, **kwargs):
        seen.prompts.add(tuple(inputs["input_ids"][0, : (inputs["labels"][0] != -100).nonzero()[0]].tolist()))
        return step(trainer, model, inputs, *args, **kwargs)

    def watched_generate(batch, *args, **kwargs):
        seen.prompts.add(tuple(batch.sequences[0].ids))
        return generate(batch, *args, **kwargs)

    def watched_encode(model, media, *args, **kwargs):
        seen.add_media(media)
        return encode(model, media, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "training_step", watched_step)
        patch.setattr(Batch, "generate", watched_generate)
        patch.setattr(MultimodalModel, "encode_media", watched_encode)
        yield seen


def run(*arguments):
    assert main(list(map(str, arguments))) == 0


@pytest.fixture
def files(tiny, shared, tmp_path, monkeypatch):
    """A file of each kind that the model takes, listed in `t.csv` without a question. The video has audio."""
    monkeypatch.chdir(tmp_path)
    pil_image(200, 90).save("a.png")
    pil_image(40, 60, 1).save("a.pdf", save_all=True, append_images=[pil_image(40, 60, 2)])
    files = {"video": shared / "media/snd.mp4", "audio": shared / "media/sine_24le.wav"}
    files = {kind: path for kind, path in files.items() if kind in tiny.modalities}
    files |= {"image": tmp_path / "a.png", "document": tmp_path / "a.pdf"}
    with open("t.csv", "w", newline="") as table:
        csv.writer(table).writerows([["file", "answer"], *([path, "cat"] for path in files.values())])
    return files


@pytest.mark.slow
def test_every_way_of_asking_gives_the_input_of_training(tiny, files, monkeypatch):
    options = {name: value for name, value in OPTIONS.items() if tiny.processor.takes(name)}
    system = [] if tiny.spec.name == "minicpm-v-2.0" else ["--system", SYSTEM]  # Its template has no such role.
    task = ["--prompt", PROMPT, *system, "--processor-kwargs", json.dumps(options)]
    with watching() as trained:
        run("train", tiny.folder, "t.csv", "--out", "run", *task, *ONE_STEP)
    assert len(trained.prompts) == len(files)
    texts = [
        tiny.processor.decode([index for index in ids if index < len(tiny.processor.tokenizer)])
        for ids in trained.prompts
    ]
    assert all(PROMPT in text and (SYSTEM in text or not system) for text in texts)
    assert sum("<|audio_bos|>" in text for text in texts) == 2 * ("audio" in files)  # The video is heard too.

    polyvlm.export("run", "export", check=False)
    parts = [{"type": kind, "path": str(path)} for kind, path in files.items()]

    def chat_in_python():
        model, processor = polyvlm.load("run")
        for part in parts:
            polyvlm.Chat(model, processor).send([part], max_new_tokens=1)

    def chat_command():
        lines = [line for path in files.values() for line in (f"/add {path}", "", "/reset")]
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        run("chat", "run", *ONE_TOKEN[:2])

    def server(name):
        with serving("run") as client:
            for kind, path in files.items():
                ask(client, about(path.read_bytes(), kind)[:1], model=name, max_tokens=1)

    ways = {
        "Chat": chat_in_python,
        "predict": lambda: list(polyvlm.predict(*polyvlm.load("run"), "t.csv", batch_size=1, max_new_tokens=1)),
        "the predict command": lambda: run("predict", "run", "t.csv", "--out", "1.jsonl", *ONE_TOKEN),
        "a checkpoint": lambda: run("predict", "run/checkpoint-1", "t.csv", "--out", "2.jsonl", *ONE_TOKEN),
        "the export": lambda: run("predict", "export", "t.csv", "--out", "3.jsonl", *ONE_TOKEN),
        "--task": lambda: run("predict", tiny.folder, "t.csv", "--task", "run", "--out", "4.jsonl", *ONE_TOKEN),
        "both sides of eval": lambda: run("eval", "run", "t.csv", "--metric", "exact", "--out", "scores", *ONE_TOKEN),
        "the chat command": chat_command,
        "the server": lambda: server("tiny"),
        "the server's base": lambda: server("base"),
        "a further run": lambda: run("train", "run", "t.csv", "--out", "more", *ONE_STEP),
    }
    for name, way in ways.items():
        with watching() as seen:
            way()
        assert (seen.prompts, seen.media) == (trained.prompts, trained.media), name
    assert Path("scores/base-predictions.jsonl").exists()

    conversations = json.dumps([[{"role": "user", "content": [part]}] for part in parts])
    subprocess.run([sys.executable, "-c", WITHOUT_POLYVLM, conversations], check=True)
    seen = Seen()
    for inputs in torch.load("inputs.pt"):
        seen.prompts.add(tuple(inputs["input_ids"][0].tolist()))
        seen.add_media(inputs)
    assert (seen.prompts, seen.media) == (trained.prompts, trained.media)
