"""The routes of the web page. It is the files in `static/`, and asks its questions through the API."""

import math
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Request, Response

from ..processors.core.limits import limits
from .api import read_body
from .engine import Engine
from .examples import EXAMPLES, draw_images
from .inspection import Inspection, Inspector
from .settings import BASE, Refusal

# `mimetypes` asks the registry on Windows, which may call a script plain text, and then no browser runs it.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".png": "image/png"}
_STATED_LIMITS = ("pixels", "document_pages", "media_per_prompt", "audio_seconds", "video_seconds")


def add_page(app: FastAPI, engine: Engine) -> None:
    inspector = Inspector(engine.processors[engine.settings.name], engine.modalities)
    contents = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()} | draw_images()

    @app.get("/page/static/{name}")
    async def static(name: str) -> Response:
        if name not in contents:
            raise Refusal(404, "the page has no such file.")
        return Response(contents[name], 200, {"Cache-Control": "no-cache"}, _MEDIA_TYPES[PurePath(name).suffix])

    @app.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return await static("index.html")

    @app.get("/page/settings")
    async def settings() -> dict[str, object]:
        return _page_settings(engine)

    @app.post("/page/inspect", response_model=None)
    async def inspect(http: Request) -> Inspection:
        with engine.admit() as job:  # A file that waits to be read counts towards the queue's limit.
            inspection = await inspector.inspect(await read_body(http))
            job.cancel()
        return inspection


def _page_settings(engine: Engine) -> dict[str, object]:
    task, server, defaults = engine.task, engine.settings, engine.model.generation_config
    stated = {name: value for name in _STATED_LIMITS if math.isfinite(value := getattr(limits, name))}
    return {
        "model": server.name,
        "base": BASE if BASE in engine.processors else None,
        "modalities": engine.modalities,
        "task": {
            "prompt": task.prompt,
            "prompt_prefix": task.prompt_prefix,
            "system": task.system,
            "fields": task.fields,
            "choices": task.choices,
            "has_schema": task.schema is not None,
        },
        "sampling": {
            "temperature": (defaults.temperature or 1) if defaults.do_sample else 0,
            "top_p": defaults.top_p or 1,
            "max_tokens": engine.default_max_tokens,
        },
        "limits": stated | {"request_bytes": server.max_request_bytes, "max_tokens": server.max_tokens},
        "examples": [example for example in EXAMPLES if "image" not in example or "image" in engine.modalities],
    }
