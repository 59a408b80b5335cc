"""Pictures and videos are read as a person sees them, and faults name their cause."""

import base64
import functools
import http.server
import io
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from polyvlm import InputError, load_image, load_video
from polyvlm.processors.media import sources

from .helpers import picture, write_video


def difference(first, second):
    return np.abs(np.asarray(first, dtype=float) - np.asarray(second, dtype=float)).mean()


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def forms_of(path, server):
    content = path.read_bytes()
    text = base64.b64encode(content).decode()
    links = [path.as_uri(), f"{server}/{path.name}", f"data:application/octet-stream;base64,{text}"]
    return [path, str(path), *links, text, content, io.BytesIO(content), {"bytes": content, "path": None}]


def test_every_source_gives_the_same_picture(tmp_path, server):
    original = picture(30, 20)
    original.save(tmp_path / "wrong.jpg", "PNG")
    array = np.array(original)
    arrays = [
        array,
        array / 255,
        array.astype(np.int64),
        array.astype(np.uint16) * 257,
        torch.tensor(array).permute(2, 0, 1),
    ]
    for source in [*forms_of(tmp_path / "wrong.jpg", server), original, *arrays]:
        assert np.array_equal(load_image(source), array)


def test_every_source_gives_the_same_video(tmp_path, server):
    clip = load_video(write_video(tmp_path / "clip.mp4", 6, fps=3))
    assert clip.frames.shape == (6, 32, 48, 3)
    arrays = [clip.frames, list(clip.frames), torch.tensor(clip.frames).permute(0, 3, 1, 2) / 255]
    for source in [*forms_of(tmp_path / "clip.mp4", server), *arrays]:
        assert np.array_equal(load_video(source).frames, clip.frames)


def test_downloads_that_fail(tmp_path, server, monkeypatch):
    with pytest.raises(InputError, match="404"):
        load_image(f"{server}/gone.png")
    picture(30, 20).save(tmp_path / "a.png")
    monkeypatch.setattr(sources, "MAX_DOWNLOAD_BYTES", 100)
    with pytest.raises(InputError, match="larger than 100 bytes"):
        load_image(f"{server}/a.png")


def test_real_pictures(shared):
    media = shared / "media"
    upright = load_image(media / "Landscape_1.jpg")
    for turned in (media / "Landscape_6.jpg", Image.open(media / "Landscape_6.jpg")):
        assert difference(load_image(turned), upright) < 4
    assert difference(load_image(media / "hopper.gif"), load_image(media / "hopper.png")) < 4.1
    assert np.mean(load_image(media / "hopper_16bit.pgm")) == pytest.approx(84.2, abs=0.5)
    assert np.mean(load_image(media / "pil_sample_cmyk.jpg"), axis=(0, 1)) == pytest.approx([30, 5, 7], abs=1)
    assert np.ptp(load_image(media / "transparent_background_text.png")) > 200


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_transparency_keeps_the_content_visible(ink, ground):
    sticker = Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    sticker.putpixel((1, 1), (ink, ink, ink, 255))
    assert [load_image(sticker).getpixel(place)[0] for place in ((1, 1), (0, 0))] == [ink, ground]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("gone.png", "'gone.png': there is no such file"),
        (Path(__file__).parent, "cannot be opened"),
        (Path(__file__), "not a picture"),
        (b"", "empty"),
        (3, "cannot be read"),
        (io.StringIO("text"), "mode 'rb'"),
        ("data:image/png;base64,?", "valid base64"),
        (np.zeros((5, 6, 7)), "shape"),
        (np.full((5, 6), np.nan), "not finite"),
        (np.full((5, 6), -1.0), "not normalised ones"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_faulty_pictures(source, cause):
    with pytest.raises(InputError, match=cause):
        load_image(source)


def test_truncated_files(tmp_path):
    picture(200, 200).save(tmp_path / "a.jpg")
    with pytest.raises(InputError, match="complete"):
        load_image((tmp_path / "a.jpg").read_bytes()[:-900])
    for options in ({}, {"movflags": "faststart"}):
        content = Path(write_video(tmp_path / "clip.mp4", 200, fps=10, **options)).read_bytes()
        with pytest.raises(InputError, match="complete"):
            load_video(content[: len(content) * 3 // 4], num_frames=2)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9"), ("a.h264", "libx264"), ("a.avi", "libx264"), ("a.ts", "libx264")],
)
def test_sampling(tmp_path, name, codec):
    clip = write_video(tmp_path / name, 30, fps=25, codec=codec)
    for options, indices in [
        ({"num_frames": 3}, [5, 15, 25]),
        ({"fps": 5}, range(0, 30, 5)),
        ({"num_frames": 99}, range(30)),
    ]:
        sampled = load_video(clip, **options)
        assert sampled.times == pytest.approx(np.array(indices) / 25, abs=1e-3)
        assert sampled.frames.mean((1, 2, 3)) == pytest.approx(8 * np.array(indices), abs=3)


def test_sampling_frames_that_are_already_read(tmp_path):
    clip = load_video(write_video(tmp_path / "a.mp4", 30, fps=10))
    assert load_video(clip, fps=1).times.tolist() == [0, 1, 2]
    assert np.array_equal(load_video(clip.frames, num_frames=3).frames, clip.frames[[5, 15, 25]])


def test_real_videos(shared):
    media = shared / "media"
    varying = load_video(media / "vfr.mp4", fps=2)
    assert varying.times == pytest.approx(np.arange(8) / 2, abs=0.03)
    assert varying.frames.mean((1, 2, 3)) == pytest.approx(62.5 * varying.times, abs=4)

    [turned] = load_video(media / "rot.mp4", num_frames=1).frames
    assert turned.shape == (128, 64, 3)
    assert turned[:60].mean() > 240 > 15 > turned[68:].mean()

    slow = load_video(media / "sample_android_slow_motion.mp4")
    assert slow.times == pytest.approx([0, 0.325, 0.359, 0.392, 0.425, 0.459, 0.492], abs=1e-3)
    assert load_video(media / "nasa_13013.mp4", fps=1).times == pytest.approx(range(13), abs=0.04)
    assert len(load_video(media / "dispose_none.gif").frames) == 5
    with pytest.raises(InputError, match="no video stream"):
        load_video(media / "bear-id3.mp3")


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ([], {}, "no frames"),
        ([picture(9, 9), picture(9, 8)], {}, "frame 1: its size"),
        (np.zeros((9, 9, 3)), {}, "shape"),
        (b"no video at all", {}, "cannot be decoded"),
        ([picture(9, 9)], {"fps": 1}, "no times"),
        ([picture(9, 9)], {"fps": 0}, "above 0"),
        ([picture(9, 9)], {"num_frames": 0}, "at least 1"),
        ([picture(9, 9)], {"fps": 1, "num_frames": 1}, "one of them"),
    ],
)
def test_faulty_videos(source, options, cause):
    with pytest.raises(InputError, match=cause):
        load_video(source, **options)
