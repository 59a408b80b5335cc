"""The page in a real browser: Chromium or Chrome on the PATH."""

import io
import itertools
import json
import os
import re
import shutil
import signal

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from ..helpers import pil_image, read_json
from .common import about, client_of, command, png, text, wait_until
from .test_access import pictures

KEY = "s3cret"
pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


@pytest.fixture
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def readable_adapter(adapter, minicpm, tmp_path):
    """`adapter` on a base that writes letters only, and never ends a reply."""
    base = shutil.copytree(minicpm.folder, tmp_path / "base")
    letters = minicpm.processor.tokenizer.convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
    others = sorted(set(range(minicpm.model.config.get_text_config().vocab_size)) - set(letters))
    (base / "generation_config.json").write_text(json.dumps({"suppress_tokens": others}))
    config = read_json(adapter / "adapter_config.json") | {"base_model_name_or_path": str(base)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return adapter


def visit(browser, url, requested, width=1200):
    context = browser.new_context(
        http_credentials={"username": "", "password": KEY}, viewport={"width": width, "height": 900}
    )
    page = context.new_page()
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url)
    page.get_by_text("System prompt and sampling").click()
    page.wait_for_timeout(2000)  # Gradio sets the options' values just after it shows them.
    set_longest(page, 6)
    return page


def set_longest(page, tokens):
    page.get_by_label("number input for Longest reply").fill(str(tokens))
    expect(page.get_by_label("range slider for Longest reply")).to_have_value(str(tokens))


def send(page, question, *files):
    for name, content in files:
        page.locator("#question input[type=file]").set_input_files(
            {"name": name, "mimeType": "image/png", "buffer": content}
        )
        expect(page.locator("#question .thumbnail-item")).to_have_count(1)
    page.locator("#question textarea").fill(question)
    page.locator("#question textarea").press("Enter")


def replies(page, side):
    return page.locator(f"#{side} [data-testid=bot]")


def test_the_page(browser, readable_adapter):
    requested = []
    with command(readable_adapter, "--api-key", KEY) as (url, process):
        client, page, phone = client_of(url, KEY), visit(browser, url, requested), visit(browser, url, requested, 360)
        page.get_by_label("System prompt", exact=True).fill("Be brief.")
        send(page, "What is this?", ("a.png", png()))
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": about(png())}]
        first = {side: text(client, None, model=side, messages=messages) for side in ("tuned", "base")}
        assert first["tuned"] != first["base"]
        for side, reply in first.items():
            expect(replies(page, side)).to_have_text([reply])
        expect(page.locator("#tuned img")).to_have_js_property("naturalWidth", 40)

        send(page, markup := "<b>So</b>   ![](http://site.test/a.png) **why**?")
        for side, reply in first.items():
            later = [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": markup}]
            expect(replies(page, side)).to_have_text([reply, text(client, None, model=side, messages=later)])
        assert page.locator("#tuned [data-testid=user]").last.inner_text().strip() == markup
        expect(page.get_by_label("Share").first).to_be_hidden()

        send(phone, "And this?", ("cut.png", png()[:99]))
        expect(phone.locator("#notice textarea")).to_have_value(re.compile("cut.png|mage"))
        expect(phone.locator("#question textarea")).to_have_value("And this?")
        send(phone, "Hello")
        expect(replies(phone, "base")).to_have_text([text(client, "Hello", model="base")])
        expect(replies(page, "base")).to_have_count(2)
        assert phone.evaluate("document.documentElement.scrollWidth") <= 360

        phone.get_by_role("button", name="New conversation").click()
        expect(replies(phone, "base")).to_have_count(0)
        pil_image(40, 30).save(pdf := io.BytesIO(), "PDF")
        send(phone, "What is this?", ("a.pdf", pdf.getvalue()))
        expect(replies(phone, "base")).to_have_text([text(client, about(pdf.getvalue(), "document"), model="base")])

        page.get_by_role("button", name="New conversation").click()
        expect(replies(page, "tuned")).to_have_count(0)
        page.get_by_text("What shapes").click()
        expect(page.locator("#question textarea")).to_have_value("What shapes are there?")
        set_longest(page, 4096)
        page.locator("#question textarea").press("Enter")
        expect(replies(page, "tuned")).to_have_text([re.compile(".{9}")])
        page.get_by_role("button", name="Stop", exact=True).click()
        wait_until(lambda: httpx.get(f"{url}/health").json()["running"] == 0)
        assert len(replies(page, "tuned").inner_text()) < 2000
        expect(replies(page, "base")).to_have_text(["\u2026"])

        assert [one for one in requested if not one.startswith((url, "data:", "blob:"))] == []
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (0, "")


def test_the_pages_own_routes_open_no_file_and_no_address(minicpm, tmp_path):
    (secret := tmp_path / "a.png").write_bytes(png())
    with command(minicpm.folder) as (url, _), pictures() as (host, asked):
        [event] = [one for one in httpx.get(f"{url}/config").json()["dependencies"] if one["api_name"] == "answer"]
        for session, (path, meta) in enumerate(itertools.product((str(secret), f"http://{host}/a"), (True, False))):
            file = {"path": path} | ({"meta": {"_type": "gradio.FileData"}} if meta else {})
            data = [{"text": "So?", "files": [file]}, None, "", 0, 1, 2]
            httpx.post(f"{url}/gradio_api/run/predict", json={"data": [file], "fn_index": 0, "session_hash": "x"})
            httpx.post(
                f"{url}/gradio_api/queue/join",
                json={"data": data, "fn_index": event["id"], "session_hash": str(session)},
            )
            lines = httpx.get(f"{url}/gradio_api/queue/data?session_hash={session}", timeout=60).text.split("data: ")[
                1:
            ]
            assert [one["success"] for one in map(json.loads, lines) if "success" in one] == [False]
        assert httpx.get(f"{url}/gradio_api/file={secret}").status_code == 403
        assert asked == []
