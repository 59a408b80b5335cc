"""Frames are chosen by the time at which they are shown, with little decoding, and look as a player shows them."""

import io
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from polyvlm import InputError, load_audio, load_video
from polyvlm.processors.media import video_frames

from ...helpers import pil_image, user
from .files import X264, audio_file, difference, numbered_frame, numbered_video, numbers_of, saved

NTSC = Fraction(30000, 1001)
VPX = {"g": "24", "deadline": "realtime", "cpu-used": "8"}
KINDS = {
    "a.mp4": {},
    "a.mkv": {},
    "a.ts": {},
    "a.flv": {},
    "a.h264": {},
    "shuffled stamps.avi": {},
    "fragments, no count.mp4": {"movflags": "frag_keyframe+empty_moov"},
    "late start.mkv": {"output_ts_offset": "100"},
    "open groups.mp4": {"options": X264 | {"x264-params": "keyint=24:b-adapt=0:open-gop=1"}},
    "false keyframes.mp4": {"options": X264 | {"x264-params": "keyint=24:intra-refresh=1"}},
    "one keyframe.mp4": {"options": X264 | {"x264-params": "keyint=999:scenecut=0"}},
    "10 bits.mov": {
        "codec": "libx265",
        "pix_fmt": "yuv420p10le",
        "options": {"x265-params": "keyint=24:log-level=none:pools=none", "preset": "ultrafast"},
    },
    "a.webm": {"codec": "libvpx-vp9", "options": VPX},
    "live, no duration.webm": {"codec": "libvpx", "options": VPX, "live": "1"},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
}


def remux(source, target, skip=0, restamp=False):
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for number, packet in enumerate(packet for packet in old.demux() if packet.size):
            if restamp:
                packet.pts = packet.dts = number * packet.duration
            packet.stream = stream
            if number >= skip:
                new.mux(packet)
    return target


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_file_gives_the_frames_shown_at_the_times(tmp_path, name):
    clip = numbered_video(tmp_path / name, range(360), NTSC, **KINDS[name])
    for options, numbers in [
        ({"num_frames": 1}, [180]),
        ({"num_frames": 4}, [45, 135, 225, 315]),
        ({"fps": 0.25}, [0, 119, 239]),
        ({"num_frames": 120}, range(1, 360, 3)),
        ({"num_frames": 999}, range(360)),
    ]:
        sampled = load_video(clip, **options)
        assert numbers_of(sampled.frames) == list(numbers)
        assert sampled.times == pytest.approx(np.array(numbers) / float(NTSC), abs=1e-3)
        assert sampled.duration == pytest.approx(360 / NTSC, abs=2e-3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_between_two_constant_ends(tmp_path, name):
    clip = numbered_video(tmp_path / name, [*range(100), *range(100, 900, 70), *range(900, 1000)])
    sampled = load_video(clip, fps=0.2)
    assert numbers_of(sampled.frames) == [0, 100, 240, 310, 450, 590, 730, 870]
    assert sampled.times == pytest.approx(np.array(numbers_of(sampled.frames)) / 25)


def test_a_recording_that_begins_between_keyframes(tmp_path):
    clip = remux(numbered_video(tmp_path / "a.ts", range(60)), tmp_path / "b.ts", skip=10)
    assert numbers_of(load_video(clip).frames) == list(range(24, 60))


def test_stamps_that_only_count_the_packets(tmp_path):
    clip = remux(numbered_video(tmp_path / "a.mp4", range(60)), tmp_path / "b.mp4", restamp=True)
    assert numbers_of(load_video(clip, num_frames=6).frames) == list(range(5, 60, 10))


class CountingFile(io.BytesIO):
    given = 0

    def read(self, size=-1):
        content = super().read(size)
        self.given += len(content)
        return content


@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
def test_few_frames_of_a_long_file_cost_little_reading_and_memory(tmp_path, name):
    file = CountingFile(
        numbered_video(tmp_path / name, range(3000), codec="rawvideo", options={}, pix_fmt="uyvy422").read_bytes()
    )
    tracemalloc.start()
    frames = load_video(file, num_frames=3).frames
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert numbers_of(frames) == [500, 1500, 2500]
    assert max(file.given, peak) < len(file.getvalue()) / 10


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation(tmp_path, turns, mirror):
    clip = numbered_video(tmp_path / "a.mov", [5], prepare=lambda s: s.set_display_rotation(90 * turns, hflip=mirror))
    expected = np.rot90(numbered_frame(5), turns)[:, :: -1 if mirror else 1]
    assert difference(load_video(clip).frames[0], expected) < 4


def test_pixels_that_are_not_square(tmp_path):
    clip = numbered_video(tmp_path / "a.mp4", [5], options={"x264-params": "sar=2/1"})
    assert difference(load_video(clip).frames[0], numbered_frame(5).repeat(2, axis=1)) < 8


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_animations_keep_their_times_and_their_light_content(kind):
    frames = [Image.new("RGBA", (16, 16)) for _ in range(3)]
    for index, frame in enumerate(frames):
        frame.paste("white", (0, 0, 4 * index + 4, 16))
    content = saved(frames[0], kind, save_all=True, append_images=frames[1:], duration=[100, 700, 200], lossless=True)
    clip = load_video(content)
    assert [*clip.times, clip.duration] == pytest.approx([0, 0.1, 0.8, 1])
    assert clip.frames.mean((1, 2, 3)) == pytest.approx([255 / 4, 255 / 2, 255 * 3 / 4])
    assert load_video(content, fps=2).times == pytest.approx([0, 0.1])


def test_a_processor_shrinks_frames_that_would_take_much_memory(minicpm, tmp_path, monkeypatch):
    monkeypatch.setattr(video_frames, "_SHRINK_TO_BYTES", 1)
    monkeypatch.setattr(video_frames, "_SHRINK_TO_PIXELS", 48 * 16)
    clip = numbered_video(tmp_path / "a.mp4", range(9))

    def loaded(**options):
        [media] = minicpm.processor.parse([user({"type": "video", "path": clip})])[0]["content"]
        return minicpm.processor.load_media(media, options).frames.shape[1:3]

    assert loaded() == (16, 48)
    assert loaded(max_slice_nums=4) == load_video(clip).frames.shape[1:3] == (32, 96)


def test_sampling_frames_that_are_already_read(tmp_path):
    clip = load_video(numbered_video(tmp_path / "a.mp4", range(30), rate=10))
    assert load_video(clip, fps=1).times.tolist() == [0, 1, 2]
    assert numbers_of(load_video(clip.frames, num_frames=3).frames) == [5, 15, 25]


def test_real_videos(shared):
    media = shared / "media"
    for name in ("vfr.mp4", "snd.mp4"):
        ramp = load_video(media / name, fps=2)
        assert ramp.times == pytest.approx(np.arange(8) / 2, abs=0.03)
        assert ramp.frames.mean((1, 2, 3)) == pytest.approx(62.5 * ramp.times, abs=4)

    [turned] = load_video(media / "rot.mp4", num_frames=1).frames
    assert turned.shape == (128, 64, 3)
    assert turned[:60].mean() > 240 > 15 > turned[68:].mean()

    slow = load_video(media / "sample_android_slow_motion.mp4")
    assert slow.frames.shape == (7, 720, 1280, 3)
    assert slow.times == pytest.approx([0, 0.325, 0.359, 0.392, 0.425, 0.459, 0.492], abs=1e-3)
    assert load_video(media / "nasa_13013.mp4", fps=1).times == pytest.approx(range(13), abs=0.04)

    icons = load_video(media / "dispose_none.gif").frames
    added = (icons != icons[0]).any(-1)
    assert len(icons) == 5
    assert (np.diff(added.sum((1, 2))) > 0).all()
    with pytest.raises(InputError, match="no video stream"):
        load_video(media / "bear-id3.mp3")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mkv", {}),
        ("a.avi", {}),
        ("a.gif", {"codec": "gif", "pix_fmt": "rgb8"}),
        ("a.flv", {}),
        ("a.wmv", {"codec": "wmv2", "options": {}}),
        ("a.apng", {"codec": "apng", "options": {}, "pix_fmt": "rgb24"}),
    ],
)
def test_truncated_files(tmp_path, name, options):
    content = numbered_video(tmp_path / name, range(200), **options).read_bytes()
    assert len(load_video(content + bytes(len(content) // 8)).frames) == 200
    with pytest.raises(InputError, match="complete"):
        load_video(content[: len(content) * 2 // 3], num_frames=1)


@pytest.mark.filterwarnings("error")
def test_a_stream_that_ends_within_a_packet_is_read_with_a_warning(tmp_path):
    for load, path in (
        (load_video, numbered_video(tmp_path / "a.ts", range(50))),
        (load_audio, audio_file(tmp_path / "b.ts", "aac")),
        (load_audio, audio_file(tmp_path / "c.aac", "aac")),
    ):
        load(path)
        path.write_bytes(path.read_bytes()[:-2001])
        with pytest.warns(UserWarning, match=f"{path.name}.* may be truncated"):
            load(path)


def test_what_a_camera_appends_is_no_truncation(tmp_path):
    content = numbered_video(tmp_path / "a.mp4", range(3)).read_bytes()
    assert len(load_video(content + b"The camera's own notes").frames) == 3


def test_audio_is_not_a_video(tmp_path):
    with pytest.raises(InputError, match=r"a\.wav.*pass it as audio"):
        load_video(audio_file(tmp_path / "a.wav", "pcm_s16le"))


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ([], {}, "no frames"),
        ([pil_image(9, 9), pil_image(9, 8)], {}, "frame 1: its size"),
        ([pil_image(9, 9), "gone.png"], {}, "frame 1: image 'gone.png'"),
        (np.zeros((9, 9, 3)), {}, "shape"),
        ([pil_image(9, 9)], {"fps": 1}, "no times"),
        ([pil_image(9, 9)], {"fps": 0}, "above 0"),
        ([pil_image(9, 9)], {"num_frames": 0}, "at least 1"),
        ([pil_image(9, 9)], {"fps": 1, "num_frames": 1}, "one of them"),
    ],
)
def test_bad_videos(source, options, cause):
    with pytest.raises(InputError, match=cause):
        load_video(source, **options)
