"""The loss is the standard causal one, however it is computed."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

from polyvlm import ChatCollator, InputError

from ..helpers import assert_close, count_calls, image, read_json, reply, user, without


@pytest.fixture
def batch(tiny):
    return ChatCollator(tiny.processor)(tiny.training_examples())


def standard_loss(logits, labels, **options):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def gradients(model):
    found = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    model.zero_grad()
    return found


def trainer(tiny, model, folder, **settings):
    defaults = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "use_cpu": True}
    arguments = TrainingArguments(folder, disable_tqdm=True, **defaults | settings)
    return Trainer(
        model, arguments, data_collator=ChatCollator(tiny.processor), train_dataset=tiny.training_examples()[:6]
    )


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
def test_loss_and_gradients_are_the_standard_ones(tiny, batch, checkpointing):
    model = tiny.load().train()
    expected = standard_loss(model(**without(batch, "labels")).logits, batch["labels"])
    expected.backward()
    expected_gradients = gradients(model)
    if checkpointing:
        model.activation_checkpointing_enable(checkpointing)
    loss = model(**batch).loss
    loss.backward()
    assert_close(loss, expected, 1e-5)
    assert_close(gradients(model), expected_gradients, 1e-5)


def test_the_head_sees_labelled_positions_only(tiny, batch):
    model = tiny.load().train()
    calls = count_calls(model.lm_head)
    output = model(**batch)
    assert output.logits is None
    assert [len(hidden) for hidden in calls] == [(batch["labels"] != -100).sum()]
    for full in (model(**batch, skip_logits=False), model.eval()(**batch)):
        assert_close(standard_loss(full.logits, batch["labels"]), output.loss, 1e-5)
        assert_close(full.loss, output.loss, 1e-5)


@pytest.mark.slow
def test_accumulating_gradients_equals_one_large_batch(tiny, tmp_path):
    whole, in_parts = tiny.load(), tiny.load()
    trainer(tiny, whole, tmp_path, per_device_train_batch_size=6).train()
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "activation_checkpointing": True}
    trainer(tiny, in_parts, tmp_path, **settings).train()
    assert_close(in_parts.state_dict(), whole.state_dict(), 1e-6)
    assert not torch.allclose(whole.lm_head.weight, tiny.model.lm_head.weight, atol=1e-4)


def test_label_smoothing_shifts_the_labels(tiny, batch, tmp_path):
    model = tiny.load()
    loss = trainer(tiny, model, tmp_path, label_smoothing_factor=0.1).compute_loss(model, dict(batch))
    assert_close(loss, standard_loss(model(**batch).logits, batch["labels"], label_smoothing=0.1))


def test_evaluation_gives_metrics_the_logits_alone(tiny, batch, tmp_path):
    rows = tiny.training_examples()
    result = trainer(tiny, tiny.load(), tmp_path, per_device_eval_batch_size=len(rows)).predict(rows)
    expected = tiny.model(**batch)
    assert_close(torch.from_numpy(result.predictions), expected.logits)
    assert result.metrics["test_loss"] == pytest.approx(expected.loss.item(), abs=1e-4)


def test_labels_are_exactly_the_replies_and_their_end_tokens(tiny):
    replies = ["A cat!", "Asleep, café 请.", "No"]
    messages = [user(image(90, 60), "What?"), reply(replies[0]), user("And?"), reply(replies[1])]
    messages += [user(image(30, 30), "No"), reply("Not this", weight=0), user("Sure?"), reply(replies[2])]
    plain = {"chat_template_kwargs": {"enable_thinking": False}}  # Otherwise Intern-S1 also learns to close `<think>`.
    batch = ChatCollator(tiny.processor)([{"messages": messages} | plain, {"messages": messages[:2]} | plain])
    for labels, ids, count in zip(batch["labels"], batch["input_ids"], (3, 1), strict=True):
        assert labels[labels != -100].equal(ids[labels != -100])
        assert tiny.processor.decode(labels[labels != -100]) == "".join(
            tiny.spec.reply_prefix + r + tiny.spec.end_token for r in replies[:count]
        )


def test_nothing_to_learn_is_refused(tiny, batch):
    with pytest.raises(InputError, match="example 1 of the batch: it has no reply"):
        ChatCollator(tiny.processor)([tiny.training_examples()[0], {"messages": [user("Hello")]}])
    with pytest.raises(InputError, match="nothing to learn"):
        tiny.model(**{**batch, "labels": torch.full_like(batch["labels"], -100)})


@pytest.mark.slow
def test_trainer_resumes_from_the_official_names(tiny, tmp_path):
    unbroken, resumed = tiny.load(), tiny.load()
    settings = {"max_steps": 2, "per_device_train_batch_size": 1, "save_strategy": "steps", "save_steps": 1}
    trainer(tiny, unbroken, tmp_path, **settings).train()
    if read_json(tiny.folder / "config.json").get("rope_scaling"):  # `Trainer` fails on reading such a config.
        (tmp_path / "checkpoint-1/config.json").unlink()
    trainer(tiny, resumed, tmp_path, **settings).train(tmp_path / "checkpoint-1")
    assert_close(resumed.state_dict(), unbroken.state_dict(), 0)
