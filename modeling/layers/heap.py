"""Handing the free pages of glibc's heap back to the system."""

import ctypes
import platform
from functools import cache


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    if glibc := _glibc():
        glibc.malloc_trim(ctypes.c_size_t(0))
