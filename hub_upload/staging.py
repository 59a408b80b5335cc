"""Writing an export beside OUT and moving it there at the end, in the place of an earlier export and nothing else."""

import errno
import os
import shutil
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..loading.run_record import RECORD
from ..utils.checkpoint_files import flush
from ..utils.errors import InputError, writing
from .manifest import MANIFEST, Manifest, checksum
from .model_files import CARD, CONFIG, EDITABLE, LOADED, find_files, matching

REPEAT = "the same command then starts again"


def require_free(out: Path, overwrite: bool, inputs: Iterable[Path] = (), files: Iterable[str] = ()) -> None:
    """Refuse an `out` that holds one of the `inputs`, or anything that an export with `files` may not replace."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} exists and is not a folder. Choose another OUT.")
    if os.path.ismount(out):
        raise InputError(f"{out} is a mount point, into which files cannot be moved. Choose a folder inside it.")
    if not out.exists() or not any(out.iterdir()):
        return
    for path in inputs:
        if _holds(out, path):
            raise InputError(f"{out} is or holds {path}, which an export must not replace. Choose another OUT.")
    earlier = Manifest.find(out)
    names = [RECORD, *files, *find_files(out, LOADED), *([] if earlier else [CARD])]
    _require_written_by_export(out, names, earlier or Manifest())
    if not overwrite:
        raise InputError(
            f"{out} exists and is not empty. Choose another OUT, or pass `--overwrite`, which replaces an earlier "
            "export's files and keeps all others."
        )


def require_room(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"the export needs {size / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free")


def _holds(folder: Path, path: Path) -> bool:
    """This compares files and not names, since many file systems ignore case."""
    if not os.path.exists(path):
        return False
    return any(map(folder.samefile, {*path.resolve().parents, *path.absolute().parents, path}))


def _require_written_by_export(out: Path, names: Iterable[str], earlier: Manifest) -> None:
    for name in sorted(names):
        is_in_linked_folder = (out / name).parent.resolve() != (out / name).parent
        if is_in_linked_folder or (name not in earlier.files and os.path.lexists(out / name)):
            raise InputError(
                f"{out} holds {name}, which no export wrote and `--overwrite` does not replace. Choose another OUT, "
                "or move that file away."
            )


@contextmanager
def staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder whose files go to `out` if the block ends without an error. The block must write a manifest.

    It lies in a hidden folder beside `out`. If an export is killed, the next one to the same `out` clears that.
    """
    work = out.with_name(f".{out.name}.export")
    draft, replaced = work / "draft", work / "old"
    with writing(out, REPEAT):
        work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"another export is writing {out}. Wait for it, or choose another OUT.") from None

    def clear() -> None:
        for folder in (draft, replaced):
            shutil.rmtree(folder, ignore_errors=True)

    try:
        clear()
        draft.mkdir()
        yield draft
        require_free(out, overwrite)
        with writing(out, REPEAT):
            flush(*filter(Path.is_file, draft.rglob("*")))
            if out.exists():
                _replace_files(out, draft, replaced)
            else:
                draft.rename(out)
    finally:
        clear()
        lock.release()
        shutil.rmtree(work, ignore_errors=True)


def _replace_files(out: Path, draft: Path, replaced: Path) -> None:
    """Move the earlier export's files from `out` to `replaced`, and those of `draft` to `out`. An error undoes it."""
    found = Manifest.find(out)
    earlier, new_files = found or Manifest(), set(Manifest.read(draft / MANIFEST).files)
    editable = matching({*earlier.files, *new_files}, EDITABLE) if found else set()
    edited = {name for name in editable if earlier.is_edited(out, name)}
    _require_written_by_export(out, {*earlier.files, *new_files} - edited, earlier)
    old_files = {name for name in {*earlier.files} - edited if (out / name).is_file() or (out / name).is_symlink()}
    moves = [(out / name, replaced / name) for name in reversed(_in_moving_order(old_files))]
    moves += [(draft / name, out / name) for name in _in_moving_order(new_files - edited)]
    for name in sorted(edited & new_files):
        if checksum(out / name) != checksum(draft / name):
            warnings.warn(
                f"{out / name} is kept, since it may have been edited. If it describes the earlier model, delete it "
                "and export again.",
                stacklevel=2,
            )
    with ExitStack() as undo:
        for start, end in moves:
            end.parent.mkdir(parents=True, exist_ok=True)
            start.rename(end)  # On Windows this fails if a program has the file open.
            undo.callback(end.rename, start)
        undo.pop_all()


def _in_moving_order(names: Collection[str]) -> list[str]:
    """The manifest first and the config last. After a kill, no mixture loads, and `--overwrite` knows every file."""
    return sorted(names, key=lambda name: (name != MANIFEST, name == CONFIG, name))
