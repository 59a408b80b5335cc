"""`predict` and `eval` with the URL of a server."""

import base64
import io
import math
import shutil
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import polyvlm
from polyvlm.cli.main import main
from polyvlm.inference.remote import endpoint
from polyvlm.processors.core.task import Task

from ..helpers import pil_image, read_json, read_lines
from ..serving.common import serving
from .stand_in import completion, question, stand_in

pytestmark = pytest.mark.usefixtures("table")
KEY = "sk-very-secret"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_WAIT", 0.001)


def predict(url, *options, data="t.csv", out="p.jsonl"):
    return main(["predict", url, data, "--out", out, *options])


def evaluate(model, *options, out="out"):
    return main(["eval", str(model), "t.csv", "--out", out, "--metric", "exact", *options])


def questions(names):
    Path("t.csv").write_text("question,answer\n" + "".join(f"{name},{name}!\n" for name in names))


def all_output(capsys):
    files = (path.read_bytes().decode(errors="ignore") for path in Path().rglob("*") if path.is_file())
    return "".join([*capsys.readouterr(), *files])


def odd_images():
    """The table's files become what cameras and scanners give."""
    exif = Image.Exif()
    exif[0x010F] = "Camera maker"
    pil_image(40, 30, 0).save("0.jpg", exif=exif)
    exif[0x0112] = 6
    pil_image(40, 30, 1).save("1.jpg", exif=exif)
    (clear := pil_image(40, 30, 2)).putalpha(pil_image(40, 30, 3).convert("L"))
    clear.save("2.png")
    pil_image(40, 30, 4).save("3.pdf", save_all=True, append_images=[pil_image(30, 40, 5)])
    rows = "".join(f"{name},yes,Acme,9\n" for name in ("0.jpg", "1.jpg", "2.png", "3.pdf"))
    Path("t.csv").write_text(f"file,answer,shop,total\n{rows}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        Task(prompt="Which?", system="Be brief.", choices=["yes", "no", "not at all"]),
        Task(fields=["shop", "total"], processor_kwargs={"max_slice_nums": 1}),
    ],
    ids=["choices", "fields"],
)
def test_eval_by_url_gives_the_predictions_of_a_local_eval(minicpm, task):
    odd_images()
    task.save_pretrained(run := shutil.copytree(minicpm.folder, "run"))
    Task(prompt_prefix="Other.", system="Other.", choices=["x"]).save_pretrained(
        shutil.copytree(minicpm.folder, "other")
    )
    options = ["--max-new-tokens", "32", "--dtype", "float32", "--no-compile"]
    with serving(run, api_key=KEY) as client:
        assert evaluate(f"{client.url}/v1", "--api-key", KEY, *options, out="served") == 0
    with serving("other") as client:
        assert evaluate(f"{client.url}/v1", "--base", run, *options) == 0
    local = read_lines("out/base-predictions.jsonl")
    assert len({(line["prediction"], line["confidence"]) for line in local}) > 1
    for remote in map(read_lines, ("served/predictions.jsonl", "out/predictions.jsonl")):
        assert [(r["prediction"], r["finish_reason"]) for r in remote] == [
            (r["prediction"], r["finish_reason"]) for r in local
        ]
        for key in ("confidence", "probabilities", "field_confidence"):
            assert [line.get(key, 0) for line in remote] == [
                pytest.approx(line.get(key, 0), rel=1e-3) for line in local
            ]


def test_no_row_is_lost_doubled_or_scored_as_an_empty_reply(capsys):
    faults = {
        "busy": lambda handler: handler.fail(429, Retry_After=0),
        "broken": lambda handler: handler.fail(503),
        "stalls": lambda handler: handler.trickle(),
        "hangs-up": lambda handler: None,
        "cut-short": lambda handler: handler.send(200, b'{"choices": [', {"Content-Length": 99}),
        "half-json": lambda handler: handler.send(200, b'{"choices": [{"message": {"content": "ha'),
        "unfinished": lambda handler: completion("ha", None),
        "no-choices": lambda handler: {"choices": []},
        "no-content": lambda handler: completion(None),
        "empty": lambda handler: completion(""),
    }
    lasting = {
        "refused": lambda handler: handler.fail(400, "too large"),
        "filtered": lambda handler: completion("", "content_filter"),
        "always-busy": faults["busy"],
        "always-empty": faults["empty"],
    }
    names, asked = ["fine", *faults, *lasting, "last"], Counter()
    questions(names)

    def answer(handler, body):
        asked[name := question(body)] += 1
        fault = lasting.get(name) or (asked[name] == 1 and faults.get(name))
        return fault(handler) if fault else f"{name}!"

    with stand_in(answer) as server:
        assert evaluate(server.url, "--timeout", "1.5") == 1
        lines, scores, unanswered = read_lines("out/predictions.jsonl"), read_json("out/scores.json"), list(lasting)
        assert [line.get("prediction") for line in lines] == [None if n in lasting else f"{n}!" for n in names]
        assert (scores["exact"], scores["examples"], scores["errors"]) == (1, 12, 4)
        assert "400 (too large)" in capsys.readouterr().err
        assert (asked["refused"], asked["filtered"], asked["always-empty"]) == (1, 1, endpoint.TRIES)
        lasting.clear()
        server.bodies.clear()
        assert evaluate(server.url) == 0
    assert sorted(map(question, server.bodies)) == sorted(unanswered)
    assert [line["prediction"] for line in read_lines("out/predictions.jsonl")] == [f"{name}!" for name in names]


def test_requests_run_together_and_respect_retry_after():
    questions("abcd")
    together, times = threading.Barrier(3, timeout=60), []

    def answer(handler, body):
        if question(body) != "d":
            return str(together.wait())
        times.append(time.monotonic())
        return "d" if len(times) > 1 else handler.fail(429, Retry_After=0.3)

    with stand_in(answer) as server:
        assert predict(server.url, "--batch-size", "3") == 0
    assert times[1] - times[0] >= 0.3


@pytest.mark.slow
def test_a_run_that_the_server_stops_resumes_and_only_for_that_model(capsys):
    questions("abcd")
    with stand_in(lambda h, body: question(body) if question(body) < "c" else h.fail(429, Retry_After=7200)) as server:
        assert predict(server.url) == 1
        assert "no requests for the next 7,200 seconds" in capsys.readouterr().err
        server.answer = lambda handler, body: question(body).upper()
        assert predict(server.url) == 0
        server.models = ["another"]
        assert predict(server.url) == 1
    assert [line["prediction"] for line in read_lines("p.jsonl")] == ["a", "b", "C", "D"]
    assert "for another model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"key": "Bearer other"}, ["--api-key", KEY], "does not accept the key"),
        ({"key": "Bearer other"}, [], "needs a key"),
        ({"models": "ab"}, [], "Pass `--model-name` with one of these: a, b."),
        ({"owner": "llamacpp"}, ["--model-name", "bog"], "has no model 'bog'"),
        ({"answer": lambda handler, body: handler.fail(404)}, ["--model-name", "bog"], "Check `--model-name`"),
        ({"answer": lambda handler, body: handler.fail(400, "no images")}, [], "none of 8 examples in a row"),
        (None, [], "cannot be reached"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_that_cannot_work_stops_early(capsys, settings, options, cause):
    questions(range(500))
    with stand_in(**settings or {}) as server:
        if settings is None:
            server.shutdown()
            server.socket.close()
        assert predict(server.url, "--batch-size", "2", *options) == 1
    [error] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    assert cause in error
    assert len(server.bodies) < 30


def test_a_key_goes_only_to_its_server_and_into_no_file(monkeypatch, capsys):
    def echo(handler, body):
        return "yes" if question(body) != "Is it 1?" else handler.fail(400, f"{handler.path} {handler.headers}")

    with stand_in(echo) as server, stand_in() as other, stand_in() as proxy:
        for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "POLYVLM_API_KEY"):
            monkeypatch.setenv(name, "ambient")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: ambient")
        for name, value in (("http_proxy", proxy.url.removesuffix("/v1")), ("no_proxy", ""), ("NO_PROXY", "")):
            monkeypatch.setenv(name, value)
        assert evaluate(server.url, "--api-key", KEY, "--base", other.url) == 1
        assert {headers["Authorization"] for _, headers in server.heads} == {f"Bearer {KEY}"}
        assert evaluate(f"{server.url.replace('//', f'//me:{KEY}@')}?key={KEY}", out="in-url") == 1
        assert server.heads[-1][0].endswith(f"/v1/chat/completions?key={KEY}")
        assert (
            server.heads[-1][1]["Authorization"]
            == f"Basic {(basic := base64.b64encode(f'me:{KEY}'.encode()).decode())}"
        )
        server.answer = lambda handler, body: handler.fail(307, Location=f"{proxy.url}/chat/completions")
        assert predict(server.url, "--api-key", KEY) == 1
        assert main(["serve", f"{server.url}?key={KEY}"]) == 1
    assert (proxy.heads, len(other.bodies)) == ([], 5)
    assert "Authorization" not in str(other.heads)
    assert "ambient" not in str(server.heads + other.heads)
    output = all_output(capsys)
    assert ("Bearer ***" in output, "redirects" in output, KEY in output, basic in output) == (True, True, False, False)


def test_a_server_gets_the_pixels_that_a_local_model_gets():
    odd_images()
    with stand_in() as server:
        assert predict(server.url, "--prompt", "So?", "--batch-size", "1") == 0
    urls = [part["image_url"]["url"] for body in server.bodies for part in body["messages"][0]["content"][:-1]]
    files = [base64.b64decode(url.partition(",")[2]) for url in urls]
    expected = [*map(polyvlm.load_image, ("0.jpg", "1.jpg", "2.png")), *polyvlm.load_document("3.pdf")]
    for file, image in zip(files, expected, strict=True):
        np.testing.assert_array_equal(Image.open(io.BytesIO(file)), image)
    assert urls[0].startswith("data:image/jpeg")
    assert b"Camera maker" not in b"".join(files)


@pytest.mark.parametrize(
    ("owner", "expected"),
    [
        (
            "vllm",
            {
                "structured_outputs": {"choice": ["yes", "no", " yes", " no"]},
                "repetition_penalty": 1,
                "presence_penalty": 0,
            },
        ),
        ("llamacpp", {"grammar": 'root ::= " "? ("yes" | "no")', "repeat_penalty": 1, "frequency_penalty": 0}),
        ("library", {"reasoning_effort": "none"}),
        ("openai", {}),
    ],
)
def test_each_engine_is_asked_as_the_run_is(capsys, owner, expected):
    Task(system="Be brief.", choices=["yes", "no"], processor_kwargs={"fps": 1}).save_pretrained("run")

    def answer(handler, body):
        return '{"label": "no"}' if "response_format" in body else "No." if owner == "library" else " no"

    with stand_in(answer, owner) as server:
        assert predict(server.url, "--task", "run") == 0
    body = server.bodies[-1]
    assert body.items() >= (expected | {"temperature": 0, "model": "big"}).items()
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    assert {line["prediction"] for line in read_lines("p.jsonl")} == {"no"}
    assert "its own settings hold: fps" in capsys.readouterr().err
    if owner == "openai":
        assert body.keys() == {
            "model",
            "messages",
            "max_tokens",
            "temperature",
            "response_format",
            "logprobs",
            "top_logprobs",
        }


@pytest.mark.parametrize("owner", ["llamacpp", "vllm"])
def test_the_score_of_earlier_weights_is_not_given_for_new_ones(capsys, owner):
    questions(["a", "b"])
    replies = {"a": "wrong"}

    def answer(handler, body):
        return replies.get(question(body)) or handler.fail(503)

    with stand_in(answer, owner) as server:
        assert evaluate(server.url) == 1
        replies["b"] = "wrong"
        assert (evaluate(server.url), read_json("out/scores.json")["exact"]) == (0, 0)
        replies |= {"a": "a!", "b": "b!"}
        assert evaluate(server.url) != 0
        assert "does not tell whether" in capsys.readouterr().err
        assert len(read_lines("out/predictions.jsonl")) == 2
        assert (evaluate(server.url, "--overwrite"), read_json("out/scores.json")["exact"]) == (0, 1)


def test_llama_cpp_gets_the_fields_with_the_spacing_that_was_learned():
    with stand_in(lambda handler, body: '{"a": null, "b": "1"}', "llamacpp") as server:
        assert predict(server.url, "--fields", "a,b") == 0
    assert server.bodies[0]["grammar"].startswith(r'''root ::= " "? "{" "\"a\": " value ", " "\"b\": " value "}"''')
    assert "response_format" not in server.bodies[0]


def test_fields_that_a_server_refuses_are_left_out_and_named(capsys):
    def answer(handler, body):
        if "max_tokens" in body:
            return handler.fail(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        return handler.fail(400, "'logprobs' is not supported.") if "logprobs" in body else "yes"

    with stand_in(answer) as server:
        assert predict(server.url, "--max-new-tokens", "7", "--quantize", "4bit") == 0
    assert server.bodies[-1]["max_completion_tokens"] == 7
    assert all("confidence" not in line for line in read_lines("p.jsonl"))
    notes = capsys.readouterr().err
    assert (notes.count("takes no `logprobs`"), notes.count("do not reach a server")) == (1, 1)


@pytest.mark.slow
def test_a_larger_model_labels_a_table_that_train_reads():
    pieces = {"<think>": 0.1, '{"shop": "': 1, "Acme": 0.5, '", "total": "': 1, "9": 0.8, '"}': 1, "<|end|>": 0.9}
    logprobs = {"content": [{"token": text, "logprob": math.log(share)} for text, share in pieces.items()]}
    reply = '{"shop": "Acme", "total": "9"}'
    Path("t.csv").write_text("image\n0.png\n1.png\n")
    with stand_in(lambda handler, body: completion(reply, logprobs=logprobs)) as server:
        assert predict(server.url, "--fields", "shop,total") == 0
        Path("missing.csv").write_text("image\n0.png\n1.png\ngone.png\n")
        assert predict(server.url, "--fields", "shop,total", data="missing.csv", out="failed.csv") == 1
        assert predict(server.url, "--prompt", "So?", out="texts.xlsx") == 0
        assert predict(server.url, "--fields", "shop,total", "--review-below", "0.6", out="labels.csv") == 0
    assert read_lines("p.jsonl")[0]["field_confidence"] == pytest.approx({"shop": 0.5, "total": 0.8})
    examples = polyvlm.read_dataset("labels.csv", fields=["shop", "total"])
    assert [example["messages"][-1]["content"][0]["text"] for example in examples] == [reply] * 2
    assert polyvlm.read_dataset("texts.xlsx", prompt="So?")[0]["messages"][-1] == examples[0]["messages"][-1]
    shutil.copy("0.png", "gone.png")
    with pytest.raises(polyvlm.InputError, match="no whole prediction"):  # Its empty cells are not absent fields.
        list(polyvlm.read_dataset("failed.csv", fields=["shop", "total"]))
