"""Gradient accumulation equals one large batch when the examples are packed. The property suite has the padded case."""

import pytest
from transformers import Trainer, TrainingArguments

from polyvlm import ChatCollator

from ..helpers import assert_close, reply, user
from ..tiny import NAMES
from .common import train, tuned

pytestmark = pytest.mark.slow


# In batches of one example, the one with text alone reaches no adapter.
@pytest.mark.parametrize(
    ("name", "tuning", "examples"), [*((name, "full", 2) for name in NAMES), ("llava-onevision", "vision-lora", 1)]
)
def test_packed_examples_in_parts_equal_one_padded_batch(checkpoints, name, tuning, examples, tmp_path):
    tiny = checkpoints(name)
    whole = train(tuned(tiny, tuning), tiny, tmp_path, examples=4, packing=False)
    assert_close(train(tuned(tiny, tuning), tiny, tmp_path, examples, parts=4 // examples), whole, 1e-6)
    assert any((weight - whole[key]).abs().max() > 1e-4 for key, weight in tuned(tiny, tuning).state_dict().items())


@pytest.mark.parametrize("tuning", ["vision-lora", "connector-lora"])
def test_text_alone_gives_the_media_parts_a_gradient_of_zero(tiny, tuning):
    model = tuned(tiny, tuning)
    model(**ChatCollator(tiny.processor)([{"messages": [user("Hi"), reply("Hello")]}])).loss.backward()
    assert not any(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)


def test_evaluating_a_packed_batch(onevision, tmp_path):
    examples = onevision.training_examples()
    arguments = TrainingArguments(tmp_path, per_device_eval_batch_size=len(examples), use_cpu=True)
    result = Trainer(onevision.load(), arguments, ChatCollator(onevision.processor, packing=True)).evaluate(examples)
    expected = onevision.model(**ChatCollator(onevision.processor)(examples)).loss.item()
    assert result["eval_loss"] == pytest.approx(expected, abs=1e-5)
