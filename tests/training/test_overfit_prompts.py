"""By default the last reply is learned after the prompt that inference gives."""

import pytest
from transformers import AutoProcessor

from polyvlm import ChatCollator

from ..helpers import encode, image, reply, user

HISTORY = [user(image(30, 30), "a"), reply("b"), user("c")]
REASONED = "<think>\nhm\n</think>\nd"


@pytest.mark.parametrize(
    ("golden", "options", "answer", "learned"),
    [
        ("llava-onevision", {}, "d", "d"),
        ("minicpm-v-4.5", {}, "d", "d"),
        ("qwen2.5-omni", {}, "d", "d"),
        ("intern-s1-mini", {"enable_thinking": False}, "d", "d"),
        ("intern-s1-mini", {"enable_thinking": False}, REASONED, REASONED),
        ("intern-s1-mini", {}, "d", "\n\n</think>\nd"),
        ("intern-s1-mini", {}, REASONED, "\nhm\n</think>\nd"),
    ],
    ids=repr,
)
def test_the_example_starts_with_the_generation_prompt(shared, golden, options, answer, learned):
    processor = AutoProcessor.from_pretrained(shared / "goldens" / golden / "checkpoint")
    example = {"messages": [*HISTORY, reply(answer)], "chat_template_kwargs": options}
    batch = ChatCollator(processor)([example])
    prompt, labels = encode(processor, HISTORY, **options).input_ids[0], batch.labels[0]
    assert batch.input_ids[0, : len(prompt)].equal(prompt)
    assert processor.decode(labels[labels >= 0]) == f"b<|im_end|>{learned}<|im_end|>"


@pytest.mark.parametrize("ending", [[], [reply("d", weight=0)]], ids=["question", "weight 0"])
def test_an_example_that_ends_in_no_learned_reply_stays_as_it_is(minicpm, ending):
    examples = [{"messages": [*HISTORY, *ending]}]
    matched, plain = (ChatCollator(minicpm.processor, match_inference=match)(examples) for match in (True, False))
    assert matched.labels.equal(plain.labels)


@pytest.mark.parametrize("golden", ["llava-onevision", "minicpm-v-4.5"])
def test_the_tokens_without_labels_are_just_the_prompt_of_inference(shared, golden):
    processor = AutoProcessor.from_pretrained(shared / "goldens" / golden / "checkpoint")
    batch = ChatCollator(processor)([{"messages": [user("What?"), reply("cat")]}])
    assert batch.input_ids[batch.labels == -100].equal(encode(processor, [user("What?")]).input_ids[0])
