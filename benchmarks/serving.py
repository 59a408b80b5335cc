"""`polyvlm serve` with one client and with eight, and its memory over time: `python -m benchmarks.serving`."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from polyvlm.utils.defaults import DEFAULT_MODEL
from tests.helpers import Checkpoint
from tests.serving.common import about, ask, client_of, command, png, text
from tests.tiny import TINY_MODELS

from .prediction import QUESTIONS, TOPICS

CLIENTS, TOKENS = 8, 64


def speed() -> None:
    """Each client sends its next request when it has the last one's reply."""
    texts = [question.format(topic) for question in QUESTIONS[:2] for topic in TOPICS]
    images = [[about(png(seed))[0], {"type": "text", "text": "Describe this in detail."}] for seed in range(CLIENTS)]
    with command(DEFAULT_MODEL, "--dtype", "float32", "--processor-kwargs", '{"do_image_splitting": false}') as (
        url,
        _,
    ):
        answer = partial(ask, client_of(url), max_tokens=TOKENS)
        answer("Warm up.")
        for name, contents in (("Text", texts), ("One image", images)):
            rates, replies = [], []
            for clients in (1, CLIENTS):
                start = time.perf_counter()
                with ThreadPoolExecutor(clients) as pool:
                    answers = list(pool.map(answer, contents))
                rates.append(sum(one.usage.completion_tokens for one in answers) / (time.perf_counter() - start))
                replies.append([one.choices[0].message.content for one in answers])
            same = sum(map(str.__eq__, *replies))
            print(
                f"{name}: {rates[0]:.1f} tokens/s for one client and {rates[1]:.1f} for {CLIENTS}, which is "
                f"{rates[1] / rates[0]:.2f} times as many. {same} of {len(contents)} replies equal the solo ones."
            )


def memory() -> None:
    """On a small random model, whose weights would not hide a growth. Half of the requests are streamed."""
    with tempfile.TemporaryDirectory() as folder:
        model = Checkpoint.build(TINY_MODELS["smolvlm"], Path(folder)).folder
        with command(model) as (url, process), ThreadPoolExecutor(CLIENTS) as pool:
            client = client_of(url)

            def request(index: int) -> Any:
                return text(client, about(png(index)), stream=index % 2 == 0)

            for start in range(0, 1000, 100):
                list(pool.map(request, range(start, start + 100)))
                print(f"{start + 100:,} requests: {psutil.Process(process.pid).memory_info().rss / 2**20:,.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "memory"))
    {"speed": speed, "memory": memory}[parser.parse_args().what]()
