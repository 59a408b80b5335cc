"""Gradient accumulation equals one large batch when the rows are packed. The property suite has the padded case."""

import pytest
from transformers import Trainer, TrainingArguments

from polyvlm import ChatCollator

from ..helpers import assert_close, reply, user
from .common import NAMES, train, tuned


# In batches of one row, the one with text alone reaches no adapter.
@pytest.mark.parametrize(
    ("name", "tuning", "rows"), [*((name, "full", 2) for name in NAMES), ("llava-onevision", "vision-lora", 1)]
)
def test_packed_rows_in_parts_equal_one_padded_batch(checkpoints, name, tuning, rows, tmp_path):
    tiny = checkpoints(name)
    whole = train(tuned(tiny, tuning), tiny, tmp_path, rows=4, packing=False)
    assert_close(train(tuned(tiny, tuning), tiny, tmp_path, rows, parts=4 // rows), whole, 1e-6)
    assert any((weight - whole[key]).abs().max() > 1e-4 for key, weight in tuned(tiny, tuning).state_dict().items())


@pytest.mark.parametrize("tuning", ["vision-lora", "connector-lora"])
def test_text_alone_gives_the_media_parts_a_gradient_of_zero(tiny, tuning):
    model = tuned(tiny, tuning)
    model(**ChatCollator(tiny.processor)([{"messages": [user("Hi"), reply("Hello")]}])).loss.backward()
    assert not any(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)


def test_evaluating_a_packed_batch(onevision, tmp_path):
    rows = onevision.training_rows()
    arguments = TrainingArguments(tmp_path, per_device_eval_batch_size=len(rows), use_cpu=True)
    result = Trainer(onevision.load(), arguments, ChatCollator(onevision.processor, packing=True)).evaluate(rows)
    expected = onevision.model(**ChatCollator(onevision.processor)(rows)).loss.item()
    assert result["eval_loss"] == pytest.approx(expected, abs=1e-5)
