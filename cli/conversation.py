"""The work of `polyvlm chat`: attaching files, streaming an answer, and reading turns."""

import contextlib
import mimetypes
import os
import shlex
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ..configs.base import TOKEN_TYPES
from ..inference.chat import Chat
from ..processors.core.processor import MultimodalProcessor
from ..processors.media.audio import load_audio
from ..processors.media.image import load_image
from ..processors.media.kind import find_modality
from ..processors.media.sources import describe, open_source
from ..processors.media.video import load_video
from ..utils.errors import InputError, located, printable
from .errors import report

HELP = "/add FILE... attaches files to your next message, /reset starts again, /quit leaves."


def names_media(argument: str) -> bool:
    """Whether the first argument is a file, an address, or a missing file with a name like `cat.jpg`."""
    if os.path.exists(path := os.path.expanduser(argument)):
        return not os.path.isdir(path)
    kind = mimetypes.guess_type(argument)[0] or ""
    return "://" in argument or kind.partition("/")[0] in TOKEN_TYPES


def attach(files: Sequence[str], processor: MultimodalProcessor) -> list[dict[str, Any]]:
    parts = [_part(file, processor.markers) for file in files]
    if parts:
        processor.parse([{"role": "user", "content": parts}])
    return parts


def _part(file: str, modalities: Collection[str]) -> dict[str, Any]:
    """The message part for a file, whose content decides whether it is an image, a video or an audio clip."""
    source: object = file
    if os.path.exists(file) and not os.path.isfile(file):  # A pipe gives its content once.
        with located(describe(file)), open_source(file) as piped:
            source = {"bytes": piped.read(), "path": file}
    kind = find_modality(source, modalities)
    if kind == "image":
        return {"type": "image", "image": load_image(source)}
    # These fail now, and not in the middle of a conversation.
    load_audio(source) if kind == "audio" else load_video(source, num_frames=1)
    audio = {"use_audio_in_video": True} if kind == "video" and "audio" in modalities else {}
    return {"type": kind, kind: source, **audio}


def answer(chat: Chat, attached: list[dict[str, Any]], text: str, settings: dict[str, Any]) -> None:
    with contextlib.closing(chat.stream([*attached, {"type": "text", "text": text}], **settings)) as pieces:
        for piece in pieces:
            print(printable(piece.replace("\r", "")) if sys.stdout.isatty() else piece, end="", flush=True)
    print()


def converse(
    chat: Chat, processor: MultimodalProcessor, attached: list[dict[str, Any]], settings: dict[str, Any]
) -> None:
    """At a terminal, an error is shown and the conversation goes on. From a pipe, it ends the command."""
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
        command, _, argument = line.partition(" ")
        try:
            if command in ("/quit", "/exit"):
                return
            if command == "/add":
                attached += attach(_file_names(argument), processor)
                print(f"{len(attached)} file(s) will go with your next message.", file=sys.stderr)
            elif command == "/reset":
                chat.reset()
                attached = []
            elif command == "/help":
                print(HELP)
            elif command.startswith("/") and command[1:].isalpha():
                raise InputError(f"there is no command {command}. {HELP}")
            elif line:
                answer(chat, attached, line, settings)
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
