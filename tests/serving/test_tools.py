import json
import shutil

import openai
import pydantic
import pytest

from polyvlm.inference.request import Request
from polyvlm.processors.core.task import Task

from ..tiny import NAMES
from .common import about, ask, png, serving


class Pet(pydantic.BaseModel, extra="forbid"):
    cat: bool


PET = openai.pydantic_function_tool(Pet, description="Note a pet.")
WAIT = {"type": "function", "function": {"name": "wait"}}
NAMED = {"type": "function", "function": {"name": "Pet"}}
CALLS = [{"id": name, "type": "function", "function": {"name": name, "arguments": '{"a": 1}'}} for name in "fg"]
HISTORY = [
    {"role": "user", "content": "Which?"},
    {"role": "assistant", "content": None, "tool_calls": CALLS, "refusal": None, "annotations": []},
    {"role": "tool", "tool_call_id": "f", "content": "seven"},
    {"role": "tool", "tool_call_id": "g", "content": [{"type": "text", "text": "eight"}]},
    {"role": "user", "content": "And now?"},
]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function.name }} a={{ call.function.arguments.a }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CALL_FIELD = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": CALL_FIELD | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


@pytest.fixture(scope="module")
def plain(checkpoints, tmp_path_factory):
    """Its template has no tools, and its task has choices, which a call must override."""
    folder = shutil.copytree(checkpoints("smolvlm").folder, tmp_path_factory.mktemp("plain") / "model")
    Task(prompt="Look.", choices=["cat"]).save_pretrained(folder)
    with serving(folder) as client:
        yield client


@pytest.fixture(scope="module")
def native(checkpoints):
    with serving(checkpoints("minicpm-v-4.5").folder) as client:
        processor = client.engine.processors["tiny"]
        processor.chat_template = TEMPLATE
        for tokenizer in (processor.tokenizer, client.engine._preparer.runners["tiny"].processor.tokenizer):
            tokenizer.response_template = RESPONSE_TEMPLATE
        yield client


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that the model gets."""
    texts, finish = [], Request.finish

    def note(request, reason):
        texts.append(request.decoder.tokenizer.decode(request.prompt.ids))
        finish(request, reason)

    monkeypatch.setattr(Request, "finish", note)
    return texts


def both_ways(client, content, **options):
    """The content, the calls and the finish reason, which must be the same when the client puts a stream together."""
    options = {"model": "tiny", "messages": [{"role": "user", "content": content}], "temperature": 0} | options
    with client.chat.completions.stream(**options) as stream:
        stream.until_done()
        choices = [stream.current_completion_snapshot.choices[0], client.chat.completions.create(**options).choices[0]]
    streamed, whole = (
        (
            choice.message.content or None,
            [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()],
            choice.finish_reason,
        )
        for choice in choices
    )
    assert streamed == whole
    return whole


def test_a_named_function_is_called_by_a_model_without_tools(plain, prompts):
    content, [(name, arguments)], reason = both_ways(plain, about(png())[:1], tools=[WAIT, PET], tool_choice=NAMED)
    assert (content, name, reason) == (None, "Pet", "tool_calls")
    Pet.model_validate(arguments)
    assert "Look.\nReply with the arguments" in prompts[0]
    assert ("Note a pet." in prompts[0], "wait" in prompts[0]) == (True, False)
    assert ask(plain, "So?", tools=[PET], tool_choice="none").choices[0].message.content == "cat"


@pytest.mark.slow
def test_a_required_call_is_of_any_of_the_functions(plain):
    options = {"tools": [WAIT, PET], "tool_choice": "required", "temperature": 2}
    calls = dict(both_ways(plain, "So?", seed=seed, **options)[1][0] for seed in (0, 1))
    assert calls["wait"] == {}
    Pet.model_validate(calls["Pet"])
    cut = ask(plain, "So?", **options, max_tokens=1).choices[0]
    assert (cut.message.tool_calls, cut.finish_reason) == (None, "length")


def test_calls_and_results_go_back_as_history(plain, native, prompts):
    ask(plain, None, messages=HISTORY)
    calls = '{"name": "f", "arguments": {"a": 1}}\n{"name": "g", "arguments": {"a": 1}}'
    assert f"Assistant: {calls}<end_of_utterance>" in prompts[0]
    assert "User: The result of f:\nseven\nThe result of g:\neight\nAnd now?<end_of_utterance>" in prompts[0]
    ask(native, None, messages=HISTORY, tools=[WAIT])
    assert prompts[-1].startswith("wait;")
    assert "<tool_call>f a=1</tool_call><tool_call>g a=1</tool_call><|im_end|>\n<|im_start|>tool\nseven" in prompts[-1]


CALL = '<tool_call>{"name": "wait", "arguments": {"for": "k\xf6ln"}}</tool_call>'
CALLED = ("wait", {"for": "k\xf6ln"})


@pytest.mark.parametrize(
    ("written", "options", "expected"),
    [
        (f"Yes.\n{CALL}\n{CALL}", {}, ("Yes.", [CALLED, CALLED], "tool_calls")),
        (CALL * 2, {"parallel_tool_calls": False}, (None, [CALLED], "tool_calls")),
        ("No need. Really.", {"stop": " Real"}, ("No need.", [], "stop")),
        ("So. <tool_call>{oh}</tool_call>", {}, ("So. <tool_call>{oh}</tool_call>", [], "stop")),
    ],
    ids=["two calls", "one call", "text", "malformed"],
)
def test_auto_finds_the_calls_that_the_model_writes(native, monkeypatch, written, options, expected):
    tokenizer, extend = native.engine.processors["tiny"].tokenizer, Request.extend
    script = tokenizer.encode(f"{written}<|im_end|>", add_special_tokens=False)
    monkeypatch.setattr(Request, "extend", lambda request, _: extend(request, script))
    assert both_ways(native, "So?", tools=[WAIT], **options) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [PET]}, "`tool_choice` is auto.*chat template has no tool calls"),
        ({"tools": [WAIT], "tool_choice": NAMED}, "names .*Pet.*not among"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"tools": [WAIT, WAIT], "tool_choice": "required"}, "same name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_called(plain, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(plain, "So?", **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_family_calls_a_function_after_a_history_of_calls(checkpoints, name):
    with serving(checkpoints(name).folder) as client:
        _, [(_, arguments)], _ = both_ways(client, None, messages=HISTORY, tools=[PET], tool_choice="required")
    Pet.model_validate(arguments)
