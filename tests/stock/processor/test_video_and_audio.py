"""The inputs of videos and audio."""

import json
import re
import shutil

import av
import pytest
from transformers import AutoProcessor
from transformers.video_utils import load_video as stock_load_video

import polyvlm
from polyvlm import InputError
from polyvlm.processors.stock.processor import StockProcessor

from ...helpers import encode, image, user, video, write_video
from ..tiny import WITH_VIDEO
from .common import QUESTION, asked, assert_same, named, tone


@pytest.mark.parametrize("name", named(*WITH_VIDEO))
@pytest.mark.parametrize("options", [{}, {"fps": 1}, {"num_frames": 6}])
def test_a_video_file_gives_the_tensors_of_the_stock_sampling(pair, tmp_path, name, options):
    stock, ours = pair(name)
    path = write_video(tmp_path / "clip.mp4", 30, 10)
    chat = [user({"type": "video", "path": path}, image(40, 30), "What happens?")]
    if not all(map(ours.takes, options)):  # The stock processor would ignore it.
        with pytest.raises(InputError, match=f"`{min(options)}` is neither an option"):
            encode(ours, chat, **options)
        return
    frames, metadata = stock_load_video(path, backend="pyav")
    sampled = {"video_metadata": [metadata]} | (options and {"fps": None, "num_frames": None} | options)
    reference = stock.processor
    if name.startswith("gemma4") and "fps" in options:  # Its default number of frames would outrank the rate.
        reference = AutoProcessor.from_pretrained(stock.folder)
        reference.video_processor.num_frames = None
    expected = encode(
        reference, [user({"type": "video", "video": frames}, image(40, 30), "What happens?")], processor_kwargs=sampled
    )
    assert_same(encode(ours, chat, **options), expected)


@pytest.mark.parametrize("name", named(*WITH_VIDEO))
def test_videos_of_different_lengths_share_a_batch(pair, tmp_path, name):
    stock, ours = pair(name)
    paths = [write_video(tmp_path / f"{frames}.mp4", frames, 4) for frames in (3, 12)]
    chats = [*([user({"type": "video", "path": path}, "What happens?")] for path in paths), [user(video(2))]]
    chats += [QUESTION] * (name != "glm4v")  # That model takes no image in a batch with a video.
    together = stock.model.generate(**encode(ours, chats), do_sample=False, max_new_tokens=1)[:, -1]
    assert together.tolist() == [stock.model(**encode(ours, chat)).logits[0, -1].argmax() for chat in chats]


def test_frames_keep_their_times(pair, tmp_path):
    _, ours = pair("qwen3_vl")
    clip = polyvlm.load_video(write_video(tmp_path / "clip.mp4", 40, 10), fps=1)
    metadata = {"fps": 10, "total_num_frames": 40, "frames_indices": [0, 10, 20, 30]}
    timed = encode(ours, [user({"type": "video", "video": clip})])
    assert_same(timed, encode(ours, [user({"type": "video", "video": clip.frames})], video_metadata=[metadata]))
    assert re.findall(r"([\d.]+) seconds>", ours.decode(timed["input_ids"][0])) == ["0.5", "2.5"]
    with pytest.raises(InputError, match="its frames have no times"):
        encode(ours, [user({"type": "video", "video": clip.frames})], fps=1)


@pytest.mark.slow
def test_a_processor_that_does_not_sample_gets_a_bounded_number_of_frames(pair, tmp_path):
    _, ours = pair("internvl")
    chat = [user({"type": "video", "path": write_video(tmp_path / "clip.mp4", 50, 10)})]
    assert [len(encode(ours, chat, **options)["pixel_values"]) for options in ({}, {"do_sample_frames": False})] == [
        32,
        50,
    ]


def test_audio_gets_the_stock_inputs_unless_it_would_be_cut(pair):
    stock, ours = pair("gemma4-channel")
    chats = [[user(tone(0.5), "Hear.")], QUESTION, [user(tone(6), image(30, 30), tone(1))]]
    assert_same(encode(ours, chats), stock.inputs(chats))
    with pytest.raises(InputError, match="the audio lasts 31 s, and this model would hear only its start"):
        encode(ours, [user(tone(31))])


def test_a_model_that_hears_gets_the_audio_of_a_video(pair, tmp_path):
    _, ours = pair("gemma4-channel")
    with av.open(str(path := tmp_path / "clip.mkv"), "w") as container:
        frames = container.add_stream("libx264", rate=4, width=48, height=32, pix_fmt="yuv420p")
        sound = container.add_stream("pcm_f32le", rate=16000, layout="mono")
        samples = av.AudioFrame.from_ndarray(tone(1)["audio"][None], format="flt", layout="mono")
        samples.sample_rate = 16000
        for frame in video(4)["video"]:
            container.mux(frames.encode(av.VideoFrame.from_image(frame)))
        container.mux([*frames.encode(), *sound.encode(samples), *sound.encode()])
    clip = {"type": "video", "path": str(path)}
    heard, apart = (
        asked(ours, [user(clip, "What?")]),
        asked(ours, [user(clip, tone(1), "What?")], use_audio_in_video=False),
    )
    assert [item.modalities for item in heard.items] == [{"video"}, {"audio"}]
    assert (heard.ids, heard.items) == (apart.ids, apart.items)


def test_a_modality_that_the_model_does_not_take_is_refused_by_name(stock, ours):
    takes = ["image", *["video"] * (stock.name in WITH_VIDEO), *["audio"] * stock.name.startswith("gemma4")]
    assert list(ours.markers) == takes
    for part in (part for part in (video(2), tone(1)) if part["type"] not in takes):
        with pytest.raises(InputError, match=f"this model takes no {part['type']}"):
            encode(ours, [user(part, "What?")])


def test_a_modality_without_an_encoder_and_media_that_the_template_drops_are_refused(stock_checkpoints, tmp_path):
    folder = shutil.copytree(stock_checkpoints("gemma4-channel").folder, tmp_path / "deaf")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"audio_config": None}))
    deaf = StockProcessor.from_pretrained(folder)
    with pytest.raises(InputError, match="this model takes no audio"):
        encode(deaf, [user(tone(1))])
    with pytest.raises(InputError, match=r"have 1 image\(s\), but the chat template writes 0"):
        encode(deaf, [user("Be brief.", image(30, 30)) | {"role": "system"}, user("Hi.")])
