"""`Chat` gives the replies of a fresh run, and computes only what changed."""

import threading

import pytest
import torch
from peft import get_peft_model

from polyvlm import Chat, InputError, lora_config

from ..helpers import GREEDY, assert_close, count_calls, image, pil_image, user, video


def first_scores():
    """A logits processor, and the list that it fills with each call's scores."""
    seen = []
    return {"logits_processor": [lambda _, scores: seen.append(scores.clone()) or scores]}, seen


def send_and_compare(tiny, chat, content, model=None, **settings):
    """Send `content`, and check the scores of every step against a run without any memory."""
    (watch, seen), (watch_fresh, seen_fresh) = first_scores(), first_scores()
    answer = chat.send(content, **GREEDY, **watch, **settings)
    inputs = tiny.inputs(chat.messages[:-1])
    fresh = (model or tiny.model).generate(**inputs, **GREEDY, **watch_fresh, **settings)
    assert_close(seen, seen_fresh)
    assert answer == tiny.processor.text_encoder().decode_reply(fresh[0, inputs.input_ids.shape[1] :].tolist())


def turns(tiny, seed=0):
    # The thin picture stops OneVision from tiling the first, and makes MiniCPM-V 2.5 pad the first anew.
    yield [image(90, 60, seed), "What is this?"]
    yield "Are you sure?"
    yield [image(4, 400, seed + 1), "And this?"]
    yield [video(2, seed), "And now?"] if "video" in tiny.modalities else "And now?"
    yield from tiny.spec.extra_contents()
    yield "Thanks."


@pytest.mark.slow
def test_interleaved_conversations_equal_fresh_runs(tiny):
    chats = [Chat(tiny.model, tiny.processor) for _ in range(2)]
    for contents in zip(turns(tiny, 0), turns(tiny, 5), strict=True):
        for chat, content in zip(chats, contents, strict=True):
            send_and_compare(tiny, chat, content)
    assert [message["role"] for message in chats[0].messages] == ["user", "assistant"] * len(list(turns(tiny)))


def test_a_follow_up_runs_neither_the_image_nor_its_tokens_again(tiny, tmp_path):
    model = tiny.load()
    chat = Chat(model, tiny.processor)
    pil_image(90, 60).save(tmp_path / "a.png")
    # Random bytes would not give the same ids again, and a sliding window cannot go back to where they part.
    plain = {"sequence_bias": [[[tiny.processor.tokenizer.convert_tokens_to_ids("!")], 100.0]]}
    chat.send([{"type": "image", "path": tmp_path / "a.png"}, "What is this?"], **GREEDY, **plain)
    whole = tiny.inputs([*chat.messages, user("Why?")])
    (tmp_path / "a.png").unlink()

    encoded, embedded = count_calls(model.get_encoder("image")), count_calls(model.get_input_embeddings())
    chat.send("Why?", **GREEDY)
    assert encoded == []
    assert embedded[0].shape[1] < whole.input_ids.shape[1] - whole.mm_token_type_ids[0].nonzero().max() - 10


@pytest.mark.parametrize("mode", [{"num_beams": 2}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_modes_with_a_cache_of_their_own(onevision, mode):
    chat = Chat(onevision.model, onevision.processor, system="Be brief.")
    for index, content in enumerate(turns(onevision)):
        send_and_compare(onevision, chat, content, **mode if index % 2 else {})


def test_with_an_adapter(minicpm):
    base = minicpm.load()
    model = get_peft_model(base, lora_config(base, ("language", "vision"), init_lora_weights=False)).eval()
    chat = Chat(model, minicpm.processor)
    for content in turns(minicpm):
        send_and_compare(minicpm, chat, content, model)


@pytest.mark.slow
def test_stream_adds_up_to_the_reply(tiny):
    streamed, sent = Chat(tiny.model, tiny.processor), Chat(tiny.model, tiny.processor)
    settings = {"do_sample": True, "max_new_tokens": 30, "min_new_tokens": 30}
    for content in list(turns(tiny))[:2]:
        torch.manual_seed(0)
        pieces = list(streamed.stream(content, **settings))
        torch.manual_seed(0)
        assert "".join(pieces) == sent.send(content, **settings)
        assert len(pieces) > 1
    assert streamed.messages[-1] == sent.messages[-1]


def test_a_failed_or_abandoned_turn_leaves_no_trace(onevision):
    chat = Chat(onevision.model, onevision.processor)
    chat.send([image(90, 60), "What is this?"], **GREEDY)
    threads = threading.active_count()

    with pytest.raises(InputError, match="no such file"):
        list(chat.stream([{"type": "image", "path": "missing.png"}]))
    with pytest.raises(ZeroDivisionError):
        chat.send("Fail late", logits_processor=[lambda *_: 1 / 0])
    letter = onevision.processor.tokenizer.convert_tokens_to_ids("a")
    pieces = chat.stream("Go on", max_new_tokens=10**6, sequence_bias=[[[letter], 100.0]])
    assert next(pieces) == "a"
    pieces.close()

    assert (len(chat.messages), threading.active_count()) == (2, threads)
    send_and_compare(onevision, chat, "Why?")
    chat.reset()
    assert chat.messages == []


def test_template_arguments_reach_every_turn(minicpm):
    model = minicpm.load()
    embedded = count_calls(model.get_input_embeddings())
    Chat(model, minicpm.processor, enable_thinking=True).send("Hello", **GREEDY)
    assert minicpm.processor.decode(embedded[0][0]).endswith("assistant\n<think>\n")


def test_errors(onevision):
    chat = Chat(onevision.model, onevision.processor)
    with pytest.raises(InputError, match="cannot stream"):
        list(chat.stream("Hello", num_beams=2))
    with pytest.raises(InputError, match="one reply per turn"):
        chat.send("Hello", do_sample=True, num_return_sequences=2)
    with pytest.raises(InputError, match="no processor for text and media"):
        Chat(onevision.model, onevision.processor.tokenizer)
