"""MiniCPM-V's video recipes, and 4.5's groups of frames."""

import numpy as np
import pytest
import torch

from polyvlm import InputError, load_video
from polyvlm.configs.minicpm_v import View
from polyvlm.processors.media.sampling import Timeline
from polyvlm.processors.media.video import Video
from polyvlm.processors.minicpm_v.video import frames_for_groups, one_per_second, temporal_groups

from ..helpers import assert_close, image, user, video, write_video


def timeline(frames, fps):
    return Timeline(np.arange(frames) / fps, frames / fps)


def groups_in(inputs):
    groups = {}
    for view in (View(*row) for row in inputs.video_views.tolist()):
        groups.setdefault(view.span, []).append(view.time)
    return list(groups.values())


def test_one_frame_a_second_up_to_64():
    assert one_per_second(timeline(100, 29.97)) == [0, 30, 60, 90]
    assert one_per_second(timeline(3, 0.2)) == [0, 1, 2]
    assert one_per_second(timeline(128 * 25, 25)) == [25 * second for second in range(1, 128, 2)]


@pytest.mark.parametrize(
    ("seconds", "rate", "options", "frames", "size"),
    [
        (0.1, 30, {}, 1, 1),
        (10, 30, {}, 30, 1),
        (10, 2, {}, 20, 1),
        (60.9, 30, {}, 183, 1),
        (61, 30, {}, 183, 2),
        (120.1, 30, {}, 360, 3),
        (180, 30, {}, 540, 3),
        (3600, 30, {}, 540, 3),
        (37, 30, {"fps": 5}, 185, 2),
        (3600, 30, {"max_group_size": 6}, 1080, 6),
        (10, 30, {"group_size": 4}, 30, 4),
    ],
)
def test_frames_and_group_size_follow_the_recipe(seconds, rate, options, frames, size):
    clip = timeline(round(seconds * rate), rate)
    chosen = frames_for_groups(clip, options)
    groups = temporal_groups(Video(np.zeros(len(chosen)), clip.times[chosen], clip.duration), options, by_recipe=True)
    assert len(chosen) == frames
    assert list(map(len, groups)) == [size] * (frames // size) + [frames % size] * (frames % size > 0)


def test_temporal_ids_are_truncated_tenths():
    clip = Video(np.zeros(5), np.array([0.0, 0.26, 4.3, 4.4, 4.99]), 5.0)
    assert temporal_groups(clip, {}, by_recipe=True) == [[0], [3], [42], [44], [49]]


def test_a_file_alone_equals_frames_with_hand_built_ids(minicpm, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", 620, fps=10)
    inputs = minicpm.inputs([user({"type": "video", "path": clip}, "What happens?")])

    # 62 s at 3 frames a second are 186 frames, which need groups of 2.
    indices = [int((index + 0.5) * 620 / 186) for index in range(186)]
    ids = [int(index * 0.1 / 0.1) for index in indices]
    groups = [ids[start : start + 2] for start in range(0, 186, 2)]
    assert groups_in(inputs) == groups

    frames = [{"type": "image", "image": frame} for frame in load_video(clip).frames[indices]]
    by_hand = minicpm.inputs(
        [user(*frames, "What happens?")], temporal_ids=groups, use_image_id=False, max_slice_nums=1
    )
    assert inputs.input_ids.equal(by_hand.input_ids)
    assert_close(minicpm.model(**inputs).logits, minicpm.model(**by_hand).logits)


def test_groups_follow_time_in_a_file_with_a_variable_rate(minicpm, shared):
    times = [time for [time] in groups_in(minicpm.inputs([user({"type": "video", "path": shared / "media/vfr.mp4"})]))]
    assert times == sorted(times)
    assert times[-1] >= 30
    assert sum(time < 10 for time in times) <= 4


def test_2_6_samples_a_file_and_slices_its_frames_in_two(checkpoints, tmp_path):
    tiny = checkpoints("minicpm-v-2.6")
    inputs = tiny.inputs([user({"type": "video", "path": write_video(tmp_path / "clip.mp4", 35, fps=10)})])
    assert groups_in(inputs) == [[-1]] * 4
    large = {"type": "video", "video": [image(200, 100)["image"]]}
    assert tiny.inputs([user(large)]).video_num_views.item() == 3


def test_images_are_numbered_after_frames(minicpm):
    text = minicpm.processor.decode(minicpm.inputs([user(video(3), image(30, 30))]).input_ids[0])
    assert text.count("<image_id>") == 1
    assert "<image_id>3</image_id>" in text


def test_temporal_ids_per_part_and_per_sequence(minicpm):
    chats = [[user(video(3, 1))], [user("Hello")], [user(video(2, 2))]]
    by_row = minicpm.inputs(chats, temporal_ids=[[[0, 4], [9]], None, [np.array([1, 2])]])
    assert groups_in(minicpm.inputs(chats[0], temporal_ids=[[0, 4], [9]])) == [[0, 4], [9]]
    chats[0][0]["content"][0]["temporal_ids"] = [[0, 4], [9]]
    chats[2][0]["content"][0]["temporal_ids"] = [[1, 2]]
    torch.testing.assert_close(dict(minicpm.inputs(chats)), dict(by_row))


def test_rendered_prompts_can_be_processed_in_a_second_step(minicpm, tmp_path):
    for source in (video(3)["video"], write_video(tmp_path / "clip.mp4", 20, fps=10)):
        chat = [user({"type": "video", "video": source}, "Well?")]
        prompt = minicpm.processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = minicpm.processor(text=prompt, videos=[source], return_tensors="pt")
        torch.testing.assert_close(dict(inputs), dict(minicpm.inputs(chat)))

    prompt = minicpm.processor.apply_chat_template([user(image(30, 30), video(2))])
    with pytest.raises(InputError, match="their order is unknown"):
        minicpm.processor(text=prompt, images=image(30, 30)["image"], videos=video(2)["video"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temporal_ids": [[0, 1]]}, "for 3 frames"),
        ({"temporal_ids": [[0, 1, 2], []]}, "no empty group"),
        ({"temporal_ids": [0, 1, 2]}, "list of groups"),
        ({"temporal_ids": [[0, 0.5, 1]]}, "whole number"),
        ({"group_size": 2}, "needs the frames' times"),
        ({"max_slice_nums": 0}, "whole number"),
    ],
)
def test_bad_options(minicpm, options, cause):
    with pytest.raises(InputError, match=cause):
        minicpm.inputs([user(video(3))], **options)


def test_groups_are_for_4_5_only(checkpoints):
    with pytest.raises(InputError, match=r"is for MiniCPM-V 4\.5"):
        checkpoints("minicpm-v-4.0").inputs([user(video(2))], temporal_ids=[[0, 1]])
