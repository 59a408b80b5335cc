"""Showing an error as one line."""

import os
import sys

from ..utils.errors import printable


def report(error: Exception) -> None:
    """Print `error`, or raise it again for a traceback if `POLYVLM_DEBUG` is set."""
    if os.environ.get("POLYVLM_DEBUG"):
        raise error
    message = error.format_message() if hasattr(error, "format_message") else str(error)
    if not message or not (isinstance(error, ValueError | OSError) or hasattr(error, "format_message")):
        message = f"{type(error).__name__}: {message} (set POLYVLM_DEBUG=1 for a traceback)"
    print("error:", *printable(message).split(), file=sys.stderr)
