"""Sound is read as mono samples at the rate asked for, and faults name their cause."""

import wave

import numpy as np
import pytest
import torch

from polyvlm import InputError, load_audio

from .helpers import write_video


def tone(rate, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(rate) / rate)


def assert_same_sound(actual, expected):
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
        assert_same_sound(load_audio(source), tone(16000) / 2)
    assert_same_sound(load_audio(path, sampling_rate=22050), tone(22050) / 2)


@pytest.mark.parametrize(
    ("name", "seconds"), [("sine_24le.wav", 1), ("bear-id3.mp3", 2.8), ("nasa_13013.mp4", 13.0)], ids=str
)
def test_real_files(shared, name, seconds):
    samples = load_audio(shared / "media" / name)
    assert len(samples) / 16000 == pytest.approx(seconds, abs=0.1)
    assert 0.01 < np.abs(samples).max() <= 1


def test_arrays_tensors_and_dataset_rows():
    mono = tone(16000)
    stereo = np.stack([2 * mono, 0 * mono])
    row = {"array": tone(48000), "sampling_rate": 48000}
    for source in (mono, torch.tensor(mono), stereo, stereo.T, (32768 * mono).astype(np.int16), row):
        assert_same_sound(load_audio(source), mono)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.array([0.0, np.nan]), "NaN"),
        (np.zeros(0), "no samples"),
        (np.zeros((128, 300)), "shape"),
        (np.zeros(9, dtype=np.uint8), "uint8"),
        ({"array": np.zeros(9)}, "sampling_rate"),
        ("absent.wav", "absent.wav"),
        (b"This is no sound.", "audio"),
    ],
)
def test_faults_name_their_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        load_audio(source)


def test_a_silent_video_is_not_a_sound(tmp_path):
    with pytest.raises(InputError, match="no audio"):
        load_audio(write_video(tmp_path / "silent.mp4", 4, 2))
