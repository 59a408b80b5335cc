"""The web page. Its questions go through the same checks and the same queue as the API's."""

import asyncio
from base64 import b64encode
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, TypedDict

import gradio as gr
from fastapi import FastAPI

from ..processors.media.kind import find_modality
from ..utils.errors import InputError
from .engine import Engine
from .examples import write_examples
from .job import as_refusal
from .request import ChatRequest
from .settings import BASE

_KEEP_UPLOADS = 3600  # Seconds.
# Gradio's button for sharing a file would upload it to the hub.
_CSS = """
.message span { white-space: pre-wrap }
.message img { max-height: 12rem !important; width: auto }
button[aria-label="Share"] { display: none !important }
"""
_PLURALS = {"image": "images or PDFs", "video": "videos", "audio": "audio"}


class _Question(TypedDict):
    """The value of Gradio's `MultimodalTextbox`."""

    text: str | None
    files: list[str]


@dataclass
class _Turn:
    text: str
    files: list[str]
    parts: list[dict[str, object]]  # As the API takes them, so they outlast the uploaded files.
    size: int
    replies: dict[str, str]  # By the model's name.


def mount_page(app: FastAPI, engine: Engine, folder: Path) -> None:
    """`folder` is Gradio's temporary one."""
    names = sorted(engine.processors, key=lambda name: name != BASE)
    labels = ["Base", "Tuned"] if len(names) > 1 else ["Conversation"]
    defaults, limit = engine.model.generation_config, engine.settings.max_tokens
    kinds = " or ".join(_PLURALS[modality] for modality in engine.modalities)
    hint = f"Ask, and drop {kinds} here"
    if prompt := engine.task.prompt or engine.task.prompt_prefix:
        hint = f"Drop {kinds} here. Without a question, the model is asked: {prompt}"
    with gr.Blocks(analytics_enabled=False, title="polyvlm", delete_cache=(_KEEP_UPLOADS // 6, _KEEP_UPLOADS)) as page:
        gr.HTML(f"<h2 style='overflow-wrap: anywhere'>{escape(engine.settings.name)}</h2>")
        turns = gr.State([])  # Gradio keeps a copy for each visitor.
        with gr.Row():
            chats = [
                gr.Chatbot(
                    label=label,
                    elem_id=label.lower(),
                    render_markdown=False,
                    latex_delimiters=[],
                    buttons=[],
                    allow_file_downloads=False,
                    height="60vh",
                    min_width=280,
                )
                for label in labels
            ]
        notice = gr.Textbox(label="That did not work", elem_id="notice", interactive=False, visible=False, lines=2)
        box = gr.MultimodalTextbox(placeholder=hint, show_label=False, file_count="multiple", elem_id="question")
        with gr.Row():
            stop, clear = gr.Button("Stop", min_width=100), gr.Button("New conversation", min_width=100)
        gr.Examples(write_examples(folder, engine.modalities), box, api_visibility="private")
        with gr.Accordion("System prompt and sampling", open=False):
            options = [
                gr.Textbox(engine.task.system, label="System prompt", lines=2),
                gr.Slider(
                    0, 2, (defaults.temperature or 1) if defaults.do_sample else 0, step=0.05, label="Temperature"
                ),
                gr.Slider(0, 1, defaults.top_p or 1, step=0.01, label="Top p"),
                gr.Slider(1, max(limit, 2), engine.default_max_tokens, step=1, label="Longest reply, in tokens"),
            ]

        async def answer(message: _Question, history: list[_Turn], *settings: Any) -> AsyncIterator[object]:
            before = list(history)
            try:
                history.append(await asyncio.to_thread(_read_turn, message, before, names, engine))
                yield *_shown(history, names), gr.update(visible=False), {"text": "", "files": []}
                async with aclosing(_replies(engine, history, *settings)) as changes:
                    async for _ in changes:
                        yield *_shown(history, names), gr.skip(), gr.skip()
            except Exception as error:
                history[:] = before
                text = str(as_refusal(error)).removeprefix(f"message {2 * len(before)}: ")
                yield (
                    *_shown(history, names),
                    gr.update(value=text[:1].upper() + text[1:], visible=True),
                    {"text": message["text"], "files": []},
                )

        def start_again() -> list[object]:
            return [[], *([] for _ in chats), gr.update(visible=False)]

        answering = box.submit(
            answer, [box, turns, *options], [*chats, notice, box], concurrency_limit=None, show_progress="minimal"
        )
        stop.click(None, cancels=answering)
        gr.on(
            [clear.click, *(chat.clear for chat in chats)],
            start_again,
            None,
            [turns, *chats, notice],
            cancels=answering,
        )
    for block in page.blocks.values():
        block.async_move_resource_to_block_cache = _uploads_only
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    off: dict[str, Any] = dict.fromkeys(("ssr_mode", "enable_monitoring", "mcp_server", "pwa", "run_history"), False)
    page.queue(max_size=engine.settings.max_queue + engine.settings.batch_size)
    gr.mount_gradio_app(
        app, page, "/", footer_links=[], theme=theme, css=_CSS, max_file_size=engine.settings.max_request_bytes, **off
    )


async def _uploads_only(url_or_file_path: str | Path) -> str:
    """Gradio has checked that a path is one of its own, but would download a URL that is sent for any input."""
    if not Path(url_or_file_path).is_absolute():
        raise gr.Error("Upload the file. This page fetches no addresses.")
    return str(url_or_file_path)


def _read_turn(message: _Question, before: Sequence[_Turn], names: Sequence[str], engine: Engine) -> _Turn:
    text, files = message["text"] or "", message["files"]
    if not text.strip() and not files:
        raise InputError("type a question, or drop a file.")
    size = len(text) + sum(Path(file).stat().st_size for file in files)
    engine.settings.check_size(size + sum(turn.size for turn in before))
    parts = [_part(Path(file), engine.modalities) for file in files]
    parts.append({"type": "text", "text": text})
    return _Turn(text, files, parts, size, dict.fromkeys(names, ""))


def _part(file: Path, modalities: Sequence[str]) -> dict[str, object]:
    content = file.read_bytes()
    kind = find_modality({"bytes": content, "path": file.name}, modalities)
    url = f"data:;base64,{b64encode(content).decode()}"
    if kind == "document":
        return {"type": "file", "file": {"file_data": url}}
    if kind == "audio":
        return {"type": "input_audio", "input_audio": {"data": url}}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


async def _replies(
    engine: Engine, history: list[_Turn], system: str, temperature: float, top_p: float, max_tokens: int
) -> AsyncGenerator[None, None]:
    """Write each model's reply into the last turn, and yield whenever that has grown. The tuned model goes first."""
    for name in engine.processors:
        messages: list[dict[str, object]] = [{"role": "system", "content": system}] if (system or "").strip() else []
        for turn in history:
            messages += [{"role": "user", "content": turn.parts}, {"role": "assistant", "content": turn.replies[name]}]
        sampling = {"temperature": temperature, "top_p": top_p, "max_tokens": max_tokens}
        with engine.admit() as job:
            await engine.start(job, ChatRequest.parse({"model": name, "messages": messages[:-1], **sampling}))
            async for piece in job.pieces():
                history[-1].replies[name] += piece
                yield
        if job.request.finish_reason == "length":
            gr.Info(f"A reply was cut off after {max_tokens:,} tokens. The sampling options can raise that limit.")


def _shown(history: Sequence[_Turn], names: Sequence[str]) -> list[list[dict[str, object]]]:
    """Gradio takes a message for HTML, also where it renders no Markdown."""

    def messages(turn: _Turn, name: str) -> list[dict[str, object]]:
        files = [{"path": file} if Path(file).is_file() else escape(Path(file).name) for file in turn.files]
        question: dict[str, object] = {"role": "user", "content": [*files, *([escape(turn.text)] if turn.text else [])]}
        return [question, {"role": "assistant", "content": escape(turn.replies[name]) or "\u2026"}]

    return [[message for turn in history for message in messages(turn, name)] for name in names]
