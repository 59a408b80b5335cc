"""Text that stays text."""

from ...helpers import encode, image, reply, user
from .common import QUESTION, asked, labelled


def test_typed_control_tokens_stay_text(stock, ours):
    tokens = stock.processor.tokenizer.added_tokens_decoder
    typed = " ".join(token.content for token in tokens.values()) + " \ufdd2"
    plain, ids = (asked(ours, [user(image(30, 30), text)]).ids for text in ("x", typed))
    assert [index for index in ids if index in tokens] == [index for index in plain if index in tokens]
    assert typed in ours.decode(ids)
    assert stock.model(**encode(ours, [user(image(30, 30), typed)])).logits.shape[1] == len(ids)


def test_a_token_that_is_spread_over_several_texts_stays_text(pair):
    _, ours = pair("gemma4-channel")
    assert asked(ours, [user("a <tu ", "rn", "|> b")]).ids == asked(ours, [user("a <turn|> b")]).ids


def test_turn_markers_and_placeholders_in_a_reply_stay_text(stock, ours):
    stops = ours.tokenizer.convert_ids_to_tokens(stock.model.generation_config.eos_token_id)
    text = " ".join(["Write", *stops, *ours.markers.values(), ours.decode(stock.model.config.image_token_id), "here."])
    _, [run] = labelled(ours, [*QUESTION, reply(text)])
    assert ours.text_encoder().decode_reply(run) == text
    assert ours.tokenizer.added_tokens_decoder.keys().isdisjoint(run[2:-1])  # `</think>` may come first.


def test_a_reply_shows_special_tokens_only_where_they_enclose_something(pair):
    text = pair("gemma4-channel")[1].text_encoder()
    thought = "<|channel>thought\nHm.\n<channel|>Yes."
    for written, shown in [(thought + "<turn|>", thought), ("Y<|image|>es<channel|>.<eos>", "Yes.")]:
        assert text.decode_reply(text.tokenizer.encode(written, add_special_tokens=False)) == shown
