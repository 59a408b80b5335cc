"""What the operator of a server decides, and the error that refuses a request."""

from dataclasses import dataclass
from pathlib import Path

from ..utils.defaults import BATCH_SIZE

BASE = "base"  # The name under which an adapter's base model is served.


@dataclass(frozen=True)
class ServerSettings:
    name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    allow_folder: tuple[Path, ...] = ()
    allow_host: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    max_request_mb: float = 32
    max_tokens: int = 4096
    max_queue: int = 32
    batch_size: int = BATCH_SIZE
    cache_mb: int = 1024
    checksum: str | None = None  # Of the model, so that a client can tell when another has taken its name.

    @property
    def max_request_bytes(self) -> int:
        return int(self.max_request_mb * 2**20)

    def check_size(self, size: int) -> None:
        if size > self.max_request_bytes:
            message = f"the request is larger than {self.max_request_mb:g} MiB. Send fewer or smaller files."
            raise Refusal(413, message, "request_too_large")


class Refusal(Exception):
    """A request that gets no reply. `body` is in OpenAI's error format."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
