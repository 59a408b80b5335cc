"""A request's messages with their media as bytes. Nothing after this step opens a file or an address."""

import os
from collections.abc import Collection, Iterable
from urllib.request import BaseHandler, Request, build_opener, url2pathname

from ..processors.core.messages import Message
from ..processors.media.download import download
from ..processors.media.sources import open_source
from ..utils.checkpoint_files import without_nones
from ..utils.errors import InputError, located
from .request import AudioPart, ChatRequest, FilePart, ImagePart, Part, TextPart, VideoPart
from .settings import ServerSettings


def read_messages(request: ChatRequest, settings: ServerSettings) -> list[Message]:
    """Media that the request names counts towards its size. An image of low detail gets the key `detail`."""
    size = 0

    def read(part: Part) -> str | dict[str, object]:
        nonlocal size
        if isinstance(part, TextPart):
            return part.text
        kind, url = _source_of(part)
        content = bytearray()
        for piece in _pieces(url, settings):
            settings.check_size(size := size + len(piece))
            content += piece
        pages = part.file.pages if isinstance(part, FilePart) else None
        detail = "low" if isinstance(part, ImagePart) and part.image_url.detail == "low" else None
        return without_nones({"type": kind, kind: bytes(content), "pages": pages, "detail": detail})

    messages = []
    for index, message in enumerate(request.messages):
        with located(f"message {index}"):
            role = message.role.replace("developer", "system")
            fields = message.model_dump(exclude_none=True, exclude={"content"})
            messages.append(fields | {"role": role, "content": list(map(read, message.content)) or [""]})
    return messages


def _source_of(part: ImagePart | VideoPart | AudioPart | FilePart) -> tuple[str, str]:
    """The type of message part that the processor takes, and the URL."""
    if isinstance(part, ImagePart):
        return "image", part.image_url.url
    if isinstance(part, VideoPart):
        return "video", part.video_url.url
    kind, data = ("audio", part.input_audio.data) if isinstance(part, AudioPart) else ("document", part.file.file_data)
    return kind, data if data.startswith("data:") else f"data:;base64,{data}"


def _pieces(url: str, settings: ServerSettings) -> Iterable[bytes]:
    scheme = url[:8].partition(":")[0].lower() if ":" in url[:8] else None
    if scheme in ("http", "https"):
        return download(url, build_opener(_OnlyHosts(settings.allow_host)).open)
    with open_source(url if scheme == "data" else _allowed_file(url, scheme, settings)) as file:
        return [file.read(settings.max_request_bytes + 1)]


def _allowed_file(url: str, scheme: str | None, settings: ServerSettings) -> str:
    """A file that is missing and one that is not allowed get the same message, so that it gives nothing away."""
    name = url2pathname(url[len("file:") :].removeprefix("//")) if scheme == "file" else url
    for folder in settings.allow_folder if name.isprintable() and len(name) < 4096 else ():
        path = os.path.realpath(folder / name)
        if path.startswith(os.path.join(folder, "")) and os.path.isfile(path):
            return path
    raise InputError(
        "its media is neither inline nor a file in a folder that `--allow-folder` names. Send it as a URL that begins "
        "like `data:image/png;base64,`."
    )


class _OnlyHosts(BaseHandler):
    """urllib shows it every request, and so also each redirect."""

    def __init__(self, hosts: Collection[str]) -> None:
        self.hosts = {host.lower() for host in hosts}

    def http_request(self, request: Request) -> Request:
        if request.type == "ftp" or (request.host or "").lower() not in self.hosts:
            raise InputError("its URL leads to a host that `--allow-host` does not name. Send the media as a data URL.")
        return request

    https_request = ftp_request = http_request
