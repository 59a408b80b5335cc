"""A folder that appears whole or not at all."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..utils.checkpoint_files import flush
from ..utils.errors import InputError, writing

REPEAT = "the same command then starts again"


def require_free(out: Path, overwrite: bool, kept: Iterable[Path] = ()) -> None:
    """Refuse an `out` whose replacement would lose something unasked, or would lose one of the folders `kept`."""
    for folder in (*kept, Path.cwd()):
        if folder.resolve().is_relative_to(out):
            raise InputError(f"{out} is or holds {folder}, which an export must not replace. Choose another OUT.")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} exists and is not a folder. Choose another OUT.")
    if out.is_mount():
        raise InputError(f"{out} is a mount point, which cannot be replaced. Choose a folder inside it.")
    if out.exists() and not overwrite and any(out.iterdir()):
        raise InputError(f"{out} exists and is not empty. Choose another OUT, or pass `--overwrite` to replace it.")


@contextmanager
def staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder that becomes `out` if the block ends well. It lies in a hidden one beside `out`.

    What a killed export left there is cleared by the next one to the same `out`.
    """
    work = out.with_name(f".{out.name}.export")
    draft, old = work / "draft", work / "old"
    work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"another export is writing {out}. Wait for it, or choose another OUT.") from None

    def clear() -> None:
        if old.exists() and not out.exists():  # Stopped between the two renamings.
            old.rename(out)
        for folder in (draft, old):
            shutil.rmtree(folder, ignore_errors=True)

    try:
        clear()
        require_free(out, overwrite)
        draft.mkdir()
        yield draft
        with writing(out, REPEAT):
            flush(*filter(Path.is_file, draft.rglob("*")))
        require_free(out, overwrite)
        if out.exists():
            out.rename(old)
        draft.rename(out)
    finally:
        clear()
        lock.release()
        shutil.rmtree(work, ignore_errors=True)
