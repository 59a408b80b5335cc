"""Reading an animated WebP as a video. FFmpeg decodes the other kinds of animation, but not this one."""

import numpy as np
from PIL import Image, ImageSequence

from ...utils.errors import InputError
from .container import CUT_OFF
from .image import open_image, pillow_errors
from .pixels import check_size, to_rgb
from .sampling import Sampler, Timeline
from .sources import SourceFile
from .video_frames import Decoded, kept_size
from .video_index import check_duration

_USUAL_DELAY = 100  # Milliseconds. Browsers show a frame without a delay this long.


def is_webp(file: SourceFile) -> bool:
    return file.read_at(8, 4) == b"WEBP"


def decode_webp(file: SourceFile, sampler: Sampler, may_shrink: bool) -> Decoded:
    image = open_image(file)
    if image is None:
        raise InputError(CUT_OFF)
    check_size(*image.size)
    with pillow_errors():
        times = np.cumsum([0, *map(_delay, ImageSequence.Iterator(image))]) / 1000
        check_duration(times[-1])
        indices = sampler(Timeline(times[:-1], float(times[-1])))
        width, height = kept_size(len(indices), *image.size, may_shrink)
        frames = np.empty((len(indices), height, width, 3), dtype=np.uint8)
        for slot, index in enumerate(indices):
            image.seek(index)
            frames[slot] = np.asarray(to_rgb(image).resize((width, height), Image.Resampling.BICUBIC))
    return frames, times[indices], float(times[-1])


def _delay(frame: Image.Image) -> int:
    frame.load()
    return frame.info.get("duration") or _USUAL_DELAY
