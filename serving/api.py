"""The routes of OpenAI's chat API."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from uuid import uuid4

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .engine import Engine
from .guard import error_response
from .job import Job, as_refusal
from .reply import choice_pieces, whole_choice
from .request import ChatRequest
from .settings import Refusal

_UPLOAD_SECONDS = 120  # A request holds a place in the queue while its body arrives.
_LEFT = 499  # No one reads this status, but the log shows it.


def create_api(engine: Engine) -> FastAPI:
    app, started = FastAPI(openapi_url=None), int(time.time())

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        return error_response(refusal)

    @app.get("/health")
    async def health() -> dict[str, str | int]:
        return {"status": "ok", **engine.counts()}

    def entry(name: str) -> dict[str, object]:
        """With the `task`, a client such as `polyvlm eval` can read a table as the model needs it."""
        task = asdict(replace(engine.processors[name].task, checkpoint_options={}))
        standard = {"id": name, "object": "model", "created": started, "owned_by": "polyvlm"}
        return standard | {"task": task, "checksum": engine.settings.checksum}

    @app.get("/v1/models")
    async def models() -> dict[str, object]:
        return {"object": "list", "data": list(map(entry, engine.processors))}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, object]:
        if name not in engine.processors:
            raise Refusal(404, "there is no model of that name. GET /v1/models lists them.", "model_not_found")
        return entry(name)

    @app.post("/v1/chat/completions")
    async def complete(http: Request) -> Response:
        with engine.admit() as job:
            request = await asyncio.to_thread(ChatRequest.parse, await read_body(http))
            watcher = asyncio.create_task(_end_when_left(http, job))
            await engine.start(job, request)
            head: dict[str, object] = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time.time()), "model": job.model}
            if request.stream:
                events = _events(job, request, head)
                ending = BackgroundTask(_finish, job, watcher)
                return StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream", ending)
            choice = whole_choice([choice async for choice in choice_pieces(job, request)])
            return JSONResponse(head | {"object": "chat.completion", "choices": [choice], "usage": job.usage()})

    @app.api_route("/v1/{path:path}", methods=["GET", "POST", "PUT", "DELETE"])
    async def unknown() -> None:
        raise Refusal(404, "this server has only POST /v1/chat/completions and GET /v1/models.")

    return app


async def read_body(http: Request) -> bytes:
    try:
        return await asyncio.wait_for(http.body(), _UPLOAD_SECONDS)
    except TimeoutError:
        raise Refusal(408, f"the request did not arrive within {_UPLOAD_SECONDS} seconds.") from None
    except HTTPException as error:
        raise Refusal(error.status_code, error.detail, "request_too_large") from None
    except ClientDisconnect:
        raise Refusal(_LEFT, "the client has left.") from None


async def _end_when_left(http: Request, job: Job) -> None:
    """The server also reports a disconnect once the response is complete, so this always ends."""
    while (await http.receive())["type"] != "http.disconnect":
        pass
    job.refuse(Refusal(_LEFT, "the client has left."))


async def _finish(job: Job, watcher: asyncio.Task[None]) -> None:
    job.cancel()
    watcher.cancel()


async def _events(job: Job, request: ChatRequest, head: dict[str, object]) -> AsyncIterator[str]:
    def event(content: object) -> str:
        return f"data: {json.dumps(content)}\n\n"

    head = head | {"object": "chat.completion.chunk"}
    try:
        async for choice in choice_pieces(job, request):
            yield event(head | {"choices": [choice]})
    except Exception as error:
        yield event(as_refusal(error).body)
        return
    if request.stream_options.include_usage:
        yield event(head | {"choices": [], "usage": job.usage()})
    yield "data: [DONE]\n\n"
