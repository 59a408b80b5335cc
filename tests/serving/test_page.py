"""The page in a real browser: Chromium or Chrome on the PATH."""

import io
import json
import math
import os
import re
import shutil
import wave
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import polyvlm
from polyvlm.processors.core.task import Task

from ..helpers import pil_image, read_json, write_video
from .browser import DESKTOP, KEY, PHONE, Visitor, network, transfer
from .common import about, png, save_adapter, serving, text, wait_until

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

ENDLESS = 4096  # Tokens. A test acts long before such a reply ends.
BEGUN = re.compile("[a-z]{9}")
PANES = {"Tuned": "tiny", "Base": "base"}


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def client(checkpoints, tmp_path_factory):
    """It serves an adapter whose base writes only letters, and never ends a reply."""
    minicpm, folder = checkpoints("minicpm-v-4.5"), tmp_path_factory.mktemp("page")
    base, adapter = shutil.copytree(minicpm.folder, folder / "base"), save_adapter(minicpm, folder / "adapter")
    letters = minicpm.processor.tokenizer.convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
    others = sorted(set(range(minicpm.model.config.get_text_config().vocab_size)) - set(letters))
    (base / "generation_config.json").write_text(json.dumps({"suppress_tokens": others, "max_new_tokens": 6}))
    config = read_json(adapter / "adapter_config.json") | {"base_model_name_or_path": str(base)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with serving(adapter, api_key=KEY, max_request_mb=0.5, max_queue=2) as client:
        yield client


@pytest.fixture
def visit(browser):
    """Opens a URL as a new visitor. No visit may load from elsewhere, load the page twice or raise an error."""
    faults = []

    def visit(url, viewport=DESKTOP, **options):
        context = browser.new_context(http_credentials={"username": "", "password": KEY}, viewport=viewport, **options)
        page = contexts.enter_context(context).new_page()
        page.on("request", lambda sent: sent.url.startswith((url, "data:", "blob:")) or faults.append(sent.url))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(url)
        expect(page.get_by_role("heading", name="tiny")).to_be_visible()
        page.on("framenavigated", lambda frame: faults.append(frame.url))
        return Visitor(page)

    with ExitStack() as contexts:
        yield visit
    assert faults == []


@pytest.fixture
def visitor(visit, client):
    return visit(client.url)


def pdf(pages):
    first, *others = (pil_image(40, 30, seed) for seed in range(pages))
    first.save(file := io.BytesIO(), "PDF", save_all=True, append_images=others)
    return file.getvalue()


def sound():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(bytes(range(256)) * 64)
    return file.getvalue()


def user(content):
    return {"role": "user", "content": content}


def expect_replies(visitor, client, *contents, before=(), panes=PANES):
    """Each pane has the replies that the API gives its model for these questions, one after the other."""
    for pane in panes:
        messages, replies = list(before), []
        for content in contents:
            messages.append(user(content))
            replies.append(text(client, None, model=PANES[pane], messages=messages))
            messages.append({"role": "assistant", "content": replies[-1]})
        expect(visitor.texts(pane)).to_have_text(replies)
    expect(visitor.button("Send")).to_be_enabled()


def begin_endless_reply(visitor, question="Go on"):
    visitor.set_longest(ENDLESS)
    visitor.send(question)
    expect(visitor.texts().last).to_have_text(BEGUN)


@contextmanager
def checks_held(visitor):
    """The files that are added inside are still being checked at its end."""
    held = []
    visitor.page.route("**/inspect", lambda route: held.append(route), times=1)
    yield
    wait_until(lambda: visitor.page.evaluate("true") and held)  # Playwright runs handlers only during its own calls.
    held[0].continue_()


def wait_until_idle(client):
    wait_until(lambda: not any(client.engine.counts().values()))


def test_base_and_tuned_each_have_a_conversation_in_which_text_stays_text(visitor, visit, client):
    other = visit(client.url)
    visitor.set_option("System prompt", "Be brief.")
    visitor.send("What is this?", {(name := "<img src=x>.png"): png()})
    visitor.send(markup := "<b>So</b>   ![](http://site.test/a.png) <script>alert(1)</script> **why**?")
    expect_replies(visitor, client, about(png()), markup, before=[{"role": "system", "content": "Be brief."}])
    assert visitor.texts("Tuned").first.inner_text() != visitor.texts("Base").first.inner_text()
    assert visitor.questions().last.inner_text().strip() == markup
    expect(visitor.questions().get_by_role("img", name=name)).to_have_js_property("naturalWidth", 40)
    expect(visitor.replies().last).to_contain_text("Cut off at the length limit. Set a longer reply under Options.")

    other.page.get_by_role("button", name="What shapes are there?").click()
    expect(other.attachments).to_have_text(["shapes.png"])
    other.box.press("Enter")
    expect(other.questions()).to_have_text(["What shapes are there?"])


def test_markup_in_a_reply_stays_text(visitor):
    reply = '<img src="http://site.test/a.png" onerror="alert(1)"> ![](http://site.test/b.png)'
    chunk = {"choices": [{"delta": {"content": reply}, "finish_reason": "stop"}]}
    visitor.page.route("**/completions", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n"))
    visitor.send("So?")
    expect(visitor.replies()).to_have_text([reply])


def test_a_long_paste_is_sent(visit, client):
    visitor = visit(client.url, permissions=["clipboard-read", "clipboard-write"])
    visitor.page.evaluate("(text) => navigator.clipboard.writeText(text)", pasted := "A sentence." * 100)
    visitor.box.press("ControlOrMeta+V")
    expect(visitor.box).to_have_value(pasted)
    visitor.box.press("Enter")
    expect(visitor.questions()).to_have_text([pasted])
    expect_replies(visitor, client, pasted)

    # Cells from a spreadsheet come with a picture of themselves. A screenshot comes alone.
    assert not transfer(visitor.box, "paste", {"cells.png": png()}, {"text/plain": "1\t2"})
    assert transfer(visitor.box, "paste", {"screen.png": png()})
    expect(visitor.attachments).to_have_text(["screen.png"])


def test_new_conversation_during_a_reply(visitor, client):
    begin_endless_reply(visitor)
    visitor.box.fill("Hello")
    visitor.box.press("Enter")  # A reply is under way, so this question stays in the box.
    visitor.button("New conversation").click()
    expect(visitor.page.get_by_role("article", include_hidden=True)).to_have_count(0)
    wait_until_idle(client)
    visitor.set_longest(6)
    visitor.button("Send").click()
    expect_replies(visitor, client, "Hello")


def test_a_dropped_connection_loses_only_the_reply_under_way(visit, client):
    system = {"role": "system", "content": "Be brief."}
    with network(client.url) as (url, is_down):
        visitor = visit(url)
        visitor.set_option("System prompt", system["content"])
        visitor.send("What is this?", {"a.png": png()})
        expect_replies(visitor, client, about(png()), before=[system])
        begin_endless_reply(visitor)
        visitor.set_longest(6)
        visitor.box.fill("A draft")
        is_down.set()
        expect(visitor.replies().last).to_contain_text("The connection to the server was lost.")
        expect(visitor.texts().last).to_have_text(BEGUN)
        expect(visitor.replies("Base").last).to_have_text("Waiting for the connection")
        is_down.clear()
        expect(visitor.texts("Base").last).to_have_text(BEGUN)
        visitor.button("Stop").click()
        visitor.button("Try again").click()
        expect_replies(visitor, client, about(png()), "Go on", before=[system], panes=["Tuned"])
        expect(visitor.box).to_have_value("A draft")


def test_a_double_click_on_send_is_one_turn(visitor, client):
    with checks_held(visitor):
        visitor.choose({"a.png": png()})
        visitor.box.fill("What is this?")
        visitor.button("Send").dblclick()
    expect_replies(visitor, client, about(png()))

    visitor.choose({"b.png": png(1)})
    expect(visitor.attachments.locator("img")).to_be_visible()
    visitor.box.fill("What is this?")
    visitor.button("Send").dblclick()
    expect_replies(visitor, client, about(png()), about(png(1)))


def test_a_damaged_file_is_named_and_the_others_stay(visitor, client, tmp_path):
    with checks_held(visitor):
        visitor.send("What is this?", {"two pages.pdf": pdf(2), "cut.png": png()[:99], "b.png": png(1)})
    expect(visitor.notice).to_have_text(re.compile(r"^cut\.png was not attached\. It cannot be decoded"))
    expect(visitor.button("Send")).to_be_enabled()
    expect(visitor.attachments).to_have_text(["two pages.pdf", "b.png"])
    expect(visitor.box).to_have_value("What is this?")

    clip = Path(write_video(tmp_path / "clip.mp4", 8, 4)).read_bytes()
    others = {
        "cut.pdf": pdf(1)[:-99],
        "cut.mp4": clip[:-300],
        "empty.png": b"",
        "notes.txt": b"Notes",
        "a.wav": sound(),
    }
    assert transfer(visitor.box, "drop", others)
    causes = ("truncated", "", "empty", "text file", "takes no audio")
    lines = [re.compile(f"^{name} was not attached.*{cause}") for name, cause in zip(others, causes, strict=True)]
    expect(visitor.notice.get_by_role("paragraph")).to_have_text(lines)
    assert "bytes" not in visitor.notice.inner_text()

    visitor.button("Send").click()
    expect_replies(visitor, client, [about(pdf(2), "document")[0], *about(png(1))])
    expect(visitor.questions().get_by_role("img")).to_have_count(3)


def test_video_and_audio(visit, checkpoints, tmp_path):
    clip = Path(write_video(tmp_path / "clip.webm", 8, 4, "libvpx")).read_bytes()
    with serving(checkpoints("qwen2.5-omni").folder) as client:
        visitor = visit(client.url)
        visitor.set_longest(6)
        visitor.send("What is this?", {"clip.webm": clip, "a.wav": sound()})
        expect(visitor.button("Stop")).to_be_disabled()
        expected = text(client, [about(clip, "video")[0], *about(sound(), "audio")])
        expect(visitor.texts("Conversation")).to_have_js_property("textContent", expected)
        expect(visitor.page.get_by_label("clip.webm")).to_have_js_property("videoWidth", 48)
        expect(visitor.page.get_by_label("a.wav")).to_have_js_property("duration", 0.512)


def test_a_drop_on_the_conversation_is_attached(visitor, client, tmp_path):
    visitor.send("Hello")
    (path := tmp_path / "dropped.png").write_bytes(png())
    corner, session = visitor.pane("Base").bounding_box(), visitor.page.context.new_cdp_session(visitor.page)
    drag = {
        "x": corner["x"] + 50,
        "y": corner["y"] + 50,
        "data": {"items": [], "files": [str(path)], "dragOperationsMask": 1},
    }
    for event in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", drag | {"type": event})
    expect(visitor.attachments).to_have_text(["dropped.png"])
    visitor.send("What is this?")
    expect_replies(visitor, client, "Hello", about(png()))

    assert transfer(visitor.pane("Tuned"), "drop", texts={"text/uri-list": "http://site.test/a.png"})
    expect(visitor.notice).to_contain_text("Save it, and drop the file.")


def test_stop_marks_both_replies(visitor, client):
    begin_endless_reply(visitor)
    visitor.button("Stop").click()
    expect(visitor.replies("Tuned")).to_have_text([re.compile("^[a-z]+Stopped$")])
    expect(visitor.replies("Base")).to_have_text(["Stopped"])
    wait_until_idle(client)

    # Each model goes on from what its pane shows.
    stopped = [user("Go on"), {"role": "assistant", "content": visitor.texts().inner_text()}]
    visitor.set_longest(6)
    visitor.send("So?")
    expect(visitor.texts("Tuned").last).to_have_text(text(client, None, messages=[*stopped, user("So?")]))
    joined = [{"type": "text", "text": part} for part in ("Go on", "\n", "So?")]
    expect(visitor.texts("Base").last).to_have_text(text(client, joined, model="base"))


def test_the_question_box_is_in_view_on_a_phone(visit, client):
    visitor = visit(client.url, PHONE, is_mobile=True, has_touch=True, color_scheme="dark")
    controls = (visitor.box, visitor.button("Send"), visitor.button("New conversation"))
    for _ in range(3):
        for control in controls:
            expect(control).to_be_in_viewport(ratio=1)
        visitor.send("word" * 60, {f"{'long' * 30}.png": png()})
        expect(visitor.attachments).to_have_count(0)
    expect(visitor.texts("Base").nth(2)).to_have_text(re.compile("[a-z]{6}"))
    for part in (*controls, visitor.texts("Base").last, visitor.texts("Tuned").last):
        expect(part).to_be_in_viewport(ratio=1)
    assert not visitor.is_wider_than_the_window()
    visitor.page.set_viewport_size(PHONE | {"height": 400})  # The keyboard has opened.
    for part in (*controls, visitor.replies().last.get_by_text("Cut off")):
        expect(part).to_be_in_viewport()


def test_the_trash_icon_clears_its_own_pane(visitor, client):
    visitor.send("Hello")
    expect_replies(visitor, client, "Hello")
    visitor.button("Clear the base conversation").click()
    visitor.send("So?")
    expect_replies(visitor, client, "So?", panes=["Base"])
    expect_replies(visitor, client, "Hello", "So?", panes=["Tuned"])

    # During a reply it ends only that one.
    begin_endless_reply(visitor)
    visitor.button("Clear the tuned conversation").click()
    expect(visitor.replies("Tuned")).to_have_count(0)
    expect(visitor.texts("Base").last).to_have_text(BEGUN)
    expect(visitor.questions("Base")).to_have_text(["So?", "Go on"])


def test_a_limit_says_what_a_visitor_can_do(visit, client, monkeypatch):
    for name, value in {"PIXELS": 10_000, "DOCUMENT_PAGES": 2, "MEDIA_PER_PROMPT": 2, "PROMPT_TOKENS": 400}.items():
        monkeypatch.setenv(f"POLYVLM_LIMIT_{name}", str(value))
    visitor = visit(client.url)
    pil_image(200, 200).save(large := io.BytesIO(), "PNG")
    visitor.choose({"large.png": large.getvalue(), "long.pdf": pdf(3), "heavy.png": png() + bytes(400_000)})
    expect(visitor.notice.get_by_role("paragraph")).to_have_text(
        [
            "large.png was not attached. It has more than 10,000 pixels. Use a smaller copy.",
            "long.pdf was not attached. It has more than 2 pages. Split it into shorter documents.",
            "heavy.png was not attached. It is larger than 0.375 MiB. Use a smaller copy.",
        ]
    )
    for question, files, cause in (
        ("So? " * 500, {}, "The conversation is longer than the model can read."),
        ("So?", {"a.pdf": pdf(2), "b.png": png()}, "A conversation can hold 2 pages, images and clips."),
        ("So?", dict.fromkeys("ab", png() + bytes(200_000)), "A conversation can hold 0.375 MiB of files and text."),
    ):
        visitor.send(question, files)
        expect(visitor.notice).to_have_text(f"{cause} Send less text or fewer files, or start a new conversation.")
        expect(visitor.box).to_have_value(question)
        expect(visitor.attachments).to_have_text(list(files))
        expect(visitor.page.get_by_role("article")).to_have_count(0)
        for name in files:
            visitor.button(f"Remove {name}").click()

    with monkeypatch.context() as busy:
        busy.setattr(client.engine, "counts", lambda: {"waiting": 2, "running": 0})
        visitor.send("Hello")
        expect(visitor.replies("Base")).to_contain_text(
            "The server is busy with other requests. Try again in a moment."
        )
    for pane in PANES:
        visitor.pane(pane).get_by_role("button", name="Try again").click()
    expect_replies(visitor, client, "Hello")


def test_the_keyboard_alone(visitor, client):
    keyboard = visitor.page.keyboard
    visitor.box.focus()
    keyboard.type("One")
    keyboard.press("Shift+Enter")
    keyboard.type("Two")
    for name in ("Attach", "Options", "Stop", "Send"):
        keyboard.press("Tab")
        expect(visitor.button(name)).to_be_focused()
    keyboard.press("Enter")
    expect_replies(visitor, client, "One\nTwo")
    expect(visitor.button("Send")).to_be_focused()

    visitor.set_longest(ENDLESS + 1)
    visitor.send("So?")
    expect(visitor.page.get_by_label("Longest reply, in tokens")).to_be_focused()
    expect(visitor.box).to_have_value("So?")


@contextmanager
def serving_task(checkpoint, folder, **task):
    """A client for a model with this task, and a function that gives `predict`'s result for a message's content."""
    shutil.copytree(checkpoint.folder, folder := folder / "tuned")
    Task(**task).save_pretrained(folder)
    quote = checkpoint.processor.tokenizer.convert_tokens_to_ids('"')  # A random model would never end a string.
    (folder / "generation_config.json").write_text(json.dumps({"sequence_bias": [[[quote], 99.0]]}))
    model, processor = polyvlm.load(folder, dtype="float32")
    with serving(folder) as client:
        yield client, lambda *content: next(polyvlm.predict(model, processor, [[user(list(content))]]))


def expect_table(result, rows, confidences):
    """`rows` has the texts of each row's cells before the confidence, which shows as a percentage and as a bar."""
    shown = result.locator("tbody").get_by_role("row")
    expect(shown).to_have_count(len(rows))
    for row, cells, confidence in zip(shown.all(), rows, confidences, strict=True):
        *texts, last = row.locator("th, td").all_text_contents()
        assert (texts, last.partition("%")[0]) == (cells, str(math.floor(100 * confidence)))
        assert row.locator("meter").evaluate("(bar) => bar.value") == pytest.approx(confidence, rel=1e-3, abs=0)


def test_a_model_with_fields_opens_on_them(visit, minicpm, tmp_path):
    fields = ["total", "2024", "<b>shop</b>"]  # A script's objects put a key that is a number first.
    with serving_task(minicpm, tmp_path, fields=fields) as (client, predict):
        visitor = visit(client.url)
        expect(visitor.box).to_be_hidden()
        zone = visitor.page.get_by_role("heading", name="Drop PDFs, images or videos here")
        assert transfer(zone, "drop", {"cut.png": png()[:99], "a.pdf": pdf(2)})
        expect(visitor.page.get_by_role("article", name="cut.png")).to_contain_text("It cannot be decoded")

        result, expected = (
            visitor.page.get_by_role("article", name="a.pdf"),
            predict({"type": "document", "document": pdf(2)}),
        )
        values = json.loads(expected.text)
        rows = [[name, values[name] or "Not found"] for name in fields]
        expect_table(result, rows, [expected.field_confidence[name] for name in fields])
        expect(result.get_by_role("img")).to_have_count(2)
        page, table = (part.bounding_box() for part in (result.get_by_role("img").first, result.get_by_role("table")))
        assert page["x"] + page["width"] < table["x"]
        assert table["y"] < page["y"] + page["height"]

        visitor.page.set_viewport_size(PHONE)
        assert not visitor.is_wider_than_the_window()
        visitor.page.get_by_role("tab", name="Chat").click()
        visitor.send("", {"a.pdf": pdf(2)})
        expect(visitor.texts("Conversation")).to_have_js_property("textContent", expected.text)
        visitor.page.get_by_role("tab", name="Chat").press("ArrowLeft")
        expect(result.get_by_role("table")).to_be_visible()


def test_a_model_with_choices_opens_on_them(visit, minicpm, tmp_path):
    with serving_task(minicpm, tmp_path, choices=["a", "b", "c"]) as (client, predict):
        visitor = visit(client.url)
        visitor.page.get_by_label("Question or text").fill("Which?")
        visitor.choose({"a.png": png()}, "Choose files")
        result, expected = (
            visitor.page.get_by_role("article", name="a.png"),
            predict({"type": "image", "image": png()}, "Which?"),
        )
        ranked = sorted(expected.probabilities, key=expected.probabilities.get, reverse=True)
        expect_table(result, [[name] for name in ranked], map(expected.probabilities.get, ranked))
        for offset, marked in ((1, [expected.text]), (-1, [])):
            threshold = max(0, round(100 * expected.probabilities[expected.text]) + offset)
            visitor.page.get_by_label("Mark for review below").fill(str(threshold))
            expect(result.get_by_role("row", name="Review").get_by_role("rowheader")).to_have_text(marked)

        visitor.page.get_by_role("tab", name="Chat").click()
        visitor.button("Options").click()
        visitor.page.get_by_label("Reply in the task's format").uncheck()
        visitor.page.get_by_label("Longest reply, in tokens").fill("6")
        visitor.send("Hello")
        free = text(client, "Hello", response_format={"type": "text"})
        expect(visitor.texts("Conversation")).to_have_js_property("textContent", free)
