"""`polyvlm chat`: one streamed answer, or a conversation."""

import contextlib
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from .._chat import Chat
from ..configs.errors import InputError
from ..processors.media.audio import load_audio
from ..processors.media.image import load_image
from ..processors.media.kind import find_kind
from ..processors.media.video import load_video
from .faults import report
from .loading import load_processor

HELP = "/add FILE... attaches files to your next message, /reset starts again, /quit leaves."


def run_chat(
    name: str,
    files: Sequence[str],
    prompt: str | None,
    options: dict[str, Any],
    load_model: Callable[[str], Any],
    settings: dict[str, Any],
) -> None:
    processor = load_processor(name)
    attached = _attach(files, processor)  # Before the weights, which may take minutes.
    chat = Chat(load_model(name), processor, **options)
    if prompt is None:
        _converse(chat, processor, attached, settings)
    else:
        _answer(chat, attached, prompt, settings)


def _attach(files: Sequence[str], processor: Any) -> list[dict[str, Any]]:
    parts = [_part(file, processor._markers) for file in files]
    if parts:
        processor._parse([{"role": "user", "content": parts}])
    return parts


def _part(file: str, modalities: Collection[str]) -> dict[str, Any]:
    """The message part for a file, whose content decides whether it is a picture, a video or a sound."""
    kind = find_kind(file)
    if kind == "animation":
        kind = "video" if "video" in modalities else "image"
    if kind == "image":
        return {"type": "image", "image": load_image(file)}
    # These fail now, and not in the middle of a conversation.
    load_audio(file) if kind == "audio" else load_video(file, num_frames=1)
    sound = {"use_audio_in_video": True} if kind == "video" and "audio" in modalities else {}
    return {"type": kind, "path": file, **sound}


def _answer(chat: Chat, attached: list[dict[str, Any]], text: str, settings: dict[str, Any]) -> None:
    with contextlib.closing(chat.stream([*attached, {"type": "text", "text": text}], **settings)) as pieces:
        for piece in pieces:
            print(piece, end="", flush=True)
    print()


def _converse(chat: Chat, processor: Any, attached: list[dict[str, Any]], settings: dict[str, Any]) -> None:
    """At a terminal, a fault is shown and the conversation goes on. From a pipe, it ends the command."""
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing)
        print(HELP)
    while True:
        try:
            line = input("> " if at_terminal else "").strip()
        except EOFError:
            return
        command, _, rest = line.partition(" ")
        try:
            if command in ("/quit", "/exit"):
                return
            if command == "/add":
                attached += _attach(_file_names(rest), processor)
                print(f"{len(attached)} file(s) will go with your next message.", file=sys.stderr)
            elif command == "/reset":
                chat.reset()
                attached = []
            elif command == "/help":
                print(HELP)
            elif command.startswith("/") and command[1:].isalpha():
                raise InputError(f"there is no command {command}. {HELP}")
            elif line:
                _answer(chat, attached, line, settings)
                attached = []
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            print("\n(stopped; that turn is forgotten)")
        except InputError as error:
            if not at_terminal:
                raise
            report(error)


def _file_names(text: str) -> list[str]:
    if Path(text).expanduser().is_file():  # One name, which may hold spaces or backslashes.
        return [text]
    try:
        names = shlex.split(text)
    except ValueError:
        names = []
    if not names:
        raise InputError("/add needs the names of files. Put quotes around a name with spaces.")
    return names
