"""A packed batch is the padded one without its padding."""

import pytest
import torch

from polyvlm import ChatCollator, InputError

from ..helpers import assert_close, image, reply, user
from ..properties.test_08_training import gradients


def loss_and_gradients(model, batch):
    loss = model(**batch, output_router_logits=bool(model.base_model.lora_targets("experts"))).loss
    loss.backward()
    return {"loss": loss, **gradients(model)}


def packed(tiny, examples):
    return ChatCollator(tiny.processor, packing=True)(examples)


def test_packed_has_the_loss_and_gradients_of_padded(tiny):
    model, examples = tiny.load().train(), tiny.training_examples()
    padded, batch = ChatCollator(tiny.processor)(examples), packed(tiny, examples)
    assert batch.input_ids.equal(padded.input_ids[padded.attention_mask == 1][None])
    expected = loss_and_gradients(model, {**padded, "skip_logits": False})  # For logits, the padding does run.
    model.activation_checkpointing_enable()
    assert_close(loss_and_gradients(model, batch), expected, 1e-5)


@torch.no_grad()
def test_each_sample_has_the_logits_of_its_solo_run(tiny):
    examples = tiny.training_examples()[::-1]
    solo = [tiny.model(**ChatCollator(tiny.processor)([example])).logits for example in examples]
    for model in (tiny.model, tiny.load(attn_implementation="eager")):
        assert_close(model(**packed(tiny, examples), use_cache=True).logits, torch.cat(solo, dim=1))
    assert_close(tiny.model(**packed(tiny, examples[-1:])).logits, solo[-1])


def test_no_sample_depends_on_another(tiny):
    batch = packed(tiny, tiny.training_examples()[:3])
    second = (batch.position_ids[0] == 0).cumsum(0) == 2
    model, seen = tiny.load(), []
    model.get_input_embeddings().register_forward_hook(lambda *call: seen.append(call[-1]))
    [gradient] = torch.autograd.grad(model(**batch).logits[0, second].square().sum(), seen)
    assert gradient[0, second].any()
    assert not gradient[0, ~second].any()


def test_several_packed_examples(tiny):
    one = packed(tiny, tiny.training_examples()[:2])
    both = packed(tiny, tiny.training_examples()[:2] * 2)
    for name in ("input_ids", "mm_token_type_ids", "labels", "position_ids"):
        both[name] = both[name].view(2, -1)
    assert_close(tiny.model(**both).logits, tiny.model(**one).logits.expand(2, -1, -1))


def test_attention_runs_on_one_sample_at_a_time(onevision):
    examples = [{"messages": [user("Hi"), reply("Yes" * n)]} for n in (1, 20, 5)]
    lengths = ChatCollator(onevision.processor)(examples).attention_mask.sum(-1).tolist()
    with torch.profiler.profile(record_shapes=True) as profile:
        onevision.model(**packed(onevision, examples))
    calls = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    layers = onevision.model.config.text_config.num_hidden_layers
    assert [call.input_shapes[1][2] for call in calls] == lengths * layers


def test_a_sliding_window_holds_within_each_sample(onevision):
    window = {"use_sliding_window": True, "sliding_window": 4}
    layers = onevision.model.config.text_config.num_hidden_layers
    model = onevision.load(text_config=window | {"layer_types": ["sliding_attention"] * layers})
    examples = onevision.training_examples()
    padded = ChatCollator(onevision.processor)(examples)
    assert (model(**padded).loss - onevision.model(**padded).loss).abs() > 1e-3
    assert_close(model(**packed(onevision, examples)).loss, model(**padded).loss, 1e-5)


def test_a_sample_cannot_take_the_image_of_another(tiny):
    batch = packed(tiny, [{"messages": [user(*content), reply("Yes")]} for content in (["Hi"], [image(90, 60)])])
    batch["batch_num_images"] = batch.batch_num_images.flip(0)
    with pytest.raises(InputError, match="sequence 0: its image has no placeholders"):
        tiny.model(**batch)


def test_flash_attention_refuses_several_packed_examples(onevision):
    model = onevision.load()
    model.config.text_config._attn_implementation = "flash_attention_2"
    positions = torch.tensor([[0, 1, 0, 1]] * 2)
    with pytest.raises(InputError, match="batch of one sequence"):
        model(positions, position_ids=positions)
