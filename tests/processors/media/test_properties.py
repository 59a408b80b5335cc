"""Seeded random inputs for the loaders, the message parser and each family's token counts."""

import contextlib
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from polyvlm import InputError, limits, load_audio, load_image, load_video
from polyvlm.processors.core.messages import media_of

from ...helpers import image, pil_image, reply, user, video
from ...properties.test_06_counts import assert_counts_agree
from .files import X264, audio_file, numbered_video, numbers_of, saved, tone, video_with_audio


def damage(content, draw):
    content = bytearray(content)
    for _ in range(draw.randint(1, 4)):
        start = draw.randrange(min(len(content), draw.choice([64, 1000, 10**9])))
        content[start : start + draw.randint(1, 8)] = draw.randbytes(draw.randint(1, 8))
    return content[: draw.randrange(len(content))] if draw.random() < 0.3 else content


def test_any_lossless_image_comes_back_exactly():
    draw = random.Random(0)
    for seed in range(60):
        size = (draw.choice([1, 2, draw.randint(1, 300)]), draw.choice([1, 3, draw.randint(1, 300)]))
        original = pil_image(*size, seed).convert(draw.choice(["1", "L", "P", "RGB", "RGBA"]))
        content = saved(original, draw.choice(["PNG", "TIFF", "BMP"]))
        assert np.array_equal(load_image(content), original.convert("RGB"))


@pytest.mark.parametrize("seed", range(12))
def test_any_video_gives_the_frame_shown_at_each_time(tmp_path, seed):
    draw = random.Random(seed)
    rate, steps = draw.choice([10, 25, 50]), draw.choice([[1], [1], [1, 1, 1, 2, 9]])
    numbers = np.cumsum([0, *(draw.choice(steps) for _ in range(draw.randint(1, 500)))])
    options = X264 | {"x264-params": f"keyint={draw.randint(1, 60)}:bframes={draw.randint(0, 4)}:b-adapt=0"}
    clip = numbered_video(tmp_path / draw.choice(["a.mp4", "a.mkv", "a.ts"]), numbers.tolist(), rate, options=options)
    whole = load_video(clip)
    assert numbers_of(whole.frames) == numbers.tolist()
    for _ in range(4):
        fps, count = draw.uniform(0.05, 2), draw.randint(1, 20)
        by_rate, by_count = load_video(clip, fps=fps), load_video(clip, num_frames=count)
        ticks = (np.arange(max(1, round(whole.duration * fps))) / fps + 1e-3) * rate
        assert numbers_of(by_rate.frames) == [numbers[numbers <= tick].max() for tick in ticks]
        assert len(by_count.frames) == min(count, len(numbers))
        assert np.array_equal(by_count.frames, load_video(whole, num_frames=count).frames)
        assert by_count.times * rate == pytest.approx(numbers_of(by_count.frames))


def test_any_audio_keeps_its_length_and_its_tone():
    draw = random.Random(0)
    for _ in range(40):
        rate, wanted = draw.choice([8000, 11025, 44100, draw.randint(4000, 96000)]), draw.choice([16000, 24000])
        samples = tone(rate, draw.choice([0.001, draw.uniform(0.05, 1)]))
        loaded = load_audio({"array": samples, "sampling_rate": rate}, wanted)
        assert len(loaded) == pytest.approx(len(samples) * wanted / rate, abs=wanted / rate + 1)
        np.testing.assert_allclose(loaded[200:-200], tone(wanted, 2)[: len(loaded)][200:-200], atol=5e-3)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused(tmp_path):
    limits.pixels, limits.decoded_bytes = 10**6, 10**8
    pictures = [saved(pil_image(40, 30), kind) for kind in ("PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "ICO")]
    clips = [numbered_video(tmp_path / f"a.{kind}", range(12)) for kind in ("mp4", "mkv", "avi", "ts")]
    codecs = {"wav": "pcm_s16le", "mp3": "libmp3lame", "flac": "flac", "ogg": "libopus", "m4a": "aac"}
    sounds = [audio_file(tmp_path / f"a.{kind}", codec, 16000, 0.3) for kind, codec in codecs.items()]
    sounds.append(video_with_audio(tmp_path / "b.mkv"))
    draw, read = random.Random(0), []
    for content in pictures * 20:
        with contextlib.suppress(InputError):
            assert load_image(damage(content, draw)).mode == "RGB"
            read.append("image")
    for content in [clip.read_bytes() for clip in clips] * 25 + pictures[2:4] * 25:
        with contextlib.suppress(InputError):
            clip = load_video(damage(content, draw), num_frames=3)
            assert len(clip.frames) == len(clip.times) > 0
            assert (np.diff(clip.times) >= 0).all()
            read.append("video")
    for content in [sound.read_bytes() for sound in sounds] * 25:
        with contextlib.suppress(InputError):
            assert np.isfinite(load_audio(damage(content, draw))).all()
            read.append("audio")
    assert all(10 < read.count(kind) < 140 for kind in ("image", "video", "audio"))


ODD = [None, True, 0, -1, 1.5, "", "text", "image", "\ud800", "<image>", b"\0", [], [[]], [None], {}, {1: 2, "a": 3}]
ODD += [np.zeros(()), np.zeros(3), torch.zeros(2, 2), object(), Image.new("RGB", (2, 2))]
KEYS = ["role", "content", "type", "text", "image", "path", "fps", "num_frames", "tool_calls", "weight", 7]


def mutate(value, draw):
    """`value` with one entry somewhere in it replaced, added or removed."""
    if not isinstance(value, list | dict) or not value or draw.random() < 0.05:
        return draw.choice(ODD)
    value = value.copy()
    key = draw.randrange(len(value)) if isinstance(value, list) else draw.choice(list(value))
    if (action := draw.random()) < 0.1:
        del value[key]
    elif action < 0.3 and isinstance(value, dict):
        value[draw.choice(KEYS)] = draw.choice(ODD)
    else:
        value[key] = mutate(value[key], draw)
    return value


def test_any_conversation_is_encoded_or_refused(tiny):
    moving = [video(2)] if "video" in tiny.modalities else []
    chat = [user(image(20, 20), "Look.", *moving), reply("Seen."), {"role": "user", "content": "And?"}]
    draw, refusals = random.Random(tiny.spec.name), 0
    for _ in range(60):
        try:
            assert tiny.inputs(mutate(chat, draw), return_assistant_tokens_mask=True).input_ids.numel()
        except InputError:
            refusals += 1
    assert 20 < refusals < 60


def test_the_count_known_in_advance_is_close_and_never_too_high(tiny):
    draw, processor = random.Random(0), tiny.processor
    for _ in range(8):
        size = (draw.randint(1, 200), draw.randint(1, 200))
        moving = [{"type": "video", "video": [pil_image(*size)] * draw.randint(1, 5)}] * ("video" in tiny.modalities)
        for part in (image(*size), *moving):
            [media] = media_of(processor.parse([user(part)]))
            media.loaded = processor.load_media(media, {})
            placeholders = tiny.inputs([user(part)]).mm_token_type_ids.count_nonzero()
            # DeepSeek-V4's pads depend on the place in the prompt, and OneVision's tiles on the other images.
            tiled = (tiny.spec.name, part["type"]) == ("llava-onevision", "image")
            least = processor.num_image_tokens if tiled else placeholders - 3 * tiny.spec.routes_by_ids
            assert least <= processor.count_tokens(media, {}) <= placeholders


@torch.no_grad()
def test_token_counts_agree_for_any_video(tiny, tmp_path):
    if "video" not in tiny.modalities:
        pytest.skip("it takes no video")
    draw = random.Random(0)
    for number in range(4):
        frames = [pil_image(draw.randint(1, 150), draw.randint(1, 150))] * draw.randint(1, 5)
        clip = numbered_video(tmp_path / f"{number}.mp4", range(draw.randint(1, 12)), draw.choice([2, 5, 30]))
        sampling = draw.choice([{}, {"fps": draw.uniform(0.2, 4)}, {"num_frames": draw.randint(1, 5)}])
        assert_counts_agree(tiny, {"type": "video", "video": frames}, {"type": "video", "path": clip} | sampling)


@pytest.fixture(scope="module")
def long_clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return [numbered_video(folder / f"{frames}.mp4", range(frames), Fraction(1, 40)) for frames in (600, 2000)]


def test_by_default_a_longer_video_takes_no_more_tokens(tiny, long_clips):
    if "video" not in tiny.modalities:
        pytest.skip("it takes no video")
    counts = []
    for clip in long_clips:
        [media] = media_of(tiny.processor.parse([user({"type": "video", "path": clip})]))
        media.loaded = tiny.processor.load_media(media, {})
        counts.append(tiny.processor.count_tokens(media, {}))
    assert 0 < counts[0] == counts[1] <= 16384


@torch.no_grad()
def test_a_very_long_strip(tiny):
    assert_counts_agree(tiny, image(1, 300_000))
    assert_counts_agree(tiny, image(300_000, 2), image(9, 9))
