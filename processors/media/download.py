"""Fetching a URL within the limits on size and time."""

import re
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from http.client import HTTPException, InvalidURL
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit
from urllib.request import Request, urlopen

from ...utils.errors import InputError
from ..core.limits import enforce, how_to_raise, limits

BLOCK = 2**20
_LONGEST_WAIT = 10**6  # A socket takes no infinite timeout.
# A password that was not escaped may hold a slash. What follows the colon is then not a port.
_USER = re.compile(r"(?<=://)(?:[^\s/?#]{0,2048}|[^\s/:\[]{0,256}:(?!\d*[/?#])\S{0,2048}?)@")
_QUERY = re.compile(r"(://[^?#\n]*)([?#][^\s'\"<>]+)?")


def hide_credentials(text: str) -> str:
    """`text` without the user, the password, the query and the fragment of any URL in it.

    The whole query goes, since a token can have any name.
    """
    return _QUERY.sub(lambda url: url[1] + ("?..." if url[2] else ""), _USER.sub("", text))


def download(url: str, open_url: Callable[..., Any] = urlopen) -> Iterator[bytes]:
    """The content of `url`, in pieces. Each MiB must arrive within the timeout, so a trickle ends too."""
    timeout = min(limits.download_timeout, _LONGEST_WAIT)
    try:
        with open_url(_request(url), timeout=timeout) as response:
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
    except InvalidURL:  # Its message can quote a password.
        raise InputError("the URL is not valid. Check it, and percent-encode any password in it.") from None
    except (OSError, HTTPException, ValueError) as error:
        if isinstance(getattr(error, "reason", error), TimeoutError):
            raise InputError(
                f"the download timed out after {timeout} s. Pass a local file, or {how_to_raise('download_timeout')}."
            ) from error
        cause = hide_credentials(str(error))
        raise InputError(f"the download failed ({cause}). Check the address, or pass a local file.") from None
    if received < stated:
        raise InputError(f"the download broke off after {received:,} of {stated:,} bytes. Try again.")


def _request(url: str) -> Request:
    # A browser shows spaces and accents unescaped, and that is what people copy.
    parts = urlsplit(quote(url, safe="%/:=&?~#+!$,;'@()*[]|"))
    login, _, host = parts.netloc.rpartition("@")
    request = Request(url=parts._replace(netloc=host).geturl(), headers={"User-Agent": "polyvlm"})
    if login:  # urllib would take it for a part of the host's name. A redirect does not get it.
        token = b64encode(unquote_to_bytes(login if ":" in login else f"{login}:")).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    return request
