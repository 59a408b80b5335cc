"""What every request passes first, be it for the API or for the page: the key, its origin and its size."""

import re
from base64 import b64decode
from contextlib import suppress
from ipaddress import ip_address
from secrets import compare_digest
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .settings import Refusal, ServerSettings

_ROUTES = re.compile(r"/(|health|v1/.*|page/.*)")
# The page runs only its own scripts, and loads nothing from elsewhere, whatever a reply says.
_POLICY = (
    "default-src 'self'; img-src 'self' data:; media-src blob:; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'self'"
)


def error_response(refusal: Refusal, is_page: bool = False) -> JSONResponse:
    challenge = 'Basic realm="polyvlm: the API key is the password", charset="UTF-8"' if is_page else "Bearer"
    headers = {401: {"WWW-Authenticate": challenge}, 429: {"Retry-After": "1"}}
    return JSONResponse(refusal.body, refusal.status, headers.get(refusal.status))


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ip_address(host or "").is_loopback
    return False


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self.app, self.settings = app, settings
        # It comes before the checks, since a browser's preflight has no key, and a web application must read errors.
        self._cors = CORSMiddleware(
            self._guarded,
            allow_origins=settings.allow_origin,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("Retry-After",),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        is_shared = self._is_allowed_origin(scope["path"], Headers(scope=scope))
        await (self._cors if is_shared else self._guarded)(scope, receive, send)

    def _is_allowed_origin(self, path: str, headers: Headers) -> bool:
        """Another site gets only the API, and never with the password that the browser keeps for the page."""
        is_named = "origin" in headers and self._cors.is_allowed_origin(headers["origin"])
        return is_named and path.startswith("/v1/") and not headers.get("authorization", "").lower().startswith("basic")

    async def _guarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            try:
                self.settings.check_size(size := size + len(message.get("body", b"")))
            except Refusal as refusal:
                raise HTTPException(refusal.status, str(refusal)) from None
            return message

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("Content-Security-Policy", _POLICY)
            await send(message)

        try:
            self._check(scope["path"], Headers(scope=scope))
        except Refusal as refusal:
            return await error_response(refusal, not scope["path"].startswith("/v1/"))(scope, receive, send)
        await self.app(scope, receive_within_limit, send_with_policy)

    def _check(self, path: str, headers: Headers) -> None:
        key, host = self.settings.api_key, headers.get("host", "")
        if key and path != "/health" and not compare_digest(_given_key(headers), key.encode()):
            raise Refusal(401, "the API key is missing or wrong.", "invalid_api_key")
        # A site that the operator visits can make the browser send requests here, also under a name of its own.
        is_foreign = True
        with suppress(ValueError):
            is_renamed = not key and is_loopback(self.settings.host) and not is_loopback(urlsplit(f"//{host}").hostname)
            is_other_site = "origin" in headers and urlsplit(headers["origin"]).netloc != host
            is_foreign = is_renamed or (is_other_site and not self._is_allowed_origin(path, headers))
        if is_foreign:
            remedy = "`--allow-origin` lets one in. Behind a proxy, set `--api-key`."
            raise Refusal(403, f"this server takes no requests from other sites. {remedy}")
        if not _ROUTES.fullmatch(path):
            raise Refusal(404, "there is nothing at this path. The API is under /v1.")
        self.settings.check_size(int(headers.get("content-length", 0)))


def _given_key(headers: Headers) -> bytes:
    """A program sends it as a bearer token, and a browser as the password."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
