"""`image_tokens` for transformers' own processors."""

import pytest
from transformers import AutoProcessor

from polyvlm import InputError
from polyvlm.loading.load import load_processor

from ..helpers import encode, image, user
from ..properties.test_11_image_tokens import least_of, with_options

SIZES = [(20, 20), (300, 300), (300, 200), (130, 260), (50, 37), (240, 80)]
WITHOUT_AN_OPTION = ("gemma3", "llava", "llava_next", "idefics2")


def count(processor, part):
    [item] = processor.encode_conversation([user(part)]).items
    return item.length


def test_an_image_keeps_to_its_budget_also_in_the_saved_processor(stock, tmp_path):
    plain = load_processor(str(stock.folder))
    if stock.name.startswith("gemma4"):  # The tiny one has the least by default.
        plain.stock.image_processor.max_soft_tokens = 280
    least, defaults = least_of(plain), [count(plain, image(*size)) for size in SIZES]
    with pytest.raises(InputError, match=f"at least {least}"):
        with_options(plain, image_tokens=least - 1) if least > 1 else with_options(plain, image_tokens=0)
    for budget in () if stock.name in WITHOUT_AN_OPTION else (least, max(least, max(defaults) - 1)):
        processor = with_options(plain, image_tokens=budget)
        counts = [count(processor, image(*size)) for size in SIZES]
        assert all(taken <= min(budget, default) for taken, default in zip(counts, defaults, strict=True))
        assert max(counts) > budget / 4
        processor.save_pretrained(tmp_path)
        chat = [user(image(300, 200), image(50, 37), "Which?")]
        assert encode(AutoProcessor.from_pretrained(tmp_path), chat).input_ids.equal(encode(processor, chat).input_ids)
    roomy = with_options(plain, image_tokens=10**6)
    assert [count(roomy, image(*size)) for size in SIZES] == defaults


def test_a_processor_without_an_option_refuses_an_image_that_exceeds_the_budget(stock_checkpoints):
    plain = load_processor(str(stock_checkpoints("llava_next").folder))
    most, size = max((count(plain, image(*size)), size) for size in SIZES)
    with pytest.raises(InputError, match=f"LlavaNextProcessor gives an image of {size[0]} x {size[1]} pixels {most}"):
        count(with_options(plain, image_tokens=most - 1), image(*size))
