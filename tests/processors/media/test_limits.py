"""Each limit refuses before the memory is taken, names its setting, and can be changed."""

import base64
import math
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from polyvlm import ChatCollator, InputError, limits, load_audio, load_image, load_video

from ...helpers import image, pil_image, reply, user, video
from .files import audio_file, numbered_video, png_header, saved


@contextmanager
def refused(name):
    """Python and NumPy, whose allocations are traced, must stay under 20 MB."""
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=rf"the limit is .*polyvlm\.limits\.{name}"):
            yield
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_setting_a_limit():
    default = limits.pixels
    limits.pixels = 99
    assert "pixels=99," in repr(limits)
    with refused("pixels"):
        load_image(pil_image(10, 10))
    script = "import os; print(os.environ['POLYVLM_LIMIT_PIXELS'])"
    assert float(subprocess.check_output([sys.executable, "-c", script])) == 99
    limits.pixels = math.inf
    assert load_image(pil_image(10, 10)).size == (10, 10)
    del limits.pixels
    assert limits.pixels == default


def test_bad_settings(monkeypatch):
    for value in (0, -1, "9", None, True, math.nan):
        with pytest.raises(InputError, match="above 0"):
            limits.pixels = value
    with pytest.raises(AttributeError):
        limits.pixles = 9
    monkeypatch.setenv("POLYVLM_LIMIT_PIXELS", "many")
    with pytest.raises(InputError, match="POLYVLM_LIMIT_PIXELS is 'many'"):
        load_image(pil_image(9, 9))


def test_no_limit_at_all(tmp_path, server, onevision):
    for name in ("pixels", "file_bytes", "decoded_bytes", "video_seconds", "download_timeout", "prompt_tokens"):
        setattr(limits, name, math.inf)
    numbered_video(tmp_path / "a.mp4", range(3))
    assert onevision.inputs([user({"type": "video", "url": f"{server.url}/a.mp4"})]).video_num_frames == 3


def test_pixels(tmp_path):
    for source in (png_header(50000, 50000), np.broadcast_to(np.float32(0), (50000, 50000, 3))):
        with refused("pixels"):
            load_image(source)
    limits.pixels = 96 * 32 - 1
    with refused("pixels"):
        load_video(numbered_video(tmp_path / "a.mp4", range(2)))


def test_file_bytes_hold_for_what_is_copied_and_not_for_a_path(tmp_path):
    pil_image(30, 20).save(tmp_path / "a.png")
    text = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    limits.file_bytes = 100
    for source in (text, f"data:image/png;base64,{text}", saved(pil_image(30, 20), "WEBP")):
        with refused("file_bytes"):
            load_image(source)
    assert load_image(tmp_path / "a.png").size == (30, 20)


def test_decoded_bytes(tmp_path, onevision):
    with refused("decoded_bytes"):
        load_video([Image.new("RGB", (1000, 1000))] * 2000)
    clip = numbered_video(tmp_path / "a.mp4", range(10))
    limits.decoded_bytes = 9 * 96 * 32 * 3
    with refused("decoded_bytes"):
        load_video(clip)
    assert len(load_video(clip, num_frames=9).frames) == 9
    with refused("decoded_bytes"):
        onevision.inputs([user(*[image(96, 32)] * 10)])


def test_video_seconds(tmp_path):
    clip = numbered_video(tmp_path / "a.mkv", [0, 1, 25 * 3600], rate=1)
    with refused("video_seconds"):
        load_video(clip, num_frames=2)
    limits.video_seconds = 26 * 3600
    assert len(load_video(clip).frames) == 3


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_u8"), ("a.mp3", "libmp3lame"), ("live.webm", "libopus")])
def test_audio_seconds(tmp_path, name, codec):
    sound = audio_file(tmp_path / name, codec, 8000, seconds=3, live="1")
    limits.audio_seconds = 2
    with refused("audio_seconds"):
        load_audio(sound)
    limits.audio_seconds = 4
    assert len(load_audio(sound)) >= 47000


def test_hours_of_audio_in_a_small_source(tmp_path):
    for source in (audio_file(tmp_path / "a.wav", "pcm_u8", 1, 20000), {"array": np.zeros(20000), "sampling_rate": 1}):
        with refused("audio_seconds"):
            load_audio(source)


def test_media_per_prompt_is_checked_before_any_is_read(onevision):
    with refused("media_per_prompt"):
        onevision.inputs([user(*[{"type": "image", "path": "gone.png"}] * 3000)])


def test_a_long_text_is_refused_unless_it_is_to_be_cut(onevision):
    limits.prompt_tokens = 1000
    long = "word " * 10**7
    for call in (
        lambda: onevision.inputs([user(long)]),
        lambda: onevision.processor(text=long),
        lambda: ChatCollator(onevision.processor)([{"messages": [user("Hi"), reply(long)]}]),
    ):
        with refused("prompt_tokens"):
            call()
    assert onevision.inputs([user(long[:5000])], truncation=True, max_length=50).input_ids.shape == (1, 50)


def test_a_longer_context_raises_the_default(onevision, monkeypatch):
    monkeypatch.setattr(onevision.processor.tokenizer, "model_max_length", 2**19)
    assert onevision.inputs([user("a" * 300_000)]).input_ids.shape[1] > limits.prompt_tokens


def test_prompt_tokens_count_exactly(tiny):
    for chat in tiny.conversations():
        del limits.prompt_tokens
        limits.prompt_tokens = tiny.inputs(chat).input_ids.shape[1]
        tiny.inputs(chat)
        limits.prompt_tokens -= 1
        with pytest.raises(InputError, match="prompt_tokens"):
            tiny.inputs(chat)


def test_too_many_frames_are_refused_before_they_become_tensors(tiny, monkeypatch):
    if "video" not in tiny.modalities:
        pytest.skip("it takes no video")
    monkeypatch.setattr(type(tiny.processor), "expand", lambda *arguments: pytest.fail("the frames were expanded"))
    limits.prompt_tokens = 200
    with pytest.raises(InputError, match="prompt_tokens"):
        tiny.inputs([user({"type": "video", "video": video(1)["video"] * 300})])
