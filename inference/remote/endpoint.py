"""The connection to one server: who gets its key, what counts as a failure, and when a request is tried again."""

import asyncio
import re
import time
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from os import environ
from typing import Any, Self, TypeVar
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import openai

from ...processors.media.download import hide_credentials
from ...utils.errors import InputError

Result = TypeVar("Result")

TRIES = 5
_FIRST_WAIT = 0.5  # Seconds. It doubles with each try.
_LONGEST_WAIT = 600  # A server that asks for more with `Retry-After` stops the run.
_CONNECT_SECONDS = 10
_LONGEST_MESSAGE = 400
_SHORTEST_SECRET = 4  # Hiding a shorter text, such as the "1" of "?v=1", would garble messages.
# The client adds headers from the environment, such as OPENAI_ORG_ID. Only these leave the machine.
_HEADERS = ("host", "accept", "accept-encoding", "content-type", "content-length", "user-agent")


class ServerError(InputError):
    """No request can succeed, so the run stops."""


class Refused(InputError):
    """The server does not take this request, and would not on another try."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Failed(InputError):
    """The request got no whole answer. Another try may."""


@dataclass(frozen=True)
class Address:
    """A server's URL with its key. Messages and files get only `name`, which holds no credentials."""

    url: str = field(repr=False)
    api_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        try:
            parts = self.parts
            is_valid = bool(parts.hostname) and parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment
        except ValueError:
            is_valid = False
        if not is_valid or re.search(r"[\x00-\x20]", self.url):
            raise InputError("the server's URL is not valid. Write it like http://127.0.0.1:8000/v1.")
        if self.api_key is not None and not re.fullmatch(r"[!-~]([ -~]*[!-~])?", self.api_key):
            raise InputError("the API key is empty, or has characters that a header cannot hold. Check `--api-key`.")
        if self.api_key and "@" in parts.netloc:
            raise InputError("the server's URL has a password, which does not go with an API key. Keep one.")

    @property
    def parts(self) -> SplitResult:
        return urlsplit(self.url)

    @property
    def origin(self) -> str:
        return f"{self.parts.scheme}://{self.parts.netloc.rpartition('@')[2].lower()}"

    @property
    def name(self) -> str:
        return self.origin + self.parts.path.rstrip("/").removesuffix("/chat/completions")

    @property
    def authorization(self) -> str | None:
        """OPENAI_API_KEY is for OpenAI alone."""
        if "@" in self.parts.netloc:
            pair = unquote(f"{self.parts.username}:{self.parts.password or ''}")
            return f"Basic {b64encode(pair.encode()).decode()}"
        key = self.api_key or (environ.get("OPENAI_API_KEY") if self.origin == "https://api.openai.com" else None)
        return f"Bearer {key.strip()}" if key else None

    def without_secrets(self, text: str) -> str:
        """A server's message may quote what it was sent."""
        in_url = [self.parts.username, self.parts.password, *re.findall(r"[^&=]+(?=&|$)", self.parts.query)]
        secrets = {(self.authorization or "").partition(" ")[2], *filter(None, in_url)}
        for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        return hide_credentials(text)


class Endpoint:
    """An `async with` block holds its connections."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address, self.timeout = address, timeout
        self._in_flight = 0
        # A proxy could read a request over plain HTTP, and so only one over HTTPS takes that of the environment.
        http_client = openai.DefaultAsyncHttpxClient(
            follow_redirects=False,
            trust_env=address.parts.scheme == "https",
            event_hooks={"request": [self._set_headers]},
        )
        self._client = openai.AsyncOpenAI(
            base_url=address.name,
            api_key="unused",
            default_query=dict(parse_qsl(address.parts.query, keep_blank_values=True)),
            timeout=openai.Timeout(None, connect=_CONNECT_SECONDS),
            max_retries=0,  # Its own would not cover a reply that is cut or that trickles.
            http_client=http_client,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def request(
        self, path: str, body: Mapping[str, object] | None, read: Callable[[bytes], Result], tries: int = TRIES
    ) -> Result:
        """POST `body`, or GET without one. `read` gets the answer, and raises `Failed` if that is not whole."""
        failures = 0
        failure: InputError
        while True:
            wait, is_counted = _FIRST_WAIT * 2**failures, True
            try:
                return read(await self._send(path, body))
            except Failed as error:
                failure = error
            except TimeoutError:
                failure = Failed(f"no answer came within {self.timeout:g} seconds (`--timeout`)")
            except openai.APIConnectionError as error:
                failure = self._connection_failure(error)
            except openai.APIStatusError as error:
                failure, wait = self._status_failure(error), max(wait, self._retry_after(error.response.headers))
                # A server that is busy with this run's other requests will have room again.
                is_counted = error.status_code != 429 or not self._in_flight
            if (failures := failures + is_counted) == tries:
                raise type(failure)(f"{failure}, in {tries} tries.")
            await asyncio.sleep(wait)

    async def _send(self, path: str, body: Mapping[str, object] | None) -> bytes:
        self._in_flight += 1
        try:
            async with asyncio.timeout(self.timeout):
                if body is None:
                    return await self._client.get(path, cast_to=bytes)
                return await self._client.post(path, body=body, cast_to=bytes)
        finally:
            self._in_flight -= 1

    async def _set_headers(self, request: Any) -> None:
        for name in set(request.headers) - set(_HEADERS):
            del request.headers[name]
        if authorization := self.address.authorization:
            request.headers["Authorization"] = authorization

    def _connection_failure(self, error: openai.APIConnectionError) -> InputError:
        kind = type(error.__cause__).__name__
        cause = self.quote(str(error.__cause__) or kind)
        if kind.startswith(("Connect", "Proxy")):
            return ServerError(f"{self.address.name} cannot be reached ({cause})")
        return Failed(f"the connection broke ({cause})")

    def _status_failure(self, error: openai.APIStatusError) -> Failed:
        """Raise the error for a status that another try would not change."""
        name, status = self.address.name, error.status_code
        if status == 401:  # Its message may quote a part of the key.
            cause = "does not accept the key" if self.address.authorization else "needs a key"
            raise ServerError(f"{name} {cause}. Pass the right one as `--api-key`.") from None
        if status < 400:
            target = self.quote(error.response.headers.get("location", "elsewhere"))
            raise ServerError(
                f"{name} redirects to {target}, which is not followed. Pass the server's own URL."
            ) from None
        text = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        message = f"the server answered {status} ({self.quote(str(text or 'no message'))})"
        if status in (408, 409, 429) or (status >= 500 and status != 501):
            return Failed(message)
        raise Refused(f"{message}.", status) from None

    def _retry_after(self, headers: Mapping[str, str]) -> float:
        text, seconds = headers.get("retry-after", ""), 0.0
        with suppress(ValueError, OverflowError):
            is_number = text.replace(".", "", 1).isdigit()
            seconds = float(text) if is_number else parsedate_to_datetime(text).timestamp() - time.time()
        if seconds > _LONGEST_WAIT:
            raise ServerError(f"{self.address.name} takes no requests for the next {seconds:,.0f} seconds.") from None
        return seconds

    def quote(self, text: str) -> str:
        """The server's `text`, as it may stand in a message."""
        return " ".join(self.address.without_secrets(text).split())[:_LONGEST_MESSAGE].rstrip(".")
