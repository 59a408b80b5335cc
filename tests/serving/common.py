"""Starting real servers, and writing requests for them."""

import base64
import io
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import openai
import torch
from peft import get_peft_model

import polyvlm
from polyvlm.loading.load import load_processor
from polyvlm.serving.run import create_server, load_engine
from polyvlm.serving.settings import ServerSettings

from ..helpers import pil_image


@contextmanager
def serving(folder, compile=False, **settings):
    """A client for the API in a thread of this process, with the server's `engine` and `url` on it."""
    engine = load_engine(
        str(folder), load_processor(str(folder)), "float32", None, compile, ServerSettings("tiny", **settings)
    )
    server = create_server(engine, lambda: None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = client_of(f"http://127.0.0.1:{listener.getsockname()[1]}", settings.get("api_key"))
        client.engine = engine
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with client:
                yield client
        finally:
            engine.close()
            server.should_exit = True
            thread.join()
            engine.join()


@contextmanager
def command(model, *options):
    """The URL and the process of `polyvlm serve`."""
    arguments = [sys.executable, "-m", "polyvlm", "serve", str(model), "--port", "0", *options]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield re.search(r"http://\S+", line)[0], process
        finally:
            process.send_signal(signal.SIGINT)


def save_adapter(checkpoint, folder):
    """A random adapter that changes the replies of `checkpoint`."""
    torch.manual_seed(0)
    model = checkpoint.load()
    config = polyvlm.lora_config(model, ("language", "vision"), init_lora_weights=False, lora_alpha=99)
    get_peft_model(model, config).save_pretrained(folder)
    return folder


def client_of(url, key=None):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=300)
    client.url = url
    return client


def ask(client, content, **options):
    defaults = {"model": "tiny", "temperature": 0, "max_tokens": 6, "messages": [{"role": "user", "content": content}]}
    return client.chat.completions.create(**defaults | options)


def text(client, content, **options):
    answer = ask(client, content, **options)
    if options.get("stream"):
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
    return answer.choices[0].message.content


def png(seed=0):
    pil_image(40, 30, seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def about(source, kind="image"):
    """The content of a question about a URL, or about bytes."""
    data = base64.b64encode(source).decode() if isinstance(source, bytes) else None
    if kind == "audio":
        part = {"type": "input_audio", "input_audio": {"data": data or source, "format": "wav"}}
    elif kind == "document":
        part = {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{data}"}}
    else:
        part = {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:{kind}/x;base64,{data}" if data else source}}
    return [part, {"type": "text", "text": "What is this?"}]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
