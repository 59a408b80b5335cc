"""Small copies of media as `data:` URLs. They are encoded anew, so no byte of a user's file reaches the page."""

from base64 import b64encode
from io import BytesIO

import av
import numpy as np
from PIL import Image

from ..processors.core.messages import Media
from ..processors.media.audio import load_audio
from ..processors.media.document import load_document
from ..processors.media.image import load_image
from ..processors.media.video import load_video

_IMAGE_SIZE, _FRAME_SIZE, _FRAMES = 768, 256, 6
_RATE, _BIT_RATE = 16_000, 32_000


def previews_of(media: Media) -> list[str]:
    if media.modality == "image":
        return [_jpeg(load_image(media.source), _IMAGE_SIZE)]
    if media.modality == "document":
        return [_jpeg(page, _IMAGE_SIZE) for page in load_document(media.source, media.options.get("pages"))]
    if media.modality == "video":
        return [_jpeg(Image.fromarray(frame), _FRAME_SIZE) for frame in load_video(media.source, _FRAMES).frames]
    return [_mp3(load_audio(media.source, _RATE))]


def _jpeg(image: Image.Image, size: int) -> str:
    image, file = image.copy(), BytesIO()
    image.thumbnail((size, size))
    image.save(file, "JPEG", comment=b"")
    return _url("image/jpeg", file)


def _mp3(samples: np.ndarray) -> str:
    frame, file = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono"), BytesIO()
    frame.sample_rate = _RATE
    with av.open(file, "w", format="mp3") as container:
        stream = container.add_stream("mp3", rate=_RATE, layout="mono", bit_rate=_BIT_RATE)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return _url("audio/mpeg", file)


def _url(kind: str, file: BytesIO) -> str:
    return f"data:{kind};base64,{b64encode(file.getvalue()).decode()}"
