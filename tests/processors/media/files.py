"""Media files whose right reading is known."""

import io
import struct
import zlib
from fractions import Fraction

import av
import numpy as np

# Pyramids of B-frames, which the encoder would not choose for such simple frames.
X264 = {"x264-params": "keyint=24:b-adapt=0:scenecut=0", "preset": "veryfast"}


def difference(first, second):
    return np.abs(np.asarray(first, dtype=float) - np.asarray(second, dtype=float)).mean()


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png_header(width, height):
    """The start of a PNG file of this size, which fails differently if it is decoded."""
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def numbered_frame(number):
    """96 x 32, with `number` as 12 black and white bars in the upper half."""
    pixels = np.full((32, 96, 3), 128, dtype=np.uint8)
    pixels[:16] = np.repeat(255 * (number >> np.arange(12) & 1), 8)[:, None]
    return pixels


def numbers_of(frames):
    return ((frames[:, 8, 4::8, 1] > 127) << np.arange(12)).sum(1).tolist()


def numbered_video(path, numbers, rate=25, codec="libx264", options=X264, pix_fmt="yuv420p", prepare=None, **muxer):
    """A clip that shows each of `numbers` from the time `number / rate` on."""
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, Fraction(rate), options=options, width=96, height=32, pix_fmt=pix_fmt)
        if prepare:
            prepare(stream)
        for number in numbers:
            frame = av.VideoFrame.from_ndarray(numbered_frame(number), format="rgb24")
            frame.pts, frame.time_base = int(number), 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def tone(rate, seconds=1, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(rate * seconds)) / rate)


def add_audio(container, stream, channels, start=0):
    frame = av.AudioFrame.from_ndarray(channels.T.astype(np.float32).reshape(1, -1), "flt", stream.layout.name)
    frame.sample_rate, frame.pts, frame.time_base = stream.rate, round(start * stream.rate), Fraction(1, stream.rate)
    container.mux(stream.encode(frame))


def audio_file(path, codec, rate=48000, seconds=2, layout="mono", **muxer):
    """A tone in every channel."""
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, rate, layout=layout, options={"strict": "experimental"})
        add_audio(container, stream, np.tile(tone(rate, seconds), (stream.layout.nb_channels, 1)))
        container.mux(stream.encode())
    return path


def video_with_audio(path, video_start=0, audio_start=0):
    """Two seconds of frames and two of a tone."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", 10, width=96, height=32)
        sound = container.add_stream("pcm_s16le", 16000, layout="mono")
        for number in range(20):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number), format="rgb24")
            frame.pts, frame.time_base = number + 10 * video_start, Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode())
        add_audio(container, sound, tone(16000, 2)[None], audio_start)
        container.mux(sound.encode())
    return path
