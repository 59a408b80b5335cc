"""The inputs of chats with text and images."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from PIL import Image

from polyvlm import ChatCollator, InputError
from polyvlm.processors.conversion import as_multimodal
from polyvlm.processors.core.task import Task

from ...helpers import encode, image, pil_image, reply, user, without
from ..tiny import trl_template
from .common import CHATS, QUESTION, asked, assert_same, labelled, named


def test_a_chat_gets_the_stock_inputs_alone_and_in_a_batch(stock, ours):
    for chat in CHATS:
        assert_same(encode(ours, chat), stock.inputs(chat))
    assert_same(encode(ours, CHATS), stock.inputs(CHATS))
    right = ours.collate([asked(ours, chat) for chat in CHATS[:4]], "right")
    assert_same(right, stock.inputs(CHATS[:4], {"padding_side": "right"}))
    assert ours.apply_chat_template(CHATS) == stock.processor.apply_chat_template(CHATS)


def test_an_item_holds_its_inputs_alone_and_knows_its_placeholders(stock, ours):
    sequence = asked(ours, CHATS[2])
    parts = [part for part in CHATS[2][0]["content"] if part["type"] == "image"]
    for item, extent, part in zip(sequence.items, sequence.extents, parts, strict=True):
        alone = stock.inputs([user(part, "x")])
        assert_same(item.tensors, without(alone, "input_ids", "attention_mask", *ours.token_input_names))
        placeholder = stock.model.config.image_token_id
        assert sequence.ids[extent.start : extent.stop].count(placeholder) == (alone["input_ids"] == placeholder).sum()


def test_a_prompt_with_generated_ids_continues_as_generate_does(stock, ours):
    greedy = {"do_sample": False, "suppress_tokens": ours.placeholder_ids}
    replies = [
        stock.model.generate(**stock.inputs(chat), **greedy, min_new_tokens=4, max_new_tokens=4)[0, -4:].tolist()
        for chat in CHATS[:3]
    ]
    sequences = [asked(ours, chat).extended(ids[:-1]) for chat, ids in zip(CHATS, replies, strict=False)]
    batch = ours.collate(sequences, "left", length=max(len(sequence.ids) for sequence in sequences) + 2)
    output = stock.model.generate(**batch, **greedy, min_new_tokens=1, max_new_tokens=1)
    assert output[:, -1].tolist() == [ids[-1] for ids in replies]


def test_a_truncated_example_keeps_the_logits_of_its_start(stock, ours):
    example = {"messages": [*QUESTION, reply("A cat."), user(image(30, 80, 4), "And this?"), reply("A dog.")]}
    second = ChatCollator(ours).encode(example).extents[1]
    whole, short = (ChatCollator(ours, length)([example]) for length in (None, second.start + 1))
    assert short["input_ids"].shape[1] == second.start
    logits = stock.model(**whole).logits[:, : second.start]
    torch.testing.assert_close(stock.model(**short).logits, logits, atol=1e-4, rtol=0)


def test_pixels_that_were_removed_are_left_out_and_their_layout_stays(stock, ours):
    sequences = [asked(ours, chat) for chat in CHATS[:4]]
    for item in (item for sequence in sequences for item in sequence.items):
        del item.tensors["pixel_values"]
    assert_same(ours.collate(sequences, "left"), without(stock.inputs(CHATS[:4]), "pixel_values"))


@pytest.mark.parametrize("name", named("gemma4-channel", "gemma3", "llava_next"))
def test_a_system_prompt_may_be_a_string(pair, name):
    stock, ours = pair(name)
    chat = [{"role": "system", "content": "Be brief."}, *QUESTION]
    expected = stock.inputs(CHATS[-1] if name == "llava_next" else chat)  # Its template drops a string.
    assert_same(encode(ours, chat), expected)
    assert_same(
        encode(ours.with_task(Task(system="Be brief.", prompt="What is this?")), [user(image(90, 60, 1))]), expected
    )


def test_training_and_inference_write_a_system_prompt_as_the_task_does(pair):
    """Gemma 4's template writes a space after typed parts, and none after a string."""
    _, ours = pair("gemma4-channel")
    expected = asked(ours.with_task(Task(system="Be brief.")), QUESTION).ids
    assert asked(ours, CHATS[-1]).ids == expected
    assert labelled(ours, [*CHATS[-1], reply("Yes.")])[0][: len(expected)] == expected


def test_a_template_that_reads_only_a_string_gets_the_system_prompt_as_one(pair):
    stock, ours = pair("gemma4-channel")
    ours.chat_template = trl_template("gemma4_v6")
    chat = [{"role": "system", "content": "Be brief."}, *QUESTION]
    assert_same(encode(ours, CHATS[-1]), stock.inputs(chat, chat_template=ours.chat_template))


@pytest.mark.slow
def test_threads_that_share_a_processor_do_not_disturb_each_other(pair):
    _, ours = pair("mistral3")
    batches = [CHATS, [[user("[INST] a " * 200)]]] * 20
    with ThreadPoolExecutor(4) as pool:
        for chats, actual in zip(batches, list(pool.map(partial(encode, ours), batches)), strict=True):
            assert_same(actual, encode(ours, chats))


def test_a_document_is_an_image_for_each_page(pair, tmp_path):
    stock, ours = pair("qwen3_vl")
    pages = [pil_image(40, 60, seed) for seed in (1, 2)]
    pages[0].save(tmp_path / "scan.tiff", save_all=True, append_images=pages[1:])
    actual = encode(ours, [user({"type": "document", "path": str(tmp_path / "scan.tiff")}, "Read.")])
    assert_same(actual, stock.inputs([user(*({"type": "image", "image": page} for page in pages), "Read.")]))


def test_images_are_read_as_for_our_families_and_within_the_limits(pair, monkeypatch):
    stock, ours = pair("qwen3_vl")
    clear, white = (Image.new(*how) for how in (("RGBA", (40, 40)), ("RGB", (40, 40), "white")))
    assert_same(
        encode(ours, [user({"type": "image", "image": clear})]), stock.inputs([user({"type": "image", "image": white})])
    )
    monkeypatch.setenv("POLYVLM_LIMIT_PROMPT_TOKENS", "40")
    with pytest.raises(InputError, match=r"at least 48 tokens, and the limit is 40"):
        encode(ours, [user(*[image(64, 64)] * 20)])


def test_items_that_bear_on_each_other_are_one_item(stock_checkpoints):
    """transformers' LLaVA-OneVision tiles an image only if it is the prompt's only one."""
    from transformers import LlavaOnevisionImageProcessor, LlavaOnevisionProcessor, LlavaOnevisionVideoProcessor

    base = stock_checkpoints("llava").processor
    images = LlavaOnevisionImageProcessor(size={"height": 16, "width": 16}, image_grid_pinpoints=[[16, 32], [32, 16]])
    options = {"num_image_tokens": 16, "vision_feature_select_strategy": "full", "chat_template": base.chat_template}
    stock = LlavaOnevisionProcessor(images, base.tokenizer, LlavaOnevisionVideoProcessor(), **options)
    ours, padding = as_multimodal(stock), {"padding": True, "padding_side": "left"}
    assert len(asked(ours, CHATS[2]).items) == 1
    assert_same(encode(ours, CHATS[:3], **padding), encode(stock, CHATS[:3], processor_kwargs=padding))
