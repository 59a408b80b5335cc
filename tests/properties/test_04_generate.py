"""`generate` is transformers' own, in every mode."""

import pytest
import torch
from transformers import DynamicCache, TextIteratorStreamer, pipeline

from polyvlm import InputError

from ..helpers import GREEDY, assert_close, count_calls, image, reply, user, video

WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.mark.parametrize(
    "mode",
    [{"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 7}],
    ids=["uncached", "static", "chunked"],
)
def test_every_cache_gives_the_same_logits(tiny, mode):
    batch = tiny.inputs(tiny.conversations())
    if tiny.spec.routes_by_ids and "prefill_chunk_size" in mode:
        with pytest.raises(InputError, match="must run in one forward pass"):
            tiny.model.generate(**batch, **GREEDY, **mode)
        batch = tiny.inputs([tiny.conversations()[3], [user("Short")]])
    expected = tiny.model.generate(**batch, **GREEDY, **WITH_LOGITS)
    actual = tiny.model.generate(**batch, **GREEDY, **WITH_LOGITS, **mode)
    assert_close(actual.logits, expected.logits)
    assert_close(expected.logits[0], tiny.model(**batch).logits[:, -1])


def test_beams_equal_solo_and_uncached(tiny):
    beams = GREEDY | {"num_beams": 3, "num_return_sequences": 2}
    conversations = tiny.conversations()
    batch = tiny.inputs(conversations)
    together = tiny.model.generate(**batch, **beams)[:, -5:]
    assert together.equal(torch.cat([tiny.model.generate(**tiny.inputs(c), **beams)[:, -5:] for c in conversations]))
    assert together.equal(tiny.model.generate(**batch, **beams, use_cache=False)[:, -5:])


def test_each_sample_starts_from_its_own_prompt(tiny):
    batch = tiny.inputs(tiny.conversations())
    torch.manual_seed(0)
    output = tiny.model.generate(**batch, **GREEDY | {"do_sample": True}, num_return_sequences=3, **WITH_LOGITS)
    assert_close(output.logits[0], tiny.model(**batch).logits[:, -1].repeat_interleave(3, dim=0))
    assert len(output.sequences[:3].unique(dim=0)) == 3


def test_drafting_changes_nothing(tiny):
    for conversation in tiny.conversations()[2:5]:
        inputs = tiny.inputs(conversation)
        expected = tiny.model.generate(**inputs, do_sample=False, max_new_tokens=8)
        for drafts in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": tiny.load()}):
            assert tiny.model.generate(**inputs, do_sample=False, max_new_tokens=8, **drafts).equal(expected)


def test_streamer(tiny):
    inputs = tiny.inputs(tiny.conversations()[0])
    streamer = TextIteratorStreamer(tiny.processor.tokenizer, skip_prompt=True)
    output = tiny.model.generate(**inputs, **GREEDY, streamer=streamer)
    assert "".join(streamer) == tiny.processor.decode(output[0, -5:])


@pytest.mark.parametrize("batch_size", [1, 2])
def test_pipeline(tiny, batch_size):
    parts = {"model": tiny.model, "processor": tiny.processor} if tiny.model.config.stock_class else {}
    pipe = pipeline("image-text-to-text", **{"model": str(tiny.folder)} | parts, device="cpu")
    groups = [[image(90, 60, 1), image(30, 140, 2)]] + [[video(2, 1), video(3, 2)]] * ("video" in tiny.modalities)
    for parts in groups:
        chats = [[user(part, "What is it?")] for part in parts]
        results = pipe(text=chats, batch_size=batch_size, return_tensors=True, generate_kwargs=GREEDY)
        for chat, [result] in zip(chats, results, strict=True):
            assert result["generated_token_ids"][-5:].equal(tiny.model.generate(**tiny.inputs(chat), **GREEDY)[0, -5:])


def test_stops_at_the_end_of_the_turn(tiny):
    end = tiny.processor.tokenizer.convert_tokens_to_ids(tiny.spec.end_token)
    inputs = tiny.inputs(tiny.conversations()[0])
    output = tiny.model.generate(**inputs, max_new_tokens=9, sequence_bias=[[[end], 100.0]])
    assert output[0, inputs.input_ids.shape[1] :].tolist() == [end]


@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}, {"use_cache": False}], ids=str)
def test_media_is_encoded_once(tiny, mode):
    model, inputs = tiny.load(), tiny.inputs(tiny.conversations()[0])
    calls = count_calls(model.get_encoder("image"))
    model(**inputs)
    model.generate(**inputs, **GREEDY, **mode)
    assert len(calls) == 2
    assert calls[1].shape == calls[0].shape


@pytest.mark.parametrize("mode", [{}, {"use_cache": False}], ids=str)
def test_a_placeholder_that_the_model_writes_is_text(tiny, mode):
    with_image = tiny.inputs(tiny.conversations()[0])
    placeholder = int(with_image.input_ids[with_image.mm_token_type_ids > 0][0])
    if placeholder >= len(tiny.model.lm_head.weight):
        placeholder = tiny.processor.tokenizer.convert_tokens_to_ids(tiny.processor.markers["image"])
    for inputs in (with_image, tiny.inputs([user("Hello")])):
        bias = {"logits_processor": [lambda _, scores: scores.index_fill(1, torch.tensor([placeholder]), 100.0)]}
        assert tiny.model.generate(**inputs, **GREEDY, **mode, **bias)[0, -5:].tolist() == [placeholder] * 5


@torch.no_grad()
def test_a_decoding_loop_needs_only_the_cache(tiny):
    """Two conversations take turns, so nothing of one may stay on the model."""
    batches = [tiny.inputs(tiny.conversations()[place]) for place in (slice(2), slice(-2, None))]
    expected = [tiny.model.generate(**batch, **GREEDY, **WITH_LOGITS) for batch in batches]
    caches = [tiny.model(**batch, use_cache=True).cache for batch in batches]
    for step in range(1, 4):
        for batch, whole, cache in zip(batches, expected, caches, strict=True):
            mask = torch.nn.functional.pad(batch.attention_mask, (0, step), value=1)
            token = whole.sequences[:, mask.shape[1] - 1, None]
            assert_close(tiny.model(token, attention_mask=mask, cache=cache).logits[:, 0], whole.logits[step])


@pytest.mark.parametrize("resend_media", [True, False])
def test_second_turn_continues_from_a_cache(tiny, resend_media):
    first = tiny.conversations()[0]
    opening, whole = tiny.inputs(first), tiny.inputs([*first, reply("A picture."), user("Of what?")])
    known = int(opening.mm_token_type_ids[0].nonzero().max()) + 3
    cache = DynamicCache(config=tiny.model.config)
    cache.activate_past_recording()  # Lets a sliding window go back.
    with torch.no_grad():
        tiny.model(**opening, cache=cache)
    cache.crop(known - cache.get_seq_length())

    sent = whole if resend_media else {name: whole[name] for name in ("input_ids", "attention_mask")}
    continued = tiny.model.generate(**sent, cache=cache, **GREEDY, **WITH_LOGITS)
    assert_close(continued.logits, tiny.model.generate(**whole, **GREEDY, **WITH_LOGITS).logits)
