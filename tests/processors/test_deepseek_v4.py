"""DeepSeek-V4's canvas, blocks and chat format."""

# ruff: noqa: RUF001 (the tokens are spelled with full-width bars)

import json
import random

import pytest
from transformers import AutoProcessor

from polyvlm import Chat, ChatCollator, InputError
from polyvlm.configs.deepseek_v4 import BlockToken, block_layout, block_length
from polyvlm.processors.deepseek_v4.canvas import Canvas

from ..helpers import encode, image, pil_image, read_json, reply, user
from ..tiny.deepseek_v4 import END, START

REAL = Canvas(patch=14, ratio=3, max_tokens=384, min_pixels=147456, max_aspect=8)


@pytest.fixture
def tiny(checkpoints):
    return checkpoints("deepseek-v4-vision")


@pytest.mark.parametrize(
    ("size", "grid", "tokens"),
    [
        ((640, 640), (46, 46), 274),
        ((800, 450), (33, 58), 254),
        ((450, 800), (58, 33), 242),
        ((200, 150), (24, 32), 98),
        ((1920, 1080), (42, 74), 366),
        ((3000, 2000), (42, 63), 310),
        ((2000, 120), (10, 78), 110),
        ((60, 1500), (138, 6), 142),
        ((20, 9000), (564, 3), 378),
        ((1, 1), (28, 28), 114),
    ],
)
def test_the_real_canvas(size, grid, tokens):
    assert REAL.grid(*size) == grid
    assert block_length(*REAL.cells(*grid)) == tokens


def test_every_image_fits_its_budget():
    draw = random.Random(0)
    for _ in range(3000):
        grid = REAL.grid(*(round(2 ** draw.uniform(0, 16)) for _ in range(2)))
        assert min(grid) > 0
        assert len(block_layout(*REAL.cells(*grid), lead=3)) <= REAL.max_tokens
    assert REAL.patches(pil_image(1, 40000)).shape == (564, 3, 588)


def test_a_block_walks_its_rows_in_pairs():
    names = [
        BlockToken(entry).name if entry < len(BlockToken) else str(entry - len(BlockToken))
        for entry in block_layout(3, 2, lead=1)
    ]
    assert " ".join(names) == "PAD START 0 2 1 3 NEWLINE NEWLINE 4 PAD 5 PAD NEWLINE PAD END"


def test_truncating_on_the_left_keeps_blocks_aligned_or_is_refused(tiny):
    processor = AutoProcessor.from_pretrained(tiny.folder)
    processor.tokenizer.truncation_side = "left"
    chat = [user("Some words first", image(50, 50))]
    whole = encode(processor, chat).input_ids
    assert encode(processor, chat, truncation=True, max_length=whole.shape[1] - 4).input_ids.equal(whole[:, 4:])
    with pytest.raises(InputError, match="would shift an image's block"):
        encode(processor, chat, truncation=True, max_length=whole.shape[1] - 3)


def test_every_chat_case_renders_exactly(shared, monkeypatch):
    monkeypatch.chdir(shared / "goldens/deepseek-v4-vision")
    processor = AutoProcessor.from_pretrained("checkpoint")
    for case in read_json("chat_cases.json"):
        options = {
            "add_generation_prompt": case["messages"][-1]["role"] != "assistant",
            "tokenize": False,
            **case.get("processor_kwargs", {}),
        }
        for renderer in (processor, processor.tokenizer):  # The template needs no help from the processor.
            assert renderer.apply_chat_template(case["messages"], **options) == case["prompt"], case["name"]
        if "deepseek_image" not in case["prompt"]:
            ids = processor.apply_chat_template(case["messages"], **options | {"tokenize": True})
            assert ids == [processor.tokenizer(case["prompt"]).input_ids], case["name"]


def calls(*arguments):
    made = [{"id": f"c{n}", "function": {"name": "look", "arguments": own}} for n, own in enumerate(arguments)]
    return {"role": "assistant", "tool_calls": made}


def test_results_out_of_order_keep_their_images(tiny):
    results = [
        {**user(image(*size)), "role": "tool", "tool_call_id": f"c{n}"} for n, size in enumerate([(90, 30), (30, 90)])
    ]
    ordered, swapped = (tiny.inputs([user("Look"), calls({}, {}), *order]) for order in (results, results[::-1]))
    assert all(swapped[name].equal(ordered[name]) for name in ordered)


def test_arguments_may_be_json_text(tiny):
    arguments = {"place": "café", "box": [1, 2], "near": None}
    prompts = {tiny.processor.apply_chat_template([user("Go"), calls(a)]) for a in (arguments, json.dumps(arguments))}
    [prompt] = prompts
    assert '<｜DSML｜parameter name="place" string="true">café</｜DSML｜parameter>\n' in prompt
    assert '<｜DSML｜parameter name="near" string="false">null</｜DSML｜parameter>\n</｜DSML｜invoke>' in prompt
    assert 'name="arguments" string="true">{broken<' in tiny.processor.apply_chat_template(
        [user("Go"), calls("{broken")]
    )


def test_thinking_forgets_earlier_reasoning_and_developer_messages(tiny):
    developer = {"role": "developer", "content": "Note"}
    for earlier in (reply("Yes", reasoning_content="Hm"), reply("Hm</think>Yes"), reply("<think>Hm</think>Yes")):
        messages = [user("One"), earlier, developer, user("Two")]
        assert (
            tiny.processor.apply_chat_template(messages, enable_thinking=True)
            == f"{START}<｜User｜>One<｜Assistant｜></think>Yes{END}<｜User｜>Two"
        )
        assert (
            tiny.processor.apply_chat_template(messages, thinking_mode="thinking", drop_thinking=False)
            == f"{START}<｜User｜>One<｜Assistant｜><think>Hm</think>Yes{END}<｜User｜>Note<｜User｜>Two"
        )


def test_a_thinking_chat_keeps_only_the_answers(tiny):
    chat = Chat(tiny.model, tiny.processor, thinking_mode="thinking")
    written = tiny.processor.tokenizer("Hm</think>Yes" + END).input_ids
    steps = iter(written)
    assert chat.send("One", prefix_allowed_tokens_fn=lambda *_: [next(steps)]) == "Hm</think>Yes"
    assert "Hm" not in tiny.processor.apply_chat_template([*chat.messages, user("Two")], thinking_mode="thinking")


def test_labels_cover_reasoning_and_tool_calls(tiny):
    result = {"role": "tool", "tool_call_id": "c0", "content": "Found"}
    messages = [user("Go"), calls({}) | {"reasoning_content": "First"}, result, reply("Done", reasoning_content="So")]
    tools = [{"type": "function", "function": {"name": "look"}}]
    row = {"messages": messages, "tools": tools, "chat_template_kwargs": {"thinking_mode": "thinking"}}
    labels = ChatCollator(tiny.processor)([row])["labels"]
    call = '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="look">\n\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
    assert tiny.processor.decode(labels[labels != -100]) == f"First</think>\n\n{call}{END}So</think>Done{END}"


@pytest.mark.parametrize(
    ("message", "options", "cause"),
    [
        (user("Hi"), {"thinking_mode": "deep"}, "not 'deep'"),
        (user("Hi"), {"reasoning_effort": "medium"}, "not 'medium'"),
        (user("Hi"), {"thinking_mode": "chat", "enable_thinking": True}, "contradicts"),
        ({"role": "narrator", "content": "Hi"}, {}, "narrator"),
        (user("Hi") | {"task": "title"}, {}, "`task` is not supported"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, {}, "message 0: a tool call has no name"),
    ],
)
def test_errors(tiny, message, options, cause):
    with pytest.raises(InputError, match=cause):
        tiny.processor.apply_chat_template([message], **options)


def test_a_generation_prompt_opens_a_reply_after_a_reply(tiny):
    chat = [user("Hi"), reply("Hello")]
    opened = tiny.processor.apply_chat_template(chat, add_generation_prompt=True)
    assert opened == tiny.processor.apply_chat_template(chat) + "<｜Assistant｜></think>"
