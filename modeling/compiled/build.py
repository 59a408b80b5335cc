"""Compiling `step.cpp` for this machine's CPU, once."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

SOURCES = (Path(__file__).with_name("step.cpp"), Path(__file__).with_name("matmul.h"))
FLAGS = ("-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-fPIC")


class Unavailable(Exception):
    """Why the compiled step cannot run."""


def compiler() -> tuple[str, ...]:
    """The one that torch takes too."""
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


def kernel() -> Any:
    return library(compiler(), FLAGS).decode_step


@cache
def library(command: tuple[str, ...], flags: tuple[str, ...]) -> ctypes.CDLL:
    """The compiler's macros name its version and the CPU's features, so machines can share the folder."""
    macros = sorted(run_compiler(command, *flags, "-dM", "-E", "-x", "c++", "-").splitlines())
    key = hashlib.sha256(b"".join([*macros, *map(str.encode, flags), *(path.read_bytes() for path in SOURCES)]))
    try:
        path = cached_assets_path("polyvlm", "compiled") / f"step-{key.hexdigest()[:16]}.so"
        if not path.exists():
            print("Compiling the decoder for this CPU. It takes under a minute, and only once.", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                run_compiler(command, *flags, "-shared", SOURCES[0], "-o", draft := Path(folder, path.name))
                draft.replace(path)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"the compiled code cannot be kept ({error}). Name a folder in HF_ASSETS_CACHE") from error
