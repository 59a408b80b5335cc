"""`predict` beside a loop over transformers' `generate`, and its memory: `python -m benchmarks.prediction`."""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_sample_images
from transformers import AutoModelForImageTextToText, AutoProcessor

import polyvlm
from polyvlm.utils.defaults import DEFAULT_MODEL
from tests.helpers import Checkpoint, encode, pil_image, user
from tests.tiny import TINY_MODELS

from .digits import load_digits
from .harness import HEADER, Side, Work, compare

SETTINGS: dict[str, Any] = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}
TOPICS = ("tea", "the moon", "a bicycle chain", "rain in the mountains", "bees", "an old bridge", "chess", "the sea")
QUESTIONS = ("Describe {}.", "What do you know about {}?", "Write a short poem about {}.", "Tell a child about {}.")


def works(count: int) -> Iterator[Work]:
    """SmolVLM's released weights in float32. Both sides start from messages and end with text."""
    model, processor = polyvlm.load(DEFAULT_MODEL, dtype="float32")
    stock = AutoModelForImageTextToText.from_pretrained(DEFAULT_MODEL, dtype=torch.float32).to(model.device)
    stock_processor = AutoProcessor.from_pretrained(DEFAULT_MODEL)
    options = {"do_image_splitting": False}

    def work(name: str, conversations: list[Any]) -> Work:
        replies: list[list[str]] = []

        def agree(texts: list[str]) -> None:
            replies.append([text.strip() for text in texts])
            if replies[-1] != replies[0]:
                raise SystemExit(f"{name}: the replies differ.")

        def ours() -> None:
            predictions = polyvlm.predict(model, processor, conversations, processor_kwargs=options, **SETTINGS)
            agree([prediction.text for prediction in predictions])

        def answer(conversation: Any) -> str:
            inputs = encode(stock_processor, conversation, processor_kwargs=options).to(stock.device)
            ids = stock.generate(**inputs, **SETTINGS)[0, inputs["input_ids"].shape[1] :]
            return stock_processor.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

        def loop() -> None:
            agree(list(map(answer, conversations)))

        return Work(name, lambda: ours, lambda: loop, target=3, units=len(conversations))

    texts = [question.format(topic) for question in QUESTIONS for topic in TOPICS]
    yield work("Text, per example", [[user(texts[index % len(texts)])] for index in range(count)])
    images = [{"type": "image", "image": one.image.convert("RGB")} for one in load_digits("validation")[:count]]
    yield work("One image, per example", [[user(image, "Describe this.")] for image in images])


def memory(counts: tuple[int, ...]) -> Iterator[str]:
    """The whole command on a small random model, whose weights would not hide a growth."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = Checkpoint.build(TINY_MODELS["smolvlm"], folder / "model").folder
        for index in range(max(counts)):
            pil_image(224, 224, index).save(folder / f"{index}.jpg")
        for count in counts:
            with (folder / "data.csv").open("w", newline="") as file:
                rows = ([f"{index}.jpg", f"Is this number {index}?"] for index in range(count))
                csv.writer(file).writerows([["image", "question"], *rows])
            arguments = [model, folder / "data.csv", "--out", folder / f"{count}.jsonl", "--max-new-tokens", "4"]
            process = subprocess.Popen([sys.executable, "-m", "polyvlm", "predict", *arguments], stdout=sys.stderr)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit("The command failed.")
            yield f"{count:,} examples: a peak of {usage.ru_maxrss / 1024:,.0f} MiB"


def reading_ahead(count: int, delay: float) -> Work:
    """Photos from a local server that waits `delay` seconds. `predict` reads ahead in a list, not in an iterator."""
    model, processor = polyvlm.load(DEFAULT_MODEL, compile=True)
    photo = Path(load_sample_images().filenames[1]).read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            time.sleep(delay)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + photo)

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    examples = [[user({"type": "image", "url": f"http://127.0.0.1:{server.server_port}/"}, "What is this?")]] * count
    options = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}}

    def side(wrap: Callable[[Any], Any]) -> Side:
        def work() -> None:
            settings: dict[str, Any] = {"batch_size": 1, "processor_kwargs": options, "max_new_tokens": 2}
            if not all(prediction.text for prediction in polyvlm.predict(model, processor, wrap(examples), **settings)):
                raise SystemExit("An example has no reply.")

        return lambda: work

    return Work(f"Files that take {delay:g} s, per example", side(list), side(iter), "In turn", units=count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "memory", "reading"))
    parser.add_argument("--examples", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if options.what == "memory":
        print(*memory((1_000, 10_000)), sep="\n")
        return
    print(HEADER)
    reading = (reading_ahead(options.examples, delay) for delay in (0, 0.2))
    for work in reading if options.what == "reading" else works(options.examples):
        print(compare(work, options.rounds, 0, 0).row(), flush=True)


if __name__ == "__main__":
    main()
