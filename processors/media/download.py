"""Fetching a URL within the limits on size and time."""

import time
from collections.abc import Callable, Iterator
from http.client import HTTPException
from typing import Any
from urllib.parse import quote
from urllib.request import Request, urlopen

from ...utils.errors import InputError
from ..core.limits import enforce, how_to_raise, limits

BLOCK = 2**20
_LONGEST_WAIT = 10**6  # A socket takes no infinite timeout.


def download(url: str, open_url: Callable[..., Any] = urlopen) -> Iterator[bytes]:
    """The content of `url`, in pieces. Each MiB must arrive within the timeout, so a trickle ends too."""
    timeout = min(limits.download_timeout, _LONGEST_WAIT)
    try:
        # A browser shows spaces and accents unescaped, and that is what people copy.
        request = Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]|"), headers={"User-Agent": "polyvlm"})
        with open_url(request, timeout=timeout) as response:
            stated = getattr(response, "length", None) or 0
            enforce("file_bytes", stated, "the download has", "Save it and pass the path")
            received, deadline = 0, time.monotonic() + timeout
            while piece := response.read1(BLOCK):
                if time.monotonic() > deadline:
                    raise TimeoutError
                if (received + len(piece)) // BLOCK > received // BLOCK:
                    deadline = time.monotonic() + timeout
                received += len(piece)
                yield piece
    except InputError:
        raise
    except (OSError, HTTPException, ValueError) as error:
        if isinstance(getattr(error, "reason", error), TimeoutError):
            raise InputError(
                f"the download timed out after {timeout} s. Pass a local file, or {how_to_raise('download_timeout')}."
            ) from error
        raise InputError(f"the download failed ({error}). Check the address, or pass a local file.") from error
    if received < stated:
        raise InputError(f"the download broke off after {received:,} of {stated:,} bytes. Try again.")
