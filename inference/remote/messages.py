"""A conversation in OpenAI's format, with its media inline. The server gets the pixels that a local model would get."""

import io
import wave
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from ...processors.core.documents import expand_documents
from ...processors.core.messages import Media, Message, parse_messages
from ...processors.core.task import Task
from ...processors.media.audio import load_audio
from ...processors.media.image import load_image
from ...processors.media.sources import describe, holds_samples, open_source
from ...processors.media.video import holds_frames
from ...utils.errors import InputError, located

_SAMPLING_RATE = 16_000
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # The markers of EXIF, XMP, color profiles, comments and the like.


def openai_messages(question: Sequence[Mapping[str, object]], task: Task, reads_any_file: bool) -> list[Message]:
    """`question` as `task` asks it. A server that `reads_any_file` as polyvlm does gets images and audio unchanged."""
    converted = []
    for message in task.complete(expand_documents(parse_messages(question))):
        if message.get("tool_calls") or message["role"] == "tool":
            raise InputError("it has tool calls, which are not sent to a server. Ask a local model.")
        parts = message["content"]
        is_text = len(parts) == 1 and isinstance(parts[0], str)
        content = parts[0] if is_text else [_part(part, reads_any_file) for part in parts]
        converted.append({"role": message["role"], "content": content})
    return converted


def _part(part: str | Media, reads_any_file: bool) -> dict[str, object]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.options:
        raise InputError(f"a server cannot be given the option `{min(part.options)}` of one part. Leave it out.")
    if part.modality == "video":
        if holds_frames(part.source):
            raise InputError("a server takes a video only as a file, and not as frames. Save it as one.")
        return {"type": "video_url", "video_url": {"url": _data_url("video/mp4", _read(part))}}
    if part.modality == "audio":
        content = _read(part) if reads_any_file and not holds_samples(part.source) else _wav(part.source)
        return {"type": "input_audio", "input_audio": {"data": b64encode(content).decode(), "format": "wav"}}
    return {"type": "image_url", "image_url": {"url": _image_url(part, reads_any_file)}}


def _image_url(part: Media, reads_any_file: bool) -> str:
    """Servers differ in what they make of rotation and transparency, so an image goes upright and opaque."""
    image, content = part.loaded or load_image(part.source), b""
    if not isinstance(part.source, Image.Image) and not holds_samples(part.source):
        content = _read(part)
    if content and reads_any_file:
        return _data_url("application/octet-stream", content)
    if jpeg := _plain_jpeg(content, image):
        return _data_url("image/jpeg", jpeg)
    image.save(file := io.BytesIO(), "PNG", compress_level=3)
    return _data_url("image/png", file.getvalue())


def _plain_jpeg(content: bytes, image: Image.Image) -> bytes | None:
    """The JPEG without its metadata, if that shows just `image`. As a PNG it would be several times as large."""
    if not content.startswith(_JPEG_START):
        return None
    segments, start = [_JPEG_START], len(_JPEG_START)
    with suppress(OSError, ValueError, IndexError, Image.DecompressionBombError):
        while not content.startswith(_JPEG_SCAN, start):
            stop = start + 2 + int.from_bytes(content[start + 2 : start + 4])
            segments += [] if content[start + 1] in _JPEG_METADATA else [content[start:stop]]
            start = stop
        jpeg = b"".join(segments) + content[start : content.index(_JPEG_END, start)] + _JPEG_END
        plain = Image.open(io.BytesIO(jpeg))
        if plain.mode in ("RGB", "L") and np.array_equal(np.asarray(plain.convert("RGB")), np.asarray(image)):
            return jpeg
    return None


def _wav(source: object) -> bytes:
    samples = load_audio(source, _SAMPLING_RATE)
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, _SAMPLING_RATE, 0, "NONE", ""))
        file.writeframes((samples * 2**15).round().clip(-(2**15), 2**15 - 1).astype("<i2").tobytes())
    return content.getvalue()


def _read(part: Media) -> bytes:
    with located(f"{part.modality} {describe(part.source)}"), open_source(part.source) as file:
        return file.read()


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"
