import http.client
import io
import json
import os
import shutil
import signal
import sys
import threading
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

import polyvlm
from polyvlm import Chat
from polyvlm.cli.main import main
from polyvlm.processors.core.task import Task
from polyvlm.utils.defaults import DEFAULT_MODEL

from ..helpers import count_calls, pil_image, user, write_video
from ..inference.test_constraints import Pet
from .common import about, ask, client_of, command, png, serving, text, wait_until

SIX = {"do_sample": False, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def client(checkpoints):
    with serving(checkpoints("minicpm-v-4.5").folder, max_queue=8) as client:
        yield client


@contextmanager
def held(client, pool):
    """The model waits within a first request, so that further ones queue up."""
    release = threading.Event()

    def wait(*_):
        release.wait(60)

    with client.engine.model.register_forward_pre_hook(wait):
        pool.submit(ask, client, "Wait.", max_tokens=1)
        wait_until(lambda: client.engine.counts()["running"])
        try:
            yield
        finally:
            release.set()


@pytest.mark.slow
def test_every_family_answers_each_modality_as_chat_does(tiny, tmp_path):
    with wave.open(tone := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(range(256)) * 60)
    media = {
        "image": png(),
        "video": Path(write_video(tmp_path / "a.mp4", 6, 3)).read_bytes(),
        "audio": tone.getvalue(),
    }
    with serving(tiny.folder) as client:
        assert text(client, "Hello") == Chat(tiny.model, tiny.processor).send("Hello", **SIX)
        for kind, content in media.items():
            if kind not in tiny.modalities:
                with pytest.raises(openai.BadRequestError, match=f"takes no {kind}"):
                    ask(client, about(content, kind))
                continue
            expected = Chat(tiny.model, tiny.processor).send([{"type": kind, kind: content}, "What is this?"], **SIX)
            assert [text(client, about(content, kind), stream=stream) for stream in (False, True)] == [expected] * 2


def test_a_conversation_with_usage(client, minicpm):
    chat = Chat(minicpm.model, minicpm.processor, system="Be brief.")
    chat.send("Hello", **SIX)
    expected, messages = chat.send("Why?", **SIX), chat.messages[:-1]
    messages[0] = {"role": "developer", "content": "Be brief.", "name": "me"}
    answer = ask(client, None, messages=messages, n=1, user="me", tools=[])
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected, "length")
    prompt = minicpm.inputs(chat.messages[:-1])["input_ids"].shape[1]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (prompt, 6)
    *pieces, ending, last = ask(client, None, messages=messages, stream=True, stream_options={"include_usage": True})
    assert "".join(piece.choices[0].delta.content for piece in pieces) == expected
    assert (ending.choices[0].finish_reason, last.usage, last.choices) == ("length", answer.usage, [])
    assert [model.id for model in client.models.list()] == ["tiny"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_across_tokens_is_left_out(client, stream):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "one two three"}}}
    options = {"response_format": schema, "max_tokens": 99, "stream": stream}
    assert text(client, "So?", stop=["ne tx", "o th"], **options).strip() == '"one tw'
    assert text(client, "So?", stop='e"x', **options).strip() == '"one two three"'


def test_the_clients_own_parsing(client):
    messages = [{"role": "user", "content": "Which?"}]
    answer = client.chat.completions.parse(model="tiny", messages=messages, response_format=Pet)
    assert isinstance(answer.choices[0].message.parsed, Pet)
    assert text(client, None, messages=[*messages, answer.choices[0].message, *messages])
    assert client.models.retrieve("tiny").id == "tiny"


@pytest.mark.parametrize(
    ("defaults", "options"),
    [
        ({}, {"temperature": 2}),
        ({"do_sample": True, "temperature": 3.0, "min_p": 0.4, "max_new_tokens": 9}, {}),
        ({"do_sample": True, "repetition_penalty": 2.0}, {"temperature": 0}),
    ],
)
def test_chat_and_the_server_sample_alike(minicpm, tmp_path, defaults, options):
    folder = shutil.copytree(minicpm.folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 20} | defaults))
    model, processor = polyvlm.load(folder)
    with serving(folder) as client:
        answer = client.chat.completions.create(model="tiny", messages=[user("Hi")], seed=1, **options)
    torch.manual_seed(1)
    assert Chat(model, processor).send("Hi", **options) == answer.choices[0].message.content
    torch.manual_seed(1)
    inputs, explicit = minicpm.inputs([user("Hi")]), {"do_sample": False} if options == {"temperature": 0} else {}
    ids = model.generate(**inputs, **explicit or {"do_sample": True, **{k: float(v) for k, v in options.items()}})
    assert (
        processor.text_encoder().decode_reply(ids[0, inputs.input_ids.shape[1] :].tolist())
        == answer.choices[0].message.content
    )


def test_the_tasks_choices_hold_unless_a_request_names_a_format(minicpm, tmp_path):
    folder = shutil.copytree(minicpm.folder, tmp_path / "model")
    Task(choices=["cat"]).save_pretrained(folder)
    with serving(folder) as client:
        assert text(client, "Hi") == "cat" != text(client, "Hi", response_format={"type": "text"})


def test_logprobs_are_those_of_a_forward_pass(client, minicpm):
    inputs = minicpm.inputs([user("Hi")])
    output = minicpm.model.generate(**inputs, **SIX, output_logits=True, return_dict_in_generate=True)
    expected = torch.cat(output.logits).log_softmax(-1).topk(3).values
    choice = ask(client, "Hi", logprobs=True, top_logprobs=3).choices[0]
    tokens = choice.logprobs.content
    torch.testing.assert_close(torch.tensor([[top.logprob for top in t.top_logprobs] for t in tokens]), expected)
    assert [token.logprob for token in tokens] == [token.top_logprobs[0].logprob for token in tokens]
    assert b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace") == choice.message.content
    chunks = [chunk.choices[0] for chunk in ask(client, "Hi", logprobs=True, top_logprobs=3, stream=True)]
    streamed = [token for chunk in chunks[1:] for token in chunk.logprobs.content]
    assert [token.bytes for token in streamed] == [token.bytes for token in tokens]
    assert [token.logprob for token in streamed] == pytest.approx([token.logprob for token in tokens], abs=1e-4)
    assert chunks[-1].confidence == pytest.approx(choice.confidence, rel=1e-3)
    assert ask(client, "Hi").choices[0].logprobs is None


def test_max_tokens_is_cut_to_the_limit_and_to_the_context(minicpm, tmp_path):
    folder = shutil.copytree(minicpm.folder, tmp_path / "model")
    context = minicpm.inputs([user("Hi, who are you?")])["input_ids"].shape[1] + 2
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": context}
    (folder / "config.json").write_text(json.dumps(config))
    with serving(folder, max_tokens=4) as client:
        answers = [ask(client, question, max_tokens=10**9) for question in ("Hi", "Hi, who are you?")]
        with pytest.raises(openai.BadRequestError, match="no room for a reply"):
            ask(client, "Hi, who are you? And who am I?")
    assert [(a.usage.completion_tokens, a.choices[0].finish_reason) for a in answers] == [(4, "length"), (2, "length")]


def test_fields_that_do_not_bear_on_the_reply_are_ignored(client):
    extra = {"keep_alive": "5m", "trace": {"id": 1}, "logit_bias": {}, "ignore_eos": False, "repeat_penalty": 1.0}
    messages = [{"role": "user", "content": "Hi", "cache_control": {"type": "ephemeral"}}]
    assert text(client, None, messages=messages, extra_body=extra, verbosity="low") == text(client, "Hi")


def test_a_request_sets_choices_and_how_an_image_is_tiled(checkpoints):
    tiny = checkpoints("smolvlm")
    high, low = about(png()), about(png())
    low[0]["image_url"]["detail"] = "low"
    one_tile = {"do_image_splitting": False}
    expected = Chat(tiny.model, tiny.processor, **one_tile).send(
        [{"type": "image", "image": png()}, "What is this?"], **SIX
    )
    with serving(tiny.folder) as client:
        answers = [ask(client, low), ask(client, high, extra_body={"mm_processor_kwargs": one_tile}), ask(client, high)]
        assert text(client, "Hi", extra_body={"structured_outputs": {"choice": ["a b"]}}) == "a b"
    assert [answer.choices[0].message.content for answer in answers[:2]] == [expected] * 2
    assert answers[0].usage.prompt_tokens == answers[1].usage.prompt_tokens < answers[2].usage.prompt_tokens


def test_a_file_part_is_its_pages(client, minicpm):
    pil_image(40, 30, 1).save(file := io.BytesIO(), "PDF", save_all=True, append_images=[pil_image(40, 30, 2)])
    pages = [{"type": "image", "image": page} for page in polyvlm.load_document(file.getvalue())]
    content = about(file.getvalue(), "document")
    assert text(client, content) == Chat(minicpm.model, minicpm.processor).send([*pages, "What is this?"], **SIX)
    content[0]["file"]["pages"] = "2"
    assert text(client, content) == Chat(minicpm.model, minicpm.processor).send([pages[1], "What is this?"], **SIX)


def prepared(client):
    return sum(not job.done for job, entry in list(client.engine._jobs.items()) if entry)


def test_waiting_requests_share_a_batch_and_keep_their_own_options(client, minicpm):
    pet = {"type": "json_schema", "json_schema": {"name": "x", "schema": Pet.model_json_schema()}}
    requests = [
        ("One", {}),
        ("One", {"temperature": 2, "seed": 1}),
        ("One", {"temperature": 2, "seed": 2, "stream": True}),
        ("Two", {"max_tokens": 20, "frequency_penalty": -2}),
        ("Two", {"max_tokens": 20, "extra_body": {"repetition_penalty": 3}}),
        (about(png()), {"response_format": pet, "max_tokens": 300}),
        ("One", {"temperature": 2, "top_p": 0}),
    ]
    solo = [text(client, content, **options) for content, options in requests]
    assert (len(set(solo)), solo[6]) == (6, solo[0])
    assert solo[4] == Chat(minicpm.model, minicpm.processor).send("Two", max_new_tokens=20, repetition_penalty=3.0)
    calls = count_calls(client.engine.model.get_input_embeddings())
    with ThreadPoolExecutor(9) as pool:
        with held(client, pool):
            answers = [pool.submit(text, client, content, **options) for content, options in requests]
            wait_until(lambda: prepared(client) == 8)
        assert [answer.result() for answer in answers] == solo
    assert max(map(len, calls)) >= 6  # The image's prompt is read apart from the texts.


def test_a_failure_within_a_batch_reaches_only_its_request(client, minicpm):
    solo = [text(client, f"Is it {number}?") for number in range(3)]
    marker, calls = minicpm.processor.tokenizer.convert_tokens_to_ids("~"), []

    def fail(module, arguments):
        calls.append(len(arguments[0]))
        if calls.count(4) == 3 or (marker in arguments[0] and len(arguments[0]) < 4):
            calls.append(4)
            raise torch.OutOfMemoryError

    with ThreadPoolExecutor(5) as pool, client.engine.model.get_input_embeddings().register_forward_pre_hook(fail):
        with held(client, pool):
            *good, bad = (pool.submit(text, client, f"Is it {end}?", stream=end == "1") for end in "012~")
            wait_until(lambda: prepared(client) == 5)
        assert [answer.result() for answer in good] == solo
        assert "memory" in str(bad.exception())


def test_a_full_queue_is_refused_at_once(client):
    with ThreadPoolExecutor(9) as pool, held(client, pool):
        for _ in range(8):
            pool.submit(ask, client, "So?")
        wait_until(lambda: httpx.get(f"{client.url}/health").json() == {"status": "ok", "waiting": 8, "running": 1})
        with pytest.raises(openai.RateLimitError) as refusal:
            ask(client, "So?")
    assert (refusal.value.code, refusal.value.response.headers["retry-after"]) == ("queue_full", "1")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_generation(client, stream):
    endless = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 50_000}}}
    body = {"messages": [{"role": "user", "content": "So?"}], "max_tokens": 4096, "response_format": endless}
    calls = count_calls(client.engine.model)
    connection = http.client.HTTPConnection(client.url.removeprefix("http://"))
    connection.request("POST", "/v1/chat/completions", json.dumps(body | {"stream": stream}))
    wait_until(lambda: len(calls) > 3)
    connection.close()
    text(client, "Next.")
    assert len(calls) < 1000
    assert client.engine.counts() == {"waiting": 0, "running": 0}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"n": 2}, "`n`: this server does not support it"),
        ({"tools": [{"type": "function"}]}, "`tools.0.function`"),
        ({"logit_bias": {"1": 5}}, "`logit_bias`: this server does not support it"),
        ({"extra_body": {"temprature": 1}}, "looks like `temperature`"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
        ({"extra_body": {"mm_processor_kwargs": {"chat_template": "x"}}}, "`chat_template` is unknown"),
        ({"temperature": 3}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "So?", "images": ["a.png"]}]}, "messages.0.images"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": about(b"no image")}], "stream": True}, "image"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, "chat_template"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "Invalid type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(client, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        ask(client, "So?", **options)
    assert (refusal.value.type, client.engine.counts()["waiting"]) == ("invalid_request_error", 0)


def test_an_adapter_and_its_base(adapter, minicpm):
    question = [{"type": "image", "image": png()}, "What is this?"]
    tuned, base = (Chat(*polyvlm.load(source)).send(question, **SIX) for source in (adapter, minicpm.folder))
    with serving(adapter) as client:
        assert [model.id for model in client.models.list()] == ["tiny", "base"]
        assert [text(client, about(png()), model=name) for name in ("tiny", "base", "tiny")] == [tuned, base, tuned]
    assert tuned != base


def test_what_the_command_refuses(client, minicpm, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # The command lowers the limits.
    for options, cause in ((["--port", client.url.split(":")[-1]], "cannot be used"), (["--api-key", ""], "empty")):
        assert main(["serve", str(minicpm.folder), *options]) == 1
        assert cause in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", str(minicpm.folder)]) == 1
    assert "[serve]" in capsys.readouterr().err


@pytest.mark.slow
def test_a_quantized_model_and_ctrl_c_during_a_reply(minicpm):
    expected = Chat(*polyvlm.load(minicpm.folder, quantize="4bit")).send("Hello", **SIX)
    endless = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 50_000}}}
    with command(minicpm.folder, "--quantize", "4bit") as (url, process):
        assert url.startswith("http://127.0.0.1:")
        assert text(client_of(url), "Hello") == expected
        chunks = ask(client_of(url), "So?", stream=True, max_tokens=4096, response_format=endless)
        next(chunks)
        process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
        assert (process.wait(30), "Traceback" in process.stderr.read()) == (0, False)


@pytest.mark.demo
def test_the_released_model_answers_as_in_chat():
    Image.fromarray(load_sample_image("flower.jpg")).save(file := io.BytesIO(), "PNG")
    question = "Describe this image in detail."
    chat = Chat(*polyvlm.load(DEFAULT_MODEL, dtype="float32"), do_image_splitting=False)
    expected = chat.send([{"type": "image", "image": file.getvalue()}, question], max_new_tokens=30)
    content = [about(file.getvalue())[0], {"type": "text", "text": question}]
    untiled = '{"do_image_splitting": false}'
    with command(DEFAULT_MODEL, "--dtype", "float32", "--processor-kwargs", untiled) as (url, _):
        found = [text(client_of(url), content, max_tokens=30, stream=stream) for stream in (False, True)]
    assert found == [expected] * 2
    assert "flower" in expected
    assert len(expected.split()) > 5
