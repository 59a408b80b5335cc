"""The work of `polyvlm chat`: attaching files, streaming an answer, and reading turns."""

import contextlib
import mimetypes
import os
import shlex
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..configs.base import TOKEN_TYPES
from ..inference.chat import Chat
from ..processors.core.options import tiling_names
from ..processors.core.processor import MultimodalProcessor
from ..processors.media.audio import load_audio
from ..processors.media.document import parse_pages
from ..processors.media.image import load_image
from ..processors.media.kind import find_modality
from ..processors.media.sources import describe, open_source
from ..processors.media.video import load_video
from ..utils.errors import InputError, located, printable
from .errors import report

Part = dict[str, object]
HELP = "/add FILE... attaches files to your next message, /reset starts again, /quit leaves."
_SLOW_TOKENS = 512  # Even the smallest models take a CPU several seconds for this many placeholders.


def names_media(argument: str) -> bool:
    """Whether the first argument is a file, an address, or a missing file with a name like `cat.jpg`."""
    if os.path.exists(path := os.path.expanduser(argument)):
        return not os.path.isdir(path)
    kind = mimetypes.guess_type(argument)[0] or ""
    return "://" in argument or kind.partition("/")[0] in TOKEN_TYPES or kind == "application/pdf"


def attach(files: Sequence[str], processor: MultimodalProcessor, pages: str | None) -> list[Part]:
    """The message parts for `files`. A bad file fails now, and not in the middle of a conversation."""
    parse_pages(pages)
    parts = [_part(file, processor.markers, pages) for file in files]
    if parts:
        processor.parse([{"role": "user", "content": parts}])
    return parts


def _part(file: str, modalities: Collection[str], pages: str | None) -> Part:
    """The file's content decides whether it is an image, a document, a video or an audio clip."""
    source: object = file
    if os.path.exists(file) and not os.path.isfile(file):  # A pipe gives its content once.
        with located(describe(file)), open_source(file) as piped:
            source = {"bytes": piped.read(), "path": file}
    kind = find_modality(source, modalities)
    if kind == "image":
        return {"type": "image", "image": load_image(source)}
    if kind == "audio":
        load_audio(source)
    elif kind == "video":
        load_video(source, num_frames=1)
    return {"type": kind, kind: source} | ({"pages": pages} if kind == "document" else {})


def advice_for_slow_images(parts: Sequence[Part], processor: MultimodalProcessor) -> str | None:
    """A line that names `--image-tokens`, if that would shorten a long wait and the task has not chosen a tiling."""
    images = [part for part in parts if part["type"] in ("image", "document")]
    if not images or "image_tokens" in (options := processor.image_options()) or tiling_names(options):
        return None
    items = processor.encode_conversation([{"role": "user", "content": images}]).items
    tokens = [sum(span.length for span in item.spans) for item in items]
    if sum(tokens) <= _SLOW_TOKENS or max(tokens) < 2 * (least := processor.least_image_tokens(options)):
        return None
    subject = "This image takes" if len(tokens) == 1 else f"These {len(tokens)} images take"
    return (
        f"{subject} {sum(tokens):,} tokens, which is slow on a CPU. For a quicker answer from less detail, pass "
        f"`--image-tokens {max(least, max(tokens) * 2 // 5)}`, or as few as {least}."
    )


@dataclass
class Conversation:
    chat: Chat
    processor: MultimodalProcessor
    generate_kwargs: dict[str, Any]  # Keywords of `Chat.stream`.
    attached: list[Part]  # The files that go with the next message.
    pages: str | None
    on_cpu: bool = False

    def answer(self, text: str) -> None:
        if self.on_cpu and (advice := advice_for_slow_images(self.attached, self.processor)):
            print(advice, file=sys.stderr)
        content: list[Part] = [*self.attached, {"type": "text", "text": text}]
        with contextlib.closing(self.chat.stream(content, **self.generate_kwargs)) as pieces:
            for piece in pieces:
                print(printable(piece.replace("\r", "")) if sys.stdout.isatty() else piece, end="", flush=True)
        print()
        self.attached = []

    def read_turns(self) -> None:
        """At a terminal, an error is shown and the conversation goes on. From a pipe, it ends the command."""
        at_terminal = sys.stdin.isatty()
        if at_terminal:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (gives `input` line editing)
            print(HELP, "An empty line sends the files with the task's prompt." * self._has_prompt)
        while True:
            try:
                line = input("> " if at_terminal else "").strip()
            except EOFError:
                return None if at_terminal else self._take_turn("")
            if line.partition(" ")[0] in ("/quit", "/exit"):
                return
            try:
                self._take_turn(line)
            except KeyboardInterrupt:
                if not at_terminal:
                    raise
                print("\n(stopped; that turn is forgotten)")
            except InputError as error:
                if not at_terminal:
                    raise
                report(error)

    @property
    def _has_prompt(self) -> bool:
        return bool(self.processor.task.prompt or self.processor.task.prompt_prefix)

    def _take_turn(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command == "/add":
            self.attached += attach(_file_names(argument), self.processor, self.pages)
            print(f"{len(self.attached)} file(s) will go with your next message.", file=sys.stderr)
        elif command == "/reset":
            self.chat.reset()
            self.attached = []
        elif command == "/help":
            print(HELP)
        elif command.startswith("/") and command[1:].isalpha():
            raise InputError(f"there is no command {command}. {HELP}")
        elif line or (self.attached and self._has_prompt):
            self.answer(line)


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
