"""A sequence of a batch equals its solo run."""

import pytest
import torch

from polyvlm import InputError
from polyvlm.modeling.layers import chunks

from ..helpers import GREEDY, assert_close, user


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "order", [slice(3), slice(None), slice(None, None, -1)], ids=["image-video-image", "all", "back"]
)
def test_sequence_equals_its_solo_run(tiny, side, order):
    conversations = tiny.conversations()[order]
    batch = tiny.inputs(conversations, processor_kwargs={"padding": True, "padding_side": side})
    assert not batch.attention_mask[:, 0 if side == "left" else -1].all()
    logits = tiny.model(**batch).logits
    generated = tiny.model.generate(**batch, **GREEDY)
    assert generated[:, :-5].equal(batch.input_ids)
    for row, conversation in enumerate(conversations):
        solo = tiny.inputs(conversation)
        assert_close(logits[row][batch.attention_mask[row] == 1], tiny.model(**solo).logits[0])
        assert generated[row, -5:].equal(tiny.model.generate(**solo, **GREEDY)[0, -5:])


def test_every_item_shows_in_its_own_sequence_only(tiny):
    conversations = tiny.conversations()
    before = tiny.model(**tiny.inputs(conversations)).logits[:, -1]
    part = conversations[2][0]["content"][0]
    part["image"] = part["image"].rotate(180)
    change = (tiny.model(**tiny.inputs(conversations)).logits[:, -1] - before).abs().amax(-1)
    assert (change > 1e-4).nonzero().flatten().tolist() == [2]


def test_samples_packed_into_one_sequence_stay_apart_or_are_refused(tiny):
    first, second = (tiny.inputs([user(text)]).input_ids for text in ("One sample", "Another"))
    positions = torch.cat([torch.arange(ids.shape[1]) for ids in (first, second)])[None]
    packed = {"input_ids": torch.cat([first, second], dim=1), "position_ids": positions}
    assert_close(tiny.model(**packed).logits[:, first.shape[1] :], tiny.model(second).logits)
    with pytest.raises(InputError, match="start again"):
        tiny.model(**packed, attention_mask=torch.ones_like(positions))


def test_encoding_in_chunks_changes_nothing(tiny, monkeypatch):
    batch = tiny.inputs(tiny.conversations())
    whole = tiny.model(**batch).logits
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 20)
    assert_close(tiny.model(**batch).logits, whole)
