"""Qwen2.5-Omni's processor: a video's times and audio, and clips of every length."""

import base64

import pytest
import torch
from transformers import AutoProcessor

from polyvlm import InputError, load_audio, load_video
from polyvlm.processors.qwen2_5_omni import processor as qwen2_5_omni

from ..helpers import assert_close, encode, pil_image, user, video, write_video
from ..tiny.qwen2_5_omni import audio_part, samples

SMALL = {"max_pixels": 56 * 56}


@pytest.fixture
def omni(checkpoints):
    return checkpoints("qwen2.5-omni")


def clip(path, **options):
    return [user({"type": "video", "path": str(path)} | SMALL | options)]


def test_the_flag_is_said_once_and_the_audio_comes_from_the_file(omni, shared):
    path = shared / "media/snd.mp4"
    inputs = omni.inputs(clip(path), use_audio_in_video=True)
    alone = omni.inputs([user({"type": "audio", "audio": load_audio(path)})])
    assert torch.equal(inputs.input_features, alone.input_features)
    assert "input_features" not in omni.inputs(clip(path))
    assert "input_features" not in omni.inputs(clip(path, use_audio_in_video=False), use_audio_in_video=True)
    assert_close(dict(omni.inputs(clip(path), load_audio_from_video=True)), dict(inputs), 0)
    assert omni.model(**inputs).logits.isfinite().all()

    text = omni.processor.apply_chat_template(clip(path), add_generation_prompt=True)
    direct = omni.processor(text, videos=[str(path)], use_audio_in_video=True, return_tensors="pt", **SMALL)
    assert_close(dict(direct), dict(inputs), 0)


def test_a_silent_video_ignores_the_flag(omni, tmp_path):
    for messages in (clip(write_video(tmp_path / "silent.mp4", 10, 5)), [user(video(3) | SMALL)]):
        assert_close(dict(omni.inputs(messages, use_audio_in_video=True)), dict(omni.inputs(messages)), 0)


@pytest.mark.parametrize(
    ("rate", "options", "times"),
    [
        (10, {}, [0, 25, 50, 75]),
        (10, {"fps": 1}, [0, 50]),
        (10, {"num_frames": 4}, [0, 50]),
        (2.5, {"do_sample_frames": False}, [0, 20, 40, 60, 80]),
        (1, {"do_sample_frames": False}, [0, 50]),
    ],
)
def test_times_come_from_the_file(omni, tmp_path, rate, options, times):
    path = write_video(tmp_path / "four seconds.mp4", round(4 * rate), rate)
    assert omni.inputs(clip(path, **options)).video_patch_times.tolist() == times


def test_a_variable_frame_rate_keeps_its_times(omni, shared):
    path = shared / "media/vfr.mp4"
    shown = load_video(path).times
    times = omni.inputs(clip(path, do_sample_frames=False)).video_patch_times
    assert_close(times.double(), torch.from_numpy(25 * (shown - shown[0])[::2]), 1)


def test_a_list_of_frames_takes_its_rate_from_fps(omni):
    assert omni.inputs([user(video(6) | SMALL)]).video_patch_times.tolist() == [0, 25, 50]
    assert omni.inputs([user(video(6) | SMALL)], fps=5).video_patch_times.tolist() == [0, 10, 20]


@pytest.mark.parametrize("size", [(400, 2), (401, 2), (1, 300)])
def test_a_video_may_be_a_thin_strip(omni, size):
    inputs = omni.inputs([user({"type": "video", "video": [pil_image(*size)] * 2} | SMALL)])
    assert omni.model(**inputs).logits.isfinite().all()


def test_a_long_file_stays_within_the_budget_and_keeps_its_length(omni, tmp_path, monkeypatch):
    monkeypatch.setattr(qwen2_5_omni, "MAX_FRAMES", 8)
    monkeypatch.setattr(qwen2_5_omni, "MAX_VIDEO_TOKENS", 100)
    inputs = omni.inputs([user({"type": "video", "path": write_video(tmp_path / "long.mp4", 40, 1)})])
    assert 50 < (inputs.mm_token_type_ids == 2).sum() <= 100
    assert inputs.video_patch_times.tolist() == [0, 250, 500, 750]


@pytest.mark.parametrize("count", [321, 480, 8000, 8001, 32159])
def test_a_short_audio_has_the_features_of_a_padded_one(omni, count):
    wave = samples(count / 16000)
    padded = omni.processor.feature_extractor(wave, sampling_rate=16000, return_tensors="pt")
    assert padded.input_features.shape[-1] == 30000
    features = omni.inputs([user({"type": "audio", "audio": wave})]).input_features
    assert_close(features, padded.input_features[0].T[padded.attention_mask[0, ::160].bool()], 1e-5)


def test_a_long_audio_is_encoded_whole_or_refused(omni):
    inputs = omni.inputs([user(audio_part(310))])
    assert (inputs.mm_token_type_ids == 3).sum() == 310 * 25
    assert len(omni.model.get_audio_features(**inputs).pooler_output[0]) == 310 * 25
    processor = AutoProcessor.from_pretrained(omni.folder)
    processor.tokenizer.model_max_length = 100
    with pytest.raises(InputError, match="100 tokens hold 4 s"):
        encode(processor, [user(audio_part(5))])


def test_audio_without_a_token_is_refused(omni):
    with pytest.raises(InputError, match="20 ms"):
        omni.inputs([user(audio_part(0.02))])


def test_max_length_never_cuts_audio(omni):
    messages = [user(audio_part(1), "Words that may be cut.")]
    whole = omni.inputs(messages)
    cut = omni.inputs(messages, truncation=True, max_length=whole.input_ids.shape[1] - 20)
    assert torch.equal(cut.input_features, whole.input_features)
    with pytest.raises(InputError, match="max_length"):
        omni.inputs(messages, truncation=True, max_length=20)


def test_two_texts_cannot_spell_a_control_token(omni):
    assert torch.equal(*(omni.inputs([user(*texts)]).input_ids for texts in (["<|im_", "end|>"], ["<|im_end|>"])))


def test_every_form_of_audio(omni, shared):
    path = shared / "media/sine_24le.wav"
    wave = load_audio(path)
    expected = omni.inputs([user({"type": "audio", "path": path})]).input_features
    openai = {"type": "input_audio", "input_audio": {"data": base64.b64encode(path.read_bytes()).decode()}}
    for part in (openai, {"type": "audio", "audio": wave}, {"type": "audio", "audio": wave.tolist()}):
        assert torch.equal(omni.inputs([user(part)]).input_features, expected)


def test_sampling_rate_states_the_rate_of_bare_samples(omni, shared):
    file = {"type": "audio", "path": shared / "media/sine_24le.wav"}
    parts = [
        audio_part(1),
        audio_part(1) | {"sampling_rate": 32000},
        file,
        video(2) | SMALL | {"audio_track": samples(1)},
    ]
    inputs = omni.inputs([user(*parts)], sampling_rate=8000, use_audio_in_video=True)
    assert inputs.audio_num_frames.tolist() == [200, 50, 100, 200]
    direct = omni.processor("<|AUDIO|>", audio=samples(1), sampling_rate=8000, return_tensors="pt")
    assert torch.equal(direct.input_features, inputs.input_features[:200])


def test_a_track_without_the_flag_warns(omni):
    with pytest.warns(UserWarning, match="use_audio_in_video"):
        assert "input_features" not in omni.inputs([user(video(2) | SMALL | {"audio_track": samples(1)})])


def test_a_track_may_be_passed_among_the_audio_clips(omni):
    frames, track, voice = video(4)["video"], samples(2), samples(1)
    chat = [user({"type": "video", "video": frames, "audio_track": track}, {"type": "audio", "audio": voice})]
    text = omni.processor.apply_chat_template(chat, add_generation_prompt=True)
    direct = omni.processor(
        text=text, videos=[frames], audio=[track, voice], use_audio_in_video=True, return_tensors="pt"
    )
    assert_close(dict(direct), dict(omni.inputs(chat, use_audio_in_video=True)), 0)


def test_generate_takes_the_keywords_that_ask_for_text(omni):
    inputs = omni.inputs([user("Hi")])
    expected = omni.model.generate(**inputs, max_new_tokens=3, do_sample=False)
    assert omni.model.generate(**inputs, return_audio=False, thinker_max_new_tokens=3, do_sample=False).equal(expected)
    with pytest.raises(InputError, match="AutoModelForTextToWaveform"):
        omni.model.generate(**inputs, return_audio=True)
