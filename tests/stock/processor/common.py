import numpy as np
import pytest

from polyvlm import ChatCollator

from ...helpers import image, reply, user
from ..tiny import QUICK

QUESTION = [user(image(90, 60, 1), "What is this?")]
CHATS = [
    QUESTION,
    [user("Just text, and a little longer than the rest.")],
    [user("Compare", image(20, 70, 6), "with", image(100, 40, 7))],
    [user(image(40, 40, 2), image(40, 40, 3), "And?"), reply("Two."), user(image(50, 30, 5), "This one?")],
    [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, *QUESTION],
]


def named(*names):
    """Parameters whose first value is a checkpoint's name. Those on the quick ones run by default."""
    cases = [case if isinstance(case, tuple) else (case,) for case in names]
    return [pytest.param(*case, marks=() if case[0] in QUICK else pytest.mark.slow) for case in cases]


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype, name
        assert actual[name].equal(value), name


def asked(processor, messages, **options):
    return processor.encode_conversation(messages, add_generation_prompt=True, **options)


def labelled(processor, messages, **options):
    """The training ids, and the ids of each run of labels."""
    batch = ChatCollator(processor)([{"messages": messages, "chat_template_kwargs": options}])
    ids, runs, previous = batch["input_ids"][0].tolist(), [], -100
    for label in batch["labels"][0].tolist():
        runs += [[]] * (previous == -100 != label)
        if label != -100:
            runs[-1].append(label)
        previous = label
    return ids, runs


def assert_follows_the_prompt(processor, messages, ids, runs, **options):
    prompt = asked(processor, messages[:-1], **options).ids
    assert ids[: len(prompt) + len(runs[-1])] == prompt + runs[-1]


def tone(seconds):
    return {"type": "audio", "audio": np.sin(np.arange(round(16000 * seconds), dtype=np.float32) / 9) / 2}
