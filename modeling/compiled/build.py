"""Compiling `step.cpp` for this machine's CPU, once."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from huggingface_hub import cached_assets_path

SOURCES = (Path(__file__).with_name("step.cpp"), Path(__file__).with_name("matmul.h"))
FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC")


class Unavailable(Exception):
    """Why the compiled step cannot run."""


def compiler() -> tuple[str, ...]:
    """The command of the C++ compiler. `torch.compile` chooses the same one."""
    return tuple(shlex.split(os.environ.get("CXX") or "g++"))


def run_compiler(command: tuple[str, ...], *arguments: str | Path) -> bytes:
    try:
        done = subprocess.run([*command, *arguments], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError:
        raise Unavailable(f"there is no C++ compiler `{command[0]}`. Install g++, or name one in CXX") from None
    if done.returncode:
        errors = (line for line in done.stderr.decode(errors="replace").splitlines() if "error" in line)
        raise Unavailable(f"`{command[0]}` fails ({next(errors, 'without a message')}). Name another compiler in CXX")
    return done.stdout


def kernel() -> Callable[..., object]:
    return library(compiler(), FLAGS).decode_step


@cache
def library(command: tuple[str, ...], flags: tuple[str, ...]) -> ctypes.CDLL:
    """Load the compiled code from the cache, and build it first if no intact file is there.

    A file is named `step-KEY-CHECKSUM.so`. The key covers the sources, the compiler's version and the CPU's features,
    so machines can share the folder. The checksum covers the file, since loading a truncated one kills the process.
    """
    macros = sorted(run_compiler(command, *flags, "-dM", "-E", "-x", "c++", "-").splitlines())
    key = _digest(b"".join([*macros, *map(str.encode, flags), *(path.read_bytes() for path in SOURCES)]))
    try:
        folder = cached_assets_path("polyvlm", "compiled")
        path = next(filter(_is_intact, folder.glob(f"step-{key}-*.so")), None)
        if path is None:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                print("Compiling the decoder for this CPU. It takes under a minute, and only once.", file=sys.stderr)
                run_compiler(command, *flags, "-shared", SOURCES[0], "-o", draft := Path(scratch, "step.so"))
                path = draft.replace(folder / f"step-{key}-{_digest(draft.read_bytes())}.so")
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"the compiled code cannot be kept ({error}). Name a folder in HF_ASSETS_CACHE") from error


def _is_intact(path: Path) -> bool:
    return path.is_file() and path.stem.endswith(_digest(path.read_bytes()))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
