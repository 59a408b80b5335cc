"""Storing a video's chosen frames as they are shown: upright, with square pixels and in plain RGB."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from ..core.limits import enforce
from .pixels import check_size, to_rgb

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream

# Frames that a model would shrink anyway are scaled to fit this many bytes, but never below 1280 x 720's area.
_SHRINK_TO_BYTES = 2**30
_SHRINK_TO_PIXELS = 1280 * 720
_PQ, _BT709 = 16, 1  # FFmpeg's numbers for HDR10's transfer function, and for the ordinary one and its primaries.

Decoded = tuple[np.ndarray, np.ndarray, float]  # Frames (time, height, width, 3), their times, and the duration.


def check_frames(count: int, width: int, height: int) -> None:
    """Refuse `count` frames that would take too much memory."""
    remedy = "Choose fewer with `num_frames` or `fps`, scale the video down"
    enforce("decoded_bytes", 3 * count * width * height, f"{count:,} frames of {width} x {height} take", remedy)


def kept_size(count: int, width: int, height: int, may_shrink: bool) -> tuple[int, int]:
    """The size at which `count` frames are held, if the limits allow them."""
    check_size(width, height)
    pixels = max(_SHRINK_TO_BYTES // (3 * count), _SHRINK_TO_PIXELS)
    if may_shrink and width * height > pixels:
        scale = math.sqrt(pixels / (width * height))
        width, height = max(1, round(width * scale)), max(1, round(height * scale))
    check_frames(count, width, height)
    return width, height


class FrameStore:
    """An array of frames, filled in order. It takes its size from the first, since a stream may change it."""

    def __init__(self, stream: "VideoStream", may_shrink: bool) -> None:
        from av.video.reformatter import VideoReformatter

        self.stated_size, self.aspect = (stream.width, stream.height), stream.sample_aspect_ratio or 1
        # The converter that PyAV keeps for all frames would hang in a forked worker, where its threads are gone.
        self.may_shrink, self.reformatter = may_shrink, VideoReformatter()
        self.start(1)

    def start(self, count: int) -> None:
        """Begin again, for `count` frames. A refusal comes here, before any is decoded."""
        self.count, self.frames = count, np.empty(0, dtype=np.uint8)
        self.stamps: list[int] = []
        self.size = self._size(*self.stated_size)

    def add(self, frame: "VideoFrame", stamp: int) -> None:
        if not self.stamps:
            self.size = self._size(frame.width, frame.height)
            self.turns, self.mirrored = _orientation(frame)
        pixels = np.rot90(self._rgb(frame)[:: -1 if self.mirrored else 1], self.turns)
        if not self.stamps:
            self.frames = np.empty((self.count, *pixels.shape), dtype=np.uint8)
        self.frames[len(self.stamps)] = pixels
        self.stamps.append(stamp)

    def _size(self, width: int, height: int) -> tuple[int, int]:
        return kept_size(self.count, max(1, round(width * self.aspect)), height, self.may_shrink)

    def _rgb(self, frame: "VideoFrame") -> np.ndarray:
        width, height = self.size
        options: dict[str, Any] = {"width": width, "height": height}
        if self.size != (frame.width, frame.height):
            options["interpolation"] = "BICUBIC"
        if frame.color_trc == _PQ:  # Without tone mapping it looks washed out.
            options |= {"dst_color_trc": _BT709, "dst_color_primaries": _BT709}
        if not frame.format.has_palette and not any(component.is_alpha for component in frame.format.components):
            return self.reformatter.reformat(frame, format="rgb24", **options).to_ndarray()
        pixels = self.reformatter.reformat(frame, format="rgba", **options).to_ndarray()
        return pixels[..., :3] if pixels[..., 3].min() == 255 else np.asarray(to_rgb(Image.fromarray(pixels)))


def _orientation(frame: "VideoFrame") -> tuple[int, bool]:
    """The quarter turns counterclockwise that show a frame, and whether it is flipped upside down before them."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    if stored is None:
        return 0, False
    (a, b), (c, d) = np.frombuffer(stored, dtype=np.int32).reshape(3, 3)[:2, :2].tolist()
    return round(math.degrees(math.atan2(-b, a)) / 90), a * d < b * c
