"""`polyvlm serve` under load, and its memory over time: `python -m benchmarks.serving`.

Further arguments, such as `--no-compile`, go to `polyvlm serve`.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from openai import OpenAI
from PIL import Image
from sklearn.datasets import load_sample_image

from polyvlm.utils.defaults import BATCH_SIZE, DEFAULT_MODEL
from tests.helpers import Checkpoint
from tests.serving.common import about, ask, client_of, command, png, text, wait_until
from tests.tiny import TINY_MODELS

from .prediction import QUESTIONS, TOPICS

CLIENTS, TOKENS, REPEATS = 8, 64, 5
SHORT = "What is the capital of France? Answer with one word."
# A schema keeps a reply from ending.
ENDLESS = {"type": "json_schema", "json_schema": {"name": "story", "schema": {"type": "string", "minLength": 50_000}}}
LOADS = {
    "Text": [question.format(topic) for question in QUESTIONS[:2] for topic in TOPICS],
    "One image": [
        [about(png(seed))[0], {"type": "text", "text": "Describe this in detail."}] for seed in range(CLIENTS)
    ],
}


@contextmanager
def served(*options: str) -> Iterator[OpenAI]:
    with command(DEFAULT_MODEL, "--dtype", "float32", *options) as (url, _):
        client = client_of(url)
        text(client, "Warm up.", response_format=ENDLESS)
        yield client


def throughput(client: OpenAI, contents: Sequence[object], clients: int) -> tuple[float, list[str]]:
    """Tokens per second, and the replies. Each client sends its next request when it has the last one's reply."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(partial(ask, client, max_tokens=TOKENS), contents))
    rate = sum(answer.usage.completion_tokens for answer in answers) / (time.perf_counter() - start)
    return rate, [answer.choices[0].message.content for answer in answers]


def speed(options: Sequence[str]) -> None:
    """The cache is off, since the eight clients send the images that the single one has sent."""
    with served("--cache-mb", "0", "--processor-kwargs", '{"do_image_splitting": false}', *options) as client:
        for name, contents in LOADS.items():
            (solo, expected), (rate, replies) = (throughput(client, contents, clients) for clients in (1, CLIENTS))
            print(
                f"{name}: {solo:.1f} tokens/s for one client and {rate:.1f} for {CLIENTS}, which is {rate / solo:.2f} "
                f"times as many. {sum(map(str.__eq__, replies, expected))} of {len(contents)} equal the solo replies."
            )


def latency(options: Sequence[str]) -> None:
    """A short request alone and behind others, and the first token of a question about a photo and of a follow-up."""
    with served(*options) as client:
        solo, expected = short_request(client)
        print(f"A short request alone: {solo:.2f} s.")

        def behind(what: str) -> None:
            seconds, replies = short_request(client)
            print(f"Behind {what}: {seconds:.2f} s, {seconds / solo:.1f} times. Equal replies: {replies == expected}.")

        for count in (1, BATCH_SIZE):
            with long_replies(client, count):
                behind(f"{count} long {'reply' if count == 1 else 'replies'}")

        question = [{"role": "user", "content": photo("flower.jpg")}]
        first, reply = first_token(client, question)
        follow_up = [*question, {"role": "assistant", "content": reply}, {"role": "user", "content": "Which colour?"}]
        second, reply = first_token(client, follow_up)
        print(f"First token: {first:.2f} s, and {second:.2f} s for a follow-up, {first / second:.0f} times as soon.")
        # The server knows no conversation whose first message has other parts, so it reads the same prompt anew.
        follow_up[0] = {"role": "user", "content": [*photo("flower.jpg"), {"type": "text", "text": ""}]}
        anew, same = first_token(client, follow_up)
        print(f"With the features but no prefix: {anew:.2f} s. Equal replies: {same == reply}.")

        with ask(client, photo("china.jpg"), stream=True):
            wait_until(lambda: client.get(f"{client.url}/health", cast_to=object)["running"])
            behind("a photo of 13 tiles")


def short_request(client: OpenAI) -> tuple[float, set[str]]:
    """The median time, and the replies. The pauses keep the requests from being one stream."""
    times, replies = [], set()
    for _ in range(REPEATS):
        time.sleep(0.3)
        start = time.perf_counter()
        replies.add(text(client, SHORT, max_tokens=TOKENS))
        times.append(time.perf_counter() - start)
    return median(times), replies


@contextmanager
def long_replies(client: OpenAI, count: int) -> Iterator[None]:
    """Each of them has written 64 pieces when the block begins, and is cancelled when it ends."""
    options = {"stream": True, "max_tokens": 4096, "response_format": ENDLESS}
    with ExitStack() as stack:
        streams = [stack.enter_context(ask(client, f"Write story {index}.", **options)) for index in range(count)]
        for stream in streams:
            for _ in range(TOKENS):
                next(stream)
        yield


def photo(name: str) -> list[dict[str, object]]:
    Image.fromarray(load_sample_image(name)).save(file := io.BytesIO(), "JPEG")
    return about(file.getvalue())


def first_token(client: OpenAI, messages: Sequence[object]) -> tuple[float, str]:
    """The time until the first piece of text, and the whole reply."""
    start = time.perf_counter()
    chunks = ask(client, None, messages=messages, max_tokens=32, stream=True)
    pieces = [(time.perf_counter(), piece) for chunk in chunks if (piece := chunk.choices[0].delta.content)]
    return pieces[0][0] - start, "".join(piece for _, piece in pieces)


def memory(options: Sequence[str]) -> None:
    """On a small random model, whose weights would not hide a growth. Half of the requests are streamed."""
    with tempfile.TemporaryDirectory() as folder:
        model = Checkpoint.build(TINY_MODELS["smolvlm"], Path(folder)).folder
        with command(model, *options) as (url, process), ThreadPoolExecutor(CLIENTS) as pool:
            client = client_of(url)

            def request(index: int) -> Any:
                return text(client, about(png(index)), stream=index % 2 == 0)

            for start in range(0, 1000, 100):
                list(pool.map(request, range(start, start + 100)))
                print(f"{start + 100:,} requests: {psutil.Process(process.pid).memory_info().rss / 2**20:,.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    benchmarks: dict[str, Callable[[Sequence[str]], None]] = {"speed": speed, "latency": latency, "memory": memory}
    parser.add_argument("what", choices=benchmarks)
    arguments, serve_options = parser.parse_known_args()
    benchmarks[arguments.what](serve_options)
