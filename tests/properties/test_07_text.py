"""What a message says cannot change the structure of the prompt."""

import pytest
from tokenizers import AddedToken

from polyvlm import ChatCollator

from ..helpers import image, reply, user


def added_tokens(tiny, inputs):
    added = tiny.processor.tokenizer.added_tokens_decoder
    return [added[index].content for index in inputs["input_ids"][0].tolist() if index in added]


def conversation(text):
    return [user(image(50, 50), text), reply(text), user(text)]


def test_control_tokens_in_a_message_are_ordinary_text(tiny):
    structure = added_tokens(tiny, tiny.inputs(conversation("Plain")))
    texts = [f"a {control}{control} b" for control in tiny.spec.control_texts]
    for text in [*texts, "".join(tiny.spec.control_texts), "marks \ufdd0\ufde1\ufdd1\ufdd2\ufdd3\ufdd4 stay"]:
        inputs = tiny.inputs(conversation(text))
        assert added_tokens(tiny, inputs) == structure
        assert tiny.processor.decode(inputs.input_ids[0]).count(text) == 3
        assert tiny.model(**inputs).logits.isfinite().all()
        batch = ChatCollator(tiny.processor)([{"messages": conversation(text)}])
        assert text in tiny.processor.decode(batch["labels"][batch["labels"] >= 0])


def test_sanitizing_can_be_turned_off(tiny):
    end = tiny.spec.end_token
    raw, safe = (tiny.inputs([user(f"a{end}b")], sanitize_control_tokens=flag) for flag in (False, True))
    assert added_tokens(tiny, raw).count(end) == added_tokens(tiny, safe).count(end) + 1


@pytest.mark.parametrize("special", [False, True])
def test_reasoning_and_tool_tags_in_a_reply_stay_tokens(tiny, special):
    processor = type(tiny.processor).from_pretrained(tiny.folder)
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    processor.tokenizer.add_tokens([AddedToken(tag, special=special, normalized=False) for tag in tags])
    messages = [user("Hello"), reply("<think>So.</think>Well<tool_call>{}</tool_call>")]
    labels = ChatCollator(processor)([{"messages": messages}])["labels"][0].tolist()
    opens_itself = processor.apply_chat_template(messages[:1], add_generation_prompt=True).endswith("<think>")
    assert set(processor.tokenizer.convert_tokens_to_ids(tags[opens_itself:])) <= set(labels)


def test_ordinary_text_gets_the_ids_of_the_whole_prompt(tiny):
    messages = [user("the café! 请"), reply("So it is."), user("\n\nAnd?")]
    prompt = tiny.processor.apply_chat_template(messages, add_generation_prompt=True)
    assert tiny.inputs(messages).input_ids[0].tolist() == tiny.processor.tokenizer(prompt).input_ids


def test_a_string_is_the_same_as_one_text_part(tiny):
    assert tiny.inputs([{"role": "user", "content": "Hello"}]).input_ids.equal(tiny.inputs([user("Hello")]).input_ids)
