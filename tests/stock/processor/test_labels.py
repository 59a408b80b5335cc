"""The labels of replies."""

import json
import pickle
import shutil

import pytest
import torch

from polyvlm import ChatCollator
from polyvlm.processors.stock.processor import StockProcessor

from ...helpers import image, reply, user
from ..tiny import trl_template
from .common import CHATS, QUESTION, assert_follows_the_prompt, labelled, named


def test_the_labels_are_the_replies_and_their_stop_token(stock, ours):
    texts = ["A cat.", "Because it is the one.", "Ünï\n\ncode"]
    messages = [*QUESTION, reply(texts[0]), user("Why?"), reply(texts[1]), user(image(30, 50), "And?"), reply(texts[2])]
    stop_ids = stock.model.generation_config.eos_token_id
    for options in ({"enable_thinking": True}, {"enable_thinking": False}) if ours.takes("enable_thinking") else ({},):
        ids, runs = labelled(ours, messages, **options)
        assert [ours.text_encoder().decode_reply(run) for run in runs] == texts
        assert all([index for index in run if index in stop_ids] == run[-1:] for run in runs)
        if stock.name != "llava":  # Its earlier replies have a stop token in training only.
            assert_follows_the_prompt(ours, messages, ids, runs, **options)


def test_a_reply_with_weight_0_gets_no_labels(ours):
    _, runs = labelled(ours, [*QUESTION, reply("No.", weight=0), user("Again."), reply("Yes.")])
    assert [ours.text_encoder().decode_reply(run) for run in runs] == ["Yes."]


REASONED = reply("Yes.", reasoning_content="Hm.")
THOUGHT, CHANNEL = "Hm.\n</think>\n\nYes.<|im_end|>", "<|channel>thought\nHm.\n<channel|>Yes.<turn|>"
LFM_THOUGHT = "<think>Hm.</think>Yes.<|im_end|>"


@pytest.mark.parametrize(
    ("name", "template", "options", "answer", "expected"),
    named(
        ("qwen3_vl", "qwen3_5_think", {}, reply("Yes."), ["Yes.<|im_end|>", "\n</think>\n\nYes.<|im_end|>"]),
        ("qwen3_vl", "qwen3_5_nothink", {}, reply("Yes."), ["Yes.<|im_end|>"] * 2),
        ("qwen3_5-thinking", None, {}, REASONED, ["Yes.<|im_end|>", THOUGHT]),
        ("qwen3_5-thinking", None, {}, reply("<think>\nHm.\n</think>\n\nYes."), ["Yes.<|im_end|>", THOUGHT]),
        ("qwen3_5", "qwen3_6", {"preserve_thinking": True}, REASONED, [THOUGHT] * 2),
        ("qwen3_5", "qwen3_6_v2", {"enable_thinking": False}, reply("Yes."), ["Yes.<|im_end|>"] * 2),
        ("qwen3_5", "qwen3_8_v2", {"enable_thinking": False}, reply("Yes."), ["Yes.<|im_end|>"] * 2),
        ("qwen3_5", "qwen3_8", {}, REASONED, [THOUGHT] * 2),
        ("gemma4-channel", None, {}, reply("Yes."), ["Yes.<turn|>"] * 2),
        ("gemma4-channel", "gemma4_v6", {}, reply("Yes."), ["Yes.<turn|>"] * 2),
        ("gemma4-channel", None, {"enable_thinking": True}, REASONED, ["Yes.<turn|>", CHANNEL]),
        ("lfm2_vl", None, {}, reply("Yes.", thinking="Hm."), [LFM_THOUGHT] * 2),
        ("lfm2_vl", "lfm2_2_5_vl", {}, REASONED, ["Yes.<|im_end|>", LFM_THOUGHT]),
        ("mistral3", None, {}, REASONED, ["[THINK]Hm.[/THINK]Yes.</s>"] * 2),
        ("glm4v", None, {}, reply("Yes."), ["Yes.<|user|>"] * 2),
    ),
)
def test_labels_where_the_prompt_is_no_prefix_of_the_chat(pair, name, template, options, answer, expected):
    _, ours = pair(name)
    if template:
        ours.chat_template = trl_template(template)
    messages = [*QUESTION, answer, user("Sure?"), answer]
    ids, runs = labelled(ours, messages, **options)
    assert [ours.decode(run) for run in runs] == expected
    assert_follows_the_prompt(ours, messages, ids, runs, **options)


@pytest.mark.parametrize("name", named("qwen3_vl", "qwen2_5_vl"))
def test_a_line_break_that_starts_a_reply_does_not_fuse_with_the_prompt(pair, name):
    ours, messages = pair(name)[1], [*QUESTION, reply("\nYes.")]
    ids, runs = labelled(ours, messages)
    assert list(map(ours.decode, runs)) == ["\nYes.<|im_end|>"]
    assert_follows_the_prompt(ours, messages, ids, runs)


def test_the_response_of_a_tool_gets_no_labels(pair):
    _, ours = pair("gemma4-channel")
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": {"at": 1}}}]}
    _, runs = labelled(ours, [*QUESTION, call, {"role": "tool", "tool_call_id": "1", "content": "red"}, reply("Red.")])
    assert list(map(ours.decode, runs)) == ["<|tool_call>call:look{at:1}<tool_call|><|tool_response>", "Red.<turn|>"]


def test_the_stop_token_comes_from_the_generation_config_also_for_an_adapter(stock_checkpoints, tmp_path):
    base = shutil.copytree(stock_checkpoints("qwen3_vl").folder, tmp_path / "base")
    processor = StockProcessor.from_pretrained(base)
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": processor.tokenizer.pad_token_id}))
    processor.save_pretrained(tmp_path / "adapter")
    messages = [*QUESTION, reply("One."), user("And?"), reply("Two.")]

    def labels():
        ours = StockProcessor.from_pretrained(tmp_path / "adapter")
        return list(map(ours.decode, labelled(ours, messages)[1]))

    assert labels() == ["One.<|im_end|>", "Two.<|im_end|>"]
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    assert labels() == ["One.<|im_end|>", "Two.<|im_end|><|endoftext|>"]


def test_the_collator_takes_the_stock_processor_and_the_model_its_batch(stock):
    examples = [{"messages": [*chat, reply("Yes" + "!" * number)]} for number, chat in enumerate(CHATS[:3])]
    collator = pickle.loads(pickle.dumps(ChatCollator(stock.processor)))
    counts = [(collator([example])["labels"] != -100).sum() for example in examples]
    losses = [stock.model(**collator([example])).loss * count for example, count in zip(examples, counts, strict=True)]
    torch.testing.assert_close(stock.model(**collator(examples)).loss, sum(losses) / sum(counts), atol=1e-4, rtol=0)
