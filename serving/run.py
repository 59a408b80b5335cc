"""One run of `polyvlm serve`: take the port, load the model, and serve until Ctrl-C."""

import json
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256

import uvicorn

from ..loading.identity import config_checksum, weights_identity
from ..loading.load import base_of, load_base_processor, load_config, load_model
from ..processors.core.limits import is_set, limits
from ..processors.core.processor import MultimodalProcessor
from ..utils.errors import InputError, printable
from .api import create_api
from .engine import Engine
from .guard import Guard, is_loopback
from .page import add_page
from .settings import BASE, ServerSettings

# A small request can unpack to a lot, so a server's limits are lower than the library's.
LIMITS = {"pixels": 50_000_000, "decoded_bytes": 2**30, "audio_seconds": 1800, "media_per_prompt": 64}
MOST_PROMPT_TOKENS = 32_768


def serve(
    model: str,
    processor: MultimodalProcessor,
    dtype: str,
    quantize: str | None,
    compile: bool | None,
    settings: ServerSettings,
) -> None:
    config = load_config(model).get_text_config()
    context = min(getattr(config, "max_position_embeddings", MOST_PROMPT_TOKENS), MOST_PROMPT_TOKENS)
    for name, value in (LIMITS | {"prompt_tokens": context}).items():
        if not is_set(name):
            setattr(limits, name, value)
    with _bind(settings) as listener:
        engine = load_engine(model, processor, dtype, quantize, compile, settings)
        try:
            with suppress(KeyboardInterrupt):
                create_server(engine, lambda: _announce(listener, settings)).run([listener])
        finally:
            engine.close()
            engine.join()


def load_engine(
    model: str,
    processor: MultimodalProcessor,
    dtype: str,
    quantize: str | None,
    compile: bool | None,
    settings: ServerSettings,
) -> Engine:
    """As in `polyvlm eval`, an adapter's base gets the adapter's task."""
    identity = [weights_identity(model), config_checksum(model), dtype, quantize]
    settings = replace(settings, checksum=sha256(json.dumps(identity).encode()).hexdigest()[:16])
    processors = {settings.name: processor}
    if base := base_of(model):
        processors[BASE] = load_base_processor(base, model, processor)
    return Engine(load_model(model, dtype, quantize, compile=compile), processors, settings)


def create_server(engine: Engine, on_start: Callable[[], None]) -> uvicorn.Server:
    app = create_api(engine)
    add_page(app, engine)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            on_start()

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            """uvicorn waits for open connections, so the replies end first."""
            engine.close()
            await super().shutdown(sockets)

    guarded = Guard(app, engine.settings)
    return Server(uvicorn.Config(guarded, log_level="warning", ws="none", timeout_graceful_shutdown=5))


def _bind(settings: ServerSettings) -> socket.socket:
    """This comes before the weights, which may take minutes. Connections are refused until the server listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    if os.name == "posix":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        place = f"port {settings.port} of {settings.host}"
        raise InputError(f"{place} cannot be used ({error.strerror}). Choose another `--port` or `--host`.") from None
    return listener


def _announce(listener: socket.socket, settings: ServerSettings) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    url = f"http://{host}:{listener.getsockname()[1]}"
    if not settings.api_key and not is_loopback(settings.host):
        print("Anyone who reaches this machine can use the model. `--api-key` prevents that.", file=sys.stderr)
    print(
        printable(f"Serving {settings.name}. The page is at {url} and the API at {url}/v1. Ctrl-C stops it."),
        flush=True,
    )
