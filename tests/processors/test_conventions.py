"""What programs expect of any processor of transformers."""

import dataclasses

import pydantic
import pytest
from transformers import AutoImageProcessor, AutoProcessor, AutoVideoProcessor

from polyvlm import ChatCollator, InputError

from ..helpers import assert_close, encode, image, pil_image, reply, user, video, write_video

PARTS = "{{ m.content[0].text }}"
TEXT = "{{ m.content }}"


def template(content):
    return (
        "{% for m in messages %}{% if m.role == 'user' %}Q: CONTENT\nA:{% else %}"
        "{% generation %} CONTENT END{% endgeneration %} {% endif %}{% endfor %}"
    ).replace("CONTENT", content)


def reload(checkpoint, **options):
    return type(checkpoint.processor).from_pretrained(checkpoint.folder, **options)


def learned_text(processor, messages, **options):
    batch = encode(processor, messages, add_generation_prompt=False, return_assistant_tokens_mask=True, **options)
    return processor.decode(batch["input_ids"][batch["assistant_masks"].bool()]).strip()


def test_model_input_names_are_what_the_processor_returns(tiny):
    assert sorted(tiny.inputs(tiny.conversations())) == sorted(tiny.processor.model_input_names)


def test_padding_that_was_chosen_on_loading_is_the_default(tiny):
    processor = reload(tiny, padding="max_length", max_length=90)
    assert len(processor(text="Hello")["input_ids"][0]) == encode(processor, [user("Hi")])["input_ids"].shape[1] == 90
    assert len(processor(text="Hello", padding=False)["input_ids"][0]) < 90


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llava-onevision", {"do_image_splitting": False, "num_frames": 2, "do_normalize": False}),
        ("minicpm-v-4.5", {"max_slice_nums": 1, "fps": 1, "do_normalize": False}),
        ("intern-s1-moe", {"crop_to_patches": False, "num_frames": 2}),
        ("qwen2.5-omni", {"fps": 1, "image_mean": [0.1, 0.2, 0.3]}),
        ("smolvlm", {"max_image_size": {"longest_edge": 16}, "num_frames": 2}),
    ],
)
def test_media_options_that_were_chosen_on_loading_apply_and_are_saved(checkpoints, tmp_path, family, options):
    tiny = checkpoints(family)
    messages = [user(image(130, 60), {"type": "video", "path": write_video(tmp_path / "a.mp4", 12, 4)}, "Why?")]
    expected = dict(tiny.inputs(messages, **options))
    assert expected["input_ids"].shape != tiny.inputs(messages)["input_ids"].shape
    reload(tiny, **options).save_pretrained(tmp_path)
    for processor in (reload(tiny, **options), type(tiny.processor).from_pretrained(tmp_path)):
        assert_close(dict(encode(processor, messages)), expected, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": True, "text_kwargs": {"padding": False}},
        {"fps": 1, "processor_kwargs": {"videos_kwargs": {"fps": 2}}},
        {"do_normalize": True, "images_kwargs": {"do_normalize": False}},
    ],
    ids=str,
)
def test_an_option_with_two_values_is_refused(onevision, options):
    with pytest.raises(InputError, match="given twice"):
        onevision.processor(text="Hello", **options)
    with pytest.raises(InputError, match="given twice"):
        onevision.inputs([user("Hello")], **options)


def test_an_option_in_a_group_applies_to_that_modality_alone(checkpoints):
    omni = checkpoints("qwen2.5-omni")
    small, large = {"max_pixels": 56 * 56}, {"max_pixels": 112 * 112}
    expected = dict(omni.inputs([user(image(300, 300) | large, video(2) | small)]))
    messages = [user(image(300, 300), video(2))]
    assert_close(dict(omni.inputs(messages, images_kwargs=large, videos_kwargs=small)), expected, 0)
    tuned = omni.processor.with_task(omni.processor.task.override(processor_kwargs=large))
    assert_close(dict(encode(tuned, messages, videos_kwargs=small)), expected, 0)


def test_messages_and_parts_may_be_objects(tiny):
    turn = dataclasses.make_dataclass("Turn", ["role", "content"])
    part = dataclasses.make_dataclass("Part", ["type", "image"])
    answer = pydantic.create_model("Answer", role=str, content=str, tool_calls=(list | None, None))
    messages = [turn("user", [part(**image(30, 30)), "What?"]), answer(role="assistant", content="A"), user("Sure?")]
    assert_close(
        dict(tiny.inputs(messages)), dict(tiny.inputs([user(image(30, 30), "What?"), reply("A"), user("Sure?")]))
    )


@pytest.mark.parametrize("content", [PARTS, TEXT], ids=["parts", "text"])
def test_the_assistant_mask_follows_generation_blocks(tiny, content):
    messages = [user("Why?"), reply("Sun.", weight=0), user("No."), reply("Rain.")]
    assert learned_text(tiny.processor, messages, chat_template=template(content)) == "Rain. END"


def test_the_collator_learns_what_a_generation_block_holds_and_then_stops(onevision):
    processor = reload(onevision)
    processor.chat_template = template(PARTS)
    labels = ChatCollator(processor)([{"messages": [user("Why?"), reply("Rain.")]}])["labels"]
    assert processor.decode(labels[labels != -100]) == " Rain. END<|im_end|>"


def test_the_end_token_after_a_generation_block_is_learned(shared):
    processor = AutoProcessor.from_pretrained(shared / "goldens/llava-onevision/checkpoint")
    assert "generation %}" in processor.chat_template
    sequence = processor.encode_conversation([user("Why?"), reply("Rain.")], for_training=True)
    assert processor.decode(sequence.ids[sequence.in_reply.index(True) :]) == "Rain.<|im_end|>"
    assert sequence.in_reply[-1]


@pytest.mark.parametrize("version", ["2.5", "2.6", "4.0", "4.5"])
def test_minicpms_preprocessors_load_and_give_the_processors_tensors(shared, version):
    folder = shared / f"goldens/minicpm-v-{version}/checkpoint"
    processor, images = AutoProcessor.from_pretrained(folder), [pil_image(300, 90), pil_image(40, 50)]
    expected = encode(processor, [user(*({"type": "image", "image": each} for each in images))], max_slice_nums=2)
    inputs = AutoImageProcessor.from_pretrained(folder, max_slice_nums=2)(images, return_tensors="pt")
    assert_close(dict(inputs), {name: expected[name] for name in processor.media_input_names["image"]}, 0)
    if "video" in processor.markers:
        expected, inputs = (
            encode(processor, [user(video(3))]),
            AutoVideoProcessor.from_pretrained(folder)(video(3)["video"]),
        )
        assert_close(dict(inputs), {name: expected[name] for name in processor.media_input_names["video"]}, 0)
