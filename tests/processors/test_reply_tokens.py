"""In a reply, only turn markers and media placeholders stay text."""

# ruff: noqa: RUF001 (DeepSeek's tokens are spelled with full-width bars)

from functools import partial
from itertools import compress

import pytest

from polyvlm import ChatCollator, InputError
from polyvlm.loading.load import load_processor

from ..helpers import image, reply, user


def learned_ids(processor, question, text):
    batch = ChatCollator(processor)([{"messages": [user(image(50, 40), question), reply(text)]}])
    return batch.input_ids[batch["labels"] == -100].tolist(), batch.input_ids[batch["labels"] != -100].tolist()


def test_a_special_token_of_the_users_own_is_learned_and_shown(tiny):
    processor = load_processor(str(tiny.folder))
    processor.tokenizer.add_tokens(["<SEG>"], special_tokens=True)
    added = processor.tokenizer.convert_tokens_to_ids("<SEG>")
    text = f"It is <SEG>, not {tiny.spec.end_token} or {processor.markers['image']}."
    prompt, learned = learned_ids(processor, "Where is <SEG>?", text)
    assert (prompt.count(added), learned.count(added)) == (0, 1)
    assert set(learned[:-1]) & processor.text_encoder().control_ids == {added}
    assert "<SEG>" in processor.text_encoder().decode_reply(learned)


@pytest.mark.parametrize(
    ("golden", "tokens", "markers"),
    [
        (
            "deepseek-v4-vision",
            ["<｜ref｜>", "<｜box｜>", "<｜place▁holder▁no▁799｜>"],
            ["<｜User｜>", "<｜deepseek_image｜>"],
        ),
        ("minicpm-v-2.6", ["<ref>", "<box>", "</box>"], ["<|im_start|>", "<image>", "<slice>"]),
    ],
)
def test_the_checkpoints_grounding_and_spare_tokens_are_learned(shared, golden, tokens, markers):
    processor = load_processor(str(shared / "goldens" / golden / "checkpoint"))
    _, learned = learned_ids(processor, "Where?", "x".join(tokens + markers))
    written = set(processor.tokenizer.convert_ids_to_tokens(learned))
    assert written & {*tokens, *markers} == set(tokens)


def test_collating_work_grows_with_the_turns_and_not_with_their_square(tiny, monkeypatch):
    kind, lengths = type(tiny.processor.tokenizer), []
    tokenize, render = kind.__call__, tiny.processor.template_content

    def work(turns):
        lengths.clear()
        ChatCollator(tiny.processor)([{"messages": [user("And this one?"), reply("A square.")] * turns}])
        return sum(lengths)

    with monkeypatch.context() as patch:
        patch.setattr(kind, "__call__", lambda self, text, **o: lengths.append(len(text)) or tokenize(self, text, **o))
        assert 0 < work(100) < 12 * work(10)
    monkeypatch.setattr(type(tiny.processor), "template_content", lambda _, parts: lengths.append(1) or render(parts))
    assert 0 < work(100) < 12 * work(10)


@pytest.mark.parametrize("name", ["enable_think", "thinking", "role", "content"])
def test_a_word_of_the_template_is_no_option(minicpm, name):
    with pytest.raises(InputError, match=name):
        minicpm.inputs([user("Hi")], **{name: False})


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("family", ["minicpm-v-4.5", "intern-s1-mini", "deepseek-v4-vision"])
def test_a_plain_reply_is_learned_after_the_generation_prompt_and_comes_back_plain(checkpoints, family, thinking):
    processor = checkpoints(family).processor
    encode = partial(processor.encode_conversation, enable_thinking=thinking)
    prompt = encode([user("What?")], add_generation_prompt=True).ids
    trained = encode([user("What?"), reply("cat")], for_training=True, match_inference=True)
    assert trained.ids[: trained.in_reply.index(True)] == prompt

    decoder, learned = processor.text_encoder(), list(compress(trained.ids, trained.in_reply))
    assert decoder.decode_reply(learned) == "cat"
    for length in range(1, len(learned)):  # What a stream would send.
        text = decoder.decode_reply(learned[:length])
        assert "cat".startswith(text) or not decoder.is_settled(learned[:length], text)
