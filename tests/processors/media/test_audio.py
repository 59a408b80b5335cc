"""Audio is read as mono samples at the rate asked for, and errors name their cause."""

import wave

import av
import numpy as np
import pytest
import torch

from polyvlm import InputError, load_audio
from polyvlm.processors.media.audio import read_track

from ...helpers import pil_image, write_video
from .files import add_audio, audio_file, saved, tone, video_with_audio

COMMON = {"a.wav": "pcm_s16le", "a.mp3": "libmp3lame", "a.flac": "flac", "a.ogg": "libopus", "a.webm": "libopus"}


def assert_same_audio(actual, expected):
    assert actual.dtype == np.float32
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual[50:-50], expected[50:-50], atol=2e-3)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_a_file_is_resampled_and_its_channels_averaged(rate, tmp_path):
    path = tmp_path / "left only.wav"
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, rate, 0, "NONE", ""))
        file.writeframes((32768 * np.stack([tone(rate), np.zeros(rate)], axis=1)).astype("<i2").tobytes())
    for source in (path, path.as_uri(), path.read_bytes()):
        assert_same_audio(load_audio(source), tone(16000) / 2)
    assert_same_audio(load_audio(path, sampling_rate=22050), tone(22050) / 2)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        *(("a.wav", f"pcm_{depth}", 44100, "stereo") for depth in ("u8", "s24le", "s32le", "s64le", "f32le", "f64le")),
        ("a.wav", "pcm_mulaw", 8000, "mono"),
        ("a.wav", "pcm_s16le", 192000, "hexadecagonal"),
        ("a.aiff", "pcm_s16be", 11025, "mono"),
        ("a.flac", "flac", 96000, "7.1"),
        ("a.m4a", "alac", 48000, "7.1(wide)"),
        ("a.m4a", "aac", 44100, "stereo"),
        ("a.mp3", "libmp3lame", 22050, "stereo"),
        ("a.ogg", "vorbis", 44100, "stereo"),
        ("a.ogg", "libopus", 48000, "mono"),
    ],
)
def test_every_format_gives_the_tone(tmp_path, name, codec, rate, layout):
    samples = load_audio(audio_file(tmp_path / name, codec, rate, 1, layout))
    assert samples.dtype == np.float32
    assert 15990 <= len(samples) < 16500
    assert np.abs(samples[:15000] - tone(16000)[:15000])[1000:].mean() < 0.03


def test_what_the_new_rate_cannot_hold_is_filtered_out():
    assert np.abs(load_audio({"array": tone(48000, pitch=10000), "sampling_rate": 48000})[50:-50]).max() < 1e-3


def test_real_files(shared):
    for name, count, slack, peak in [
        ("sine_24le.wav", 16000, 0, 0.125),
        ("sample_wav_format_extensible.wav", 8192, 0, 0.5),
        ("bear-id3.mp3", 133632 / 3, 500, None),
        ("nasa_13013.mp4", 13 * 16000, 1600, None),
        ("snd.mp4", 4 * 16000, 1024, None),
    ]:
        samples = load_audio(shared / "media" / name)
        assert len(samples) == pytest.approx(count, abs=slack)
        assert np.abs(samples).max() == pytest.approx(peak, abs=0.01) if peak else np.abs(samples).max() > 0.01


def test_cover_art_and_tags_in_another_encoding(tmp_path):
    art = b"\0image/png\0\3\0" + saved(pil_image(4, 4), "PNG")
    frame = b"APIC" + len(art).to_bytes(4) + b"\0\0" + art
    tag = b"ID3\3\0\0\0\0" + bytes(divmod(len(frame), 128)) + frame
    assert len(load_audio(tag + audio_file(tmp_path / "a.mp3", "libmp3lame", id3v2_version="0").read_bytes())) == 32000
    content = audio_file(tmp_path / "a.wav", "pcm_s16le").read_bytes()
    assert len(load_audio(content.replace(b"Lavf", "Café".encode("latin-1")))) == 32000


@pytest.mark.parametrize(("name", "codec"), [*COMMON.items(), ("a.m4a", "aac")])
def test_a_damaged_last_packet_is_harmless_and_a_truncated_file_is_not(tmp_path, name, codec):
    content = audio_file(tmp_path / name, codec, movflags="faststart").read_bytes()
    for damaged in (content[:-40], content[:-40] + b"\xff" * 40):
        if name != "a.ogg":  # FFmpeg drops the whole last page there.
            assert len(load_audio(damaged)) == pytest.approx(32000, abs=1600)
    for share in (0.4, 0.8):
        with pytest.raises(InputError, match="complete"):
            load_audio(content[: int(share * len(content))])


def test_a_damaged_last_ogg_page_is_harmless_only_in_a_long_clip(tmp_path):
    short, long = (audio_file(tmp_path / "a.ogg", "libopus", seconds=seconds).read_bytes() for seconds in (1.8, 14.8))
    for ending in (b"", b"\xff" * 40):
        assert len(load_audio(long[:-40] + ending)) == pytest.approx(14 * 16000, abs=1600)
        with pytest.raises(InputError, match="truncated or damaged"):
            load_audio(short[:-40] + ending)


def test_damage_in_the_middle_is_refused(tmp_path):
    content = bytearray(audio_file(tmp_path / "a.m4a", "aac").read_bytes())
    content[4000:6000] = bytes(2000)
    with pytest.raises(InputError, match="damaged after"):
        load_audio(content)


def test_a_download_that_left_zeros_is_refused(tmp_path):
    content = audio_file(tmp_path / "a.webm", "libopus").read_bytes()
    with pytest.raises(InputError, match="truncated or damaged"):
        load_audio(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_a_header_written_to_a_pipe_states_no_length(tmp_path):
    content = bytearray(audio_file(tmp_path / "a.wav", "pcm_s16le").read_bytes())
    for at in (4, content.index(b"data") + 4):
        content[at : at + 4] = (0x7FFFF000).to_bytes(4, "little")
    assert len(load_audio(content)) == 32000


def test_joined_files_of_two_rates(tmp_path):
    parts = [audio_file(tmp_path / f"{rate}.mp3", "libmp3lame", rate).read_bytes() for rate in (48000, 22050)]
    assert len(load_audio(b"".join(parts))) == pytest.approx(64000, abs=2000)


def test_a_pause_in_a_recording_keeps_its_length(tmp_path):
    with av.open(str(tmp_path / "a.mka"), "w") as container:
        stream = container.add_stream("pcm_f32le", 16000, layout="mono")
        for start in (0, 2):
            add_audio(container, stream, tone(16000)[None], start)
    assert_same_audio(load_audio(tmp_path / "a.mka"), np.concatenate([tone(16000), np.zeros(16000), tone(16000)]))


def test_a_track_keeps_its_time_against_the_frames(tmp_path):
    late, early = video_with_audio(tmp_path / "a.mkv", 0, 1), video_with_audio(tmp_path / "b.mkv", 1, 0)
    assert_same_audio(read_track(late, 16000), np.pad(tone(16000, 2), (16000, 0)))
    assert_same_audio(read_track(early, 16000), tone(16000))
    assert_same_audio(load_audio(late), tone(16000, 2))


def test_arrays_tensors_and_dataset_rows():
    mono = tone(16000)
    stereo = np.stack([2 * mono, 0 * mono])
    row = {"array": tone(48000), "sampling_rate": 48000}
    for source in (
        mono,
        torch.tensor(mono),
        stereo,
        stereo.T,
        mono.tolist(),
        np.tile(mono, (16, 1)),
        (32768 * mono).astype(np.int16),
        row,
    ):
        assert_same_audio(load_audio(source), mono)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.array([0.0, np.nan]), "NaN"),
        (np.zeros(0), "no samples"),
        (np.zeros((128, 300)), "shape"),
        (np.zeros(9, dtype=np.uint8), "uint8"),
        ({"array": np.zeros(9)}, "sampling_rate"),
        (np.full(9, 30000.0), "Scale floats"),
        ([0.5, [0.5]], "no regular array"),
    ],
)
def test_errors_name_their_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        load_audio(source)


def test_a_silent_video_is_not_audio(tmp_path):
    with pytest.raises(InputError, match="no audio"):
        load_audio(write_video(tmp_path / "silent.mp4", 4, 2))
