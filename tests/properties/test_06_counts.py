"""Tokens and features agree at every size, and where they do not, the sequence is named."""

import random

import pytest
import torch

from polyvlm import InputError
from polyvlm.configs.base import TOKEN_TYPES
from polyvlm.modeling.core.backbone import MAIN_INPUTS

from ..helpers import GREEDY, image, user, video, without

ONCE_FAILED = [(171, 152), (184, 161), (198, 176), (333, 296), (369, 328), (488, 183), (2560, 1669)]
EXTREMES = [(1, 1), (2, 3), (1, 900), (3, 3000), (44, 44), (45, 44)]
PER_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids")


def assert_counts_agree(tiny, *parts):
    inputs = tiny.inputs([user(*parts)])
    modality = parts[0]["type"]
    features = getattr(tiny.model, f"get_{modality}_features")(**inputs).pooler_output
    assert len(features) == len(parts)
    assert sum(map(len, features)) == (inputs.mm_token_type_ids == TOKEN_TYPES[modality]).sum() > 0
    assert all(item.isfinite().all() for item in features)


@torch.no_grad()
def test_counts_agree_at_every_size(tiny):
    draw = random.Random(0)
    for width, height in ONCE_FAILED + EXTREMES + [(draw.randint(1, 300), draw.randint(1, 300)) for _ in range(25)]:
        assert_counts_agree(tiny, image(width, height))
        assert_counts_agree(tiny, image(height, width))
        assert_counts_agree(tiny, image(width, height), image(30, 20))
    for frames in (1, 2, 7) if "video" in tiny.modalities else ():
        assert_counts_agree(tiny, video(frames), video(3))


@pytest.fixture(params=["forward", "generate"])
def run(request, tiny):
    return tiny.model if request.param == "forward" else lambda **inputs: tiny.model.generate(**inputs, **GREEDY)


def test_spans_without_media(tiny, run):
    batch = tiny.inputs([[user("Hello")], [user(image(50, 50))]])
    for inputs in (without(batch, "pixel_values"), {name: batch[name] for name in PER_TOKEN[:2]}):
        with pytest.raises(InputError, match=r"sequence 1: .* placeholders but no image"):
            run(**inputs)


def test_media_without_spans(tiny, run):
    with pytest.raises(InputError, match=r"sequence 0: .* no placeholders"):
        run(**{**tiny.inputs([user(image(50, 50))]), **tiny.inputs([user("Hello")])})


def test_a_sequence_cannot_take_the_image_of_another(tiny, run):
    batch = tiny.inputs([[user(image(50, 50))], [user("Hello")]])
    with pytest.raises(InputError, match="sequence 0"):
        run(**{**batch, **{name: batch[name].flip(0) for name in PER_TOKEN}})


@pytest.mark.parametrize("dropped", [(), ("batch_num_images",)], ids=["with counts", "without"])
def test_totals_that_agree_do_not_hide_sequences_that_do_not(tiny, run, dropped):
    batch = tiny.inputs([[user(image(50, 50, seed), "Hello")] for seed in range(2)])
    last = int(batch.mm_token_type_ids[0].nonzero().max())
    for name in ("input_ids", "mm_token_type_ids"):
        batch[name][1, last + 1], batch[name][0, last] = batch[name][0, last].item(), batch[name][0, last + 1].item()
    with pytest.raises(InputError, match="sequence 0"):
        run(**without(batch, *dropped))


def test_token_types_must_fit_the_ids(tiny, run):
    batch = tiny.inputs([user(image(50, 50), "Hello")])
    with pytest.raises(InputError, match="no placeholders"):
        run(**{**batch, "mm_token_type_ids": batch.mm_token_type_ids.roll(2, dims=1)})
    with pytest.raises(InputError, match="shape"):
        run(**{**batch, "mm_token_type_ids": batch.mm_token_type_ids[:, 1:]})


def test_a_modality_that_the_family_lacks(tiny, run):
    for modality in TOKEN_TYPES.keys() - set(tiny.modalities):
        with pytest.raises(InputError, match=f"sequence 1: this model takes no {modality}"):
            tiny.inputs([[user("Hello")], [user({"type": modality, "path": "clip"})]])
        with pytest.raises(InputError, match=f"takes no {modality}"):
            run(**tiny.inputs([user("Hello")]), **{MAIN_INPUTS[modality]: torch.zeros(1, 4)})


def test_the_processor_pairs_markers_and_media_per_sequence(tiny):
    parts = [image(90, 60, 1), image(30, 50, 2)]
    chats = [[user(*parts)], [user("Hello")]]
    prompts = tiny.processor.apply_chat_template(chats, add_generation_prompt=True)
    first, second = (part["image"] for part in parts)
    for images in ([[first, second], []], [first, second]):
        made = tiny.processor(text=prompts, images=images, return_tensors="pt")
        torch.testing.assert_close(dict(made), dict(tiny.inputs(chats)))
    for images in ([[first], [second]], None):
        with pytest.raises(InputError, match="sequence 0: the prompt has 2 image marker"):
            tiny.processor(text=prompts, images=images)


def test_truncation_never_cuts_a_span(tiny):
    chat = [user(image(90, 60), "A question that goes on for a while")]
    whole = tiny.inputs(chat)
    end = int(whole.mm_token_type_ids[0].nonzero().max()) + 1
    assert tiny.inputs(chat, truncation=True, max_length=end).input_ids.equal(whole.input_ids[:, :end])
    with pytest.raises(InputError, match="would cut its media"):
        tiny.inputs(chat, truncation=True, max_length=end - 1)
