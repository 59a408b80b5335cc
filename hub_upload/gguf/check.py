"""Asking llama.cpp's server and the source the same question about an image."""

import base64
import io
import json
import secrets
import socket
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import torch
from PIL import Image, ImageDraw

from ...loading.load import load_model
from ...processors.core.processor import MultimodalProcessor
from ...utils.errors import printable
from ..check import SKIP
from ..source import SourceModel
from .prompts import MODEL, PROJECTOR

_NEW_TOKENS = 24
_LOADING_SECONDS, _REPLY_SECONDS = 600, 1800  # Enough for a large model on a CPU.


class Reply(NamedTuple):
    text: str
    prompt_tokens: int


def check_in_llama_cpp(
    server: str, flags: Sequence[str], draft: Path, source: SourceModel, processor: MultimodalProcessor, dtype: str
) -> str:
    """Raise if llama.cpp cannot answer, and warn if it answers otherwise. Returns a sentence with the result."""
    image, question = _sample_image(), processor.task.prompt or processor.task.prompt_prefix or "Describe this image."
    expected = _ask_source(source, processor, image, question, dtype)
    files = ["--model", str(draft / MODEL), "--mmproj", str(draft / PROJECTOR)]
    with _serving([server, *files, *flags, "--ctx-size", str(2 * expected.prompt_tokens + 4096)]) as send:
        reply = _ask_server(send, image, question)
    if reply == expected:
        return f"In llama.cpp, a question about an image has the source's {reply.prompt_tokens} tokens and its reply."
    sizes = "the same number of tokens"
    if reply.prompt_tokens != expected.prompt_tokens:
        sizes = f"{reply.prompt_tokens} tokens instead of {expected.prompt_tokens}"
    result = f"In llama.cpp, a question about an image has {sizes}, and gets "
    result += "the source's reply." if reply.text == expected.text else "another reply than from the source."
    replies = "" if reply.text == expected.text else f" It is {reply.text!r}, and the source's is {expected.text!r}."
    warnings.warn(printable(f"{result}{replies} Score the export before you rely on it."), stacklevel=5)
    return result


def _sample_image() -> Image.Image:
    """It is wide, so that it takes few tiles."""
    image = Image.new("RGB", (900, 280), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((30, 50, 210, 230), "red")
    draw.multiline_text((260, 30), "CORNER BAKERY\n14 March 2021\nTotal 12.50", "black", font_size=60, spacing=16)
    return image


def _ask_source(
    source: SourceModel, processor: MultimodalProcessor, image: Image.Image, question: str, dtype: str
) -> Reply:
    model: Any = load_model(str(source.weights), dtype, device_map="cpu")
    if source.is_adapter:
        model.load_adapter(str(source.files.folder))
    content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    sequence = processor.encode_conversation([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor.collate([sequence], "left").to(getattr(torch, dtype))
    ids = model.generate(**inputs, do_sample=False, repetition_penalty=1.0, max_new_tokens=_NEW_TOKENS)
    return Reply(processor.text_encoder().decode_reply(ids[0, len(sequence.ids) :].tolist()).strip(), len(sequence.ids))


def _messages(image: Image.Image, question: str) -> list[dict[str, Any]]:
    """They have no system prompt, since the export's template must add that."""
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


def _ask_server(send: partial[Any], image: Image.Image, question: str) -> Reply:
    options = {"temperature": 0, "repeat_penalty": 1, "max_tokens": _NEW_TOKENS, "reasoning_format": "none"}
    answer = send("/v1/chat/completions", {"messages": _messages(image, question), **options})
    return Reply((answer["choices"][0]["message"]["content"] or "").strip(), answer["usage"]["prompt_tokens"])


@contextmanager
def _serving(command: list[str]) -> Iterator[partial[Any]]:
    """Run the server for this machine only, behind a key. Yields a function that sends it a request."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, key = free.getsockname()[1], secrets.token_hex()
    send = partial(_send, port, key)
    command += ["--host", "127.0.0.1", "--port", str(port), "--api-key", key, "--no-warmup"]
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            _wait_until_ready(process, send)
            yield send
        except OSError as error:
            log.seek(0)
            errors = [line.strip() for line in log if "error" in line.lower() or "failed" in line.lower()]
            cause = error.read().decode(errors="replace") if isinstance(error, HTTPError) else [*errors, error][0]
            raise RuntimeError(
                f"the export failed its check in {command[0]}, and nothing was written: {cause}. {SKIP}"
            ) from error
        finally:
            process.kill()


def _wait_until_ready(process: subprocess.Popen[bytes], send: partial[Any]) -> None:
    deadline = time.monotonic() + _LOADING_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):  # It does not listen yet, or is still loading.
            send("/health", None)
            return
        time.sleep(0.2)
    raise OSError("it did not load the model")


def _send(port: int, key: str, path: str, body: dict[str, Any] | None) -> Any:
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = Request(f"http://127.0.0.1:{port}{path}", (body and json.dumps(body).encode()) or None, headers)
    with build_opener(ProxyHandler({})).open(request, timeout=_REPLY_SECONDS) as response:
        return json.load(response)
