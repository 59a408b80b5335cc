"""The processor's options, and its errors for malformed input."""

import copy
import pickle

import numpy as np
import pytest
import torch

from polyvlm import InputError

from ..helpers import encode, image, pil_image, reply, user, video, write_video


@pytest.mark.parametrize(
    ("conversation", "cause"),
    [
        ("Hello", "must be a list"),
        ([], "at least one message"),
        ([{"content": "Hi"}], "message 0: it has no `role`"),
        ([user("Hi"), {"role": "user"}], "message 1: it has no `content`"),
        ([{"role": "user", "content": 3}], "`content` is a int"),
        ([user(pil_image(9, 9))], "a part is a Image"),
        ([user("Hi"), {"role": "assistant", "tool_calls": [{"name": "now"}]}], "would drop `tool_calls`"),
        ([user("caf\udce9")], "lone surrogate"),
        ([user(image(9, 9), {"type": "image", "image": b"?"})], "item 2 of 2: image given as bytes"),
        ([user({"type": "picture"})], "the type 'picture'"),
        ([user({"type": "text"})], "no string under `text`"),
        ([user({"type": "image"})], "has no source"),
        ([user({"type": "image", "path": "a.png", "url": "b.png"})], "names 2 sources"),
        ([user(image(9, 9) | {"fps": 2})], "`fps` is unknown"),
        (
            [[user("Hi")], [user({"type": "image", "path": "gone.png"})]],
            "sequence 1: image 'gone.png': there is no such file",
        ),
    ],
)
def test_malformed_messages(onevision, conversation, cause):
    with pytest.raises(InputError, match=cause):
        onevision.inputs(conversation)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"processor_kwargs": {"paddign": True}}, "`paddign` is neither"),
        ({"processor_kwargs": {"text_kwargs": {"stride": 2}}}, "`stride` is neither an option"),
        ({"processor_kwargs": {"do_rescale": False}}, "`do_rescale` is False"),
        ({"enable_thinking": True}, "`enable_thinking` is neither"),
        ({"padding": False}, "differ in length"),
        ({"padding": "max_length"}, "needs `max_length`"),
        ({"padding_side": "both"}, "'left' or 'right'"),
        ({"continue_final_message": True}, "Pick one"),
        ({"tokenize": False, "sanitize_control_tokens": True}, "tokenize=True"),
    ],
)
def test_options_that_cannot_be_followed(onevision, options, cause):
    with pytest.raises(InputError, match=cause):
        onevision.inputs([[user("Hi")], [user("Hello")]], **options)


def test_a_role_that_the_template_drops(onevision):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content[0].text }}{% endfor %}"
    chat = [user("Hi"), {"role": "human", "content": "Hello"}]
    with pytest.raises(InputError, match="message 1: the chat template drops the role 'human'"):
        onevision.inputs(chat, chat_template=template)
    assert "Hello" in onevision.processor.decode(onevision.inputs(chat).input_ids[0])


def test_padding_options(onevision):
    chats = [[user("Hi")], [user("Hello")]]
    assert onevision.inputs(chats, padding="max_length", max_length=50).input_ids.shape == (2, 50)
    assert onevision.inputs(chats, pad_to_multiple_of=64).input_ids.shape == (2, 64)
    short, long = onevision.processor.apply_chat_template(chats, tokenize=True)
    assert len(short) < len(long)


def test_continuing_the_final_message(tiny):
    inputs = tiny.inputs([user("Hi"), reply("It is")], add_generation_prompt=False, continue_final_message=True)
    assert tiny.processor.decode(inputs.input_ids[0]).endswith("It is")


def test_output_is_flat_tensors_and_the_messages_are_untouched(tiny):
    chats = tiny.conversations()
    before = copy.deepcopy(chats)
    inputs = tiny.inputs(chats)
    assert {type(value) for value in inputs.values()} == {torch.Tensor}
    np.testing.assert_equal(chats, before)
    # Data loaders send the processor to their workers.
    torch.testing.assert_close(dict(encode(pickle.loads(pickle.dumps(tiny.processor)), chats)), dict(inputs))


def test_parts_in_the_openai_form(onevision, tmp_path):
    pil_image(50, 40).save(tmp_path / "a.png")
    url = (tmp_path / "a.png").as_uri()
    expected = onevision.inputs([user(image(50, 40))]).pixel_values
    for value in (url, {"url": url, "detail": "high"}):
        assert onevision.inputs([user({"type": "image_url", "image_url": value})]).pixel_values.equal(expected)
    clip = write_video(tmp_path / "a.mp4", 3, fps=1)
    assert onevision.inputs([user({"type": "video_url", "video_url": {"url": clip}})]).video_num_frames == 3


def test_every_nesting_of_videos(onevision):
    frames = video(2)["video"]
    array = np.stack(frames)
    expected = onevision.processor(text="<video>", videos=[[frames]], return_tensors="pt")
    for videos in (frames, [frames], array, [array], [[array]], array[None], list(array)):
        made = onevision.processor(text="<video>", videos=videos, return_tensors="pt")
        torch.testing.assert_close(dict(made), dict(expected))


@pytest.mark.parametrize("key", ["photo", "Image_Path", "attachments", "image_id"])
def test_a_key_whose_name_says_media_is_refused(onevision, key):
    question = {"role": "user", "content": "A"}
    with pytest.raises(InputError, match=f"`{key}` would be ignored"):
        onevision.inputs([question | {key: "a"}])
    for harmless in ({key: []}, {f"_{key}": "a.png"}, {"title": "How do I open report.png"}):
        assert onevision.inputs([question | harmless]).input_ids.equal(onevision.inputs([question]).input_ids)


@pytest.mark.parametrize("mark", [{"loss": False}, {"train": "False"}, {"loss_scale": 0.5}, {"skip": 1}], ids=str)
def test_another_tools_loss_mark_is_refused_where_labels_are_made(onevision, mark):
    encode = onevision.processor.encode_conversation
    with pytest.raises(InputError, match=f"message 1: its `{next(iter(mark))}` would be ignored"):
        encode([user("A"), reply("B", **mark)], for_training=True)
    assert encode([user("A"), reply("B", **mark)]).ids == encode([user("A"), reply("B")]).ids
    assert not any(encode([user("A"), reply("B", weight=0, **mark)], for_training=True).in_reply)
    assert any(encode([user("A"), reply("B", loss=True, label="cat")], for_training=True).in_reply)


def test_a_tag_without_its_media_is_refused_in_a_finished_conversation(onevision):
    messages = [user(image(30, 30), "<image><video>What happens?"), reply("Rain.")]
    with pytest.raises(InputError, match="the tag <video>, but no video"):
        onevision.processor.apply_chat_template(messages, tokenize=True)
    [ids] = onevision.processor.apply_chat_template(messages, tokenize=True, sanitize_control_tokens=True)
    assert "<video>What" in onevision.processor.decode(ids)
