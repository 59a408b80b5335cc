"""Writing the files of a command that may be killed, or be started twice."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .checkpoint_files import flush
from .errors import InputError, writing

RESUMES = "the same command then resumes"


def write_json(path: Path, content: object) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` at once."""
    draft = path.with_name(f".{path.name}.draft")
    with writing(path, RESUMES):
        draft.unlink(missing_ok=True)  # If it is a link, writing would change the file that it leads to.
        yield draft
        flush(draft)
        draft.replace(path)


@contextmanager
def locked(lock_file: Path, out: Path) -> Iterator[None]:
    """Keep other commands from writing to `out`."""
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"another run is writing to {out}. Stop it, or choose another `--out`.") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            lock_file.unlink(missing_ok=True)
