"""`image_tokens` gives every image the most detail within its budget, in any family and in transformers' models."""

import random

import pytest
import torch

from polyvlm import InputError
from polyvlm.hub_upload.engines import depends_on_image

from ..helpers import encode, image, pil_image, user, video

_draw = random.Random(0)
SIZES = [(1, 1), (2, 400), (300, 300), (120, 480), *((_draw.randint(8, 400), _draw.randint(8, 400)) for _ in range(8))]


def count(processor, *parts, **options):
    return int((encode(processor, [user(*parts)], **options).mm_token_type_ids == 1).sum())


def with_options(processor, **options):
    return processor.with_task(processor.task.override(processor_kwargs=options))


def least_of(processor):
    return processor.least_image_tokens(processor.image_options())


def test_an_image_keeps_to_its_budget_and_never_takes_more_than_by_default(tiny):
    processor, least = tiny.processor, least_of(tiny.processor)
    for size in SIZES:
        part = image(*size)
        default = count(processor, part)
        budgets = sorted({least, 3 * least + 1, max(least, default // 2), max(least, default - 1)})
        counts = [count(processor, part, image_tokens=budget) for budget in budgets]
        assert all(0 < taken <= min(budget, default) for taken, budget in zip(counts, budgets, strict=True)), size
        assert count(processor, part, enlarge_images=False) <= default
        roomy = tiny.inputs([user(part)], image_tokens=10**6)
        torch.testing.assert_close(dict(roomy), dict(tiny.inputs([user(part)])))


@torch.no_grad()
def test_the_budget_is_used_and_the_model_takes_the_result(tiny):
    part, least = image(400, 300), least_of(tiny.processor)
    default = count(tiny.processor, part)
    inputs = tiny.inputs([user(part)], image_tokens=default - 1)
    [features] = tiny.model.get_image_features(**inputs).pooler_output
    assert len(features) == (inputs.mm_token_type_ids == 1).sum() < default
    assert len(features) > least or default <= 5 * least  # Between 1 tile and 2 x 2 with an overview there is nothing.


def test_it_holds_for_each_image_and_page_and_leaves_videos_alone(tiny, tmp_path):
    least = least_of(tiny.processor)
    processor = with_options(tiny.processor, image_tokens=least)
    pil_image(300, 400).save(tmp_path / "scan.tiff", save_all=True, append_images=[pil_image(400, 200)])
    parts = ({"type": "document", "path": str(tmp_path / "scan.tiff")}, image(200, 200))
    assert 0 < count(processor, *parts) <= 3 * least
    assert count(tiny.processor, image(400, 300) | {"image_tokens": least}) <= least
    if "video" in tiny.modalities:
        torch.testing.assert_close(dict(encode(processor, [user(video(3))])), dict(tiny.inputs([user(video(3))])))


def test_it_is_saved_with_the_task_and_an_argument_overrides_it(tiny, tmp_path):
    part, least = image(400, 300), least_of(tiny.processor)
    with_options(tiny.processor, image_tokens=least).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_bytes((tiny.folder / "config.json").read_bytes())
    loaded = type(tiny.processor).from_pretrained(tmp_path)
    assert count(loaded, part) <= least
    assert count(loaded, part, image_tokens=10**6) == count(tiny.processor, part) > least


def test_a_budget_below_the_least_is_refused_with_the_least(tiny):
    least = least_of(tiny.processor)
    assert least <= tiny.processor.low_detail_tokens() < count(tiny.processor, image(400, 300))
    with pytest.raises(InputError, match=f"needs at least {least}\\."):
        with_options(tiny.processor, image_tokens=least - 1)
    with pytest.raises(InputError, match=f"needs at least {least}\\."):
        count(tiny.processor, image(50, 50), image_tokens=least - 1)
    for wrong in ("64", 64.5, True):
        with pytest.raises(InputError, match="`image_tokens` must be a whole number"):
            with_options(tiny.processor, image_tokens=wrong)


def test_it_conflicts_with_the_familys_own_option_and_overrides_a_stored_one(checkpoints):
    processor, part = checkpoints("qwen2.5-omni").processor, image(400, 300)
    with pytest.raises(InputError, match="`image_tokens` and `max_pixels` both"):
        count(processor, part, image_tokens=20, max_pixels=3136)
    small = with_options(processor, max_pixels=3136)
    larger = with_options(small, image_tokens=20)
    assert count(larger, part) == count(processor, part, image_tokens=20) > count(small, part)
    assert count(with_options(larger, max_pixels=3136), part) == count(small, part)
    clip = [user(video(2))]
    assert encode(larger, clip).input_ids.equal(encode(small, clip).input_ids)


def test_smolvlm_gets_exactly_one_of_its_own_tilings(checkpoints):
    smol = checkpoints("smolvlm")
    tile, tokens = smol.processor.image_processor.max_image_size["longest_edge"], least_of(smol.processor)
    two, one = {"size": {"longest_edge": 2 * tile}}, {"do_image_splitting": False}
    for size, options, own in [
        ((90, 80), {"image_tokens": 5 * tokens}, two),
        ((90, 80), {"image_tokens": 5 * tokens - 1}, one),
        ((90, 30), {"image_tokens": 3 * tokens}, two),
        ((tile, tile), {"enlarge_images": False}, one),
        ((tile + 1, tile), {"enlarge_images": False}, two),
    ]:
        chat = [user(image(*size))]
        torch.testing.assert_close(dict(smol.inputs(chat, **options)), dict(smol.inputs(chat, **own)))
    assert depends_on_image(with_options(smol.processor, image_tokens=3 * tokens))
    assert not depends_on_image(with_options(smol.processor, image_tokens=tokens))
