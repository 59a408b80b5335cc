"""The feature cache: frozen encoders run once per item, and nothing stale is served."""

import pytest
import torch
from peft import get_peft_model

from polyvlm import ChatCollator, lora_config
from polyvlm.modeling.layers.encoder import EncoderBlock
from polyvlm.training import run as train_run
from polyvlm.training.feature_cache import ItemCollator, TrainingCache

from ..helpers import assert_close, count_calls, image, pil_image, reply, user
from .runs import assert_same_weights, train

PICTURES = [{"messages": [user(image(40, 40, seed), "?"), reply("A")]} for seed in range(3)]


def with_cache(tiny, model, budget=2**30, **options):
    """A cache for `model`, and a function from examples to their loss through it."""
    cache, collator = TrainingCache(model, tiny.processor), ItemCollator(tiny.processor, **options)
    cache.budget, collator.inputs = budget, cache.inputs
    return cache, lambda examples: model(**cache.completed(collator(examples))).loss


def frozen_modalities(cache):
    return {modality for modality, name in cache.backend.main_inputs.items() if name in cache.inputs.frozen}


def lora(tiny, parts="language"):
    model = tiny.load()
    return get_peft_model(model, lora_config(model, parts, init_lora_weights=False)).train()


def test_hits_and_misses_give_the_loss_of_pixels(tiny):
    model, examples = tiny.load().requires_grad_(False), tiny.training_examples()
    model.get_decoder().requires_grad_(True)
    batch = ChatCollator(tiny.processor)(examples)
    expected = model(**batch)
    outputs = [expected[f"{name}_outputs"] for name in tiny.modalities]
    assert not any(features.requires_grad for output in outputs for features in output.pooler_output)

    for block in (module for module in model.modules() if isinstance(module, EncoderBlock)):
        block.drop_path.p = 0.5
    cache, loss = with_cache(tiny, model.train(), packing=True)
    state, missed = torch.get_rng_state(), loss(examples)
    calls = [count_calls(model.get_encoder(name)) for name in tiny.modalities]
    assert (frozen_modalities(cache), loss(examples), any(calls)) == (set(tiny.modalities), missed, False)
    assert_close(missed, expected.loss)
    assert all(module.training for module in model.modules())
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("part", "frozen"), [("vision", {"audio"}), ("audio", {"image", "video"}), ("connector", set())]
)
def test_what_is_trained_is_not_cached(checkpoints, part, frozen):
    omni = checkpoints("qwen2.5-omni")
    model, examples = lora(omni, part), omni.training_examples()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    expected = torch.autograd.grad(model(**ChatCollator(omni.processor)(examples)).loss, trained)
    cache, loss = with_cache(omni, model)
    loss(examples)
    assert frozen_modalities(cache) == frozen
    assert_close(torch.autograd.grad(loss(examples), trained), expected)


def test_a_changed_file_is_a_miss(onevision, tmp_path):
    model, path = lora(onevision), tmp_path / "a.png"
    _, loss = with_cache(onevision, model)
    examples = [{"messages": [user({"type": "image", "path": str(path)}), reply("A")]}]
    losses = []
    for seed in range(2):
        pil_image(40, 40, seed).save(path)
        losses.append(loss(examples))
        assert_close(losses[-1], model(**ChatCollator(onevision.processor)(examples)).loss)
    assert abs(losses[0] - losses[1]) > 1e-3


def test_a_full_cache_keeps_what_it_has(onevision):
    features = onevision.model.get_image_features(**onevision.inputs(PICTURES[0]["messages"]))
    size, model = features.pooler_output[0].nbytes, lora(onevision)
    cache, loss = with_cache(onevision, model, budget=3 * size - 1)
    calls = count_calls(model.get_encoder("image"))
    first, *later = (loss(PICTURES) for _ in range(3))
    assert (len(calls), cache.size, later) == (3 + 1 + 1, 2 * size, [first, first])


@pytest.mark.slow
def test_the_command_encodes_each_image_once(model, examples, monkeypatch):
    load_model, calls = train_run.load_model, []

    def load_and_watch(*arguments):
        loaded = load_model(*arguments)
        calls.append(count_calls(loaded.get_encoder("image")))
        return loaded

    monkeypatch.setattr(train_run, "load_model", load_and_watch)
    options = "--max-steps 3 --save-steps 3 --dropout 0.1 --dtype bfloat16"
    assert train(model, "cached", options) == train(model, "plain", f"{options} --feature-cache 0") == 0
    assert list(map(len, calls)) == [3, 9]
    assert_same_weights("cached", "plain")
