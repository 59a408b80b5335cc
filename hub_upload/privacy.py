"""Keeping local paths, access tokens and the credentials of URLs out of what is published."""

import re
from pathlib import Path, PureWindowsPath
from typing import Any

from ..processors.media.download import hide_credentials

_ACCESS_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_SECRET_KEY = re.compile(r"token|(hub|hf|auth|use_auth|access|api|push_to_hub)_(token|key)")
_PATH_KEY = re.compile(r".*_(path|file|dir|folder)")
# A POSIX path needs two parts, so that a word such as "/think" is not taken for one.
_ABSOLUTE_PATH = re.compile(r"(file://)?(/[^/\s<>]+/|~[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w)[^\n]+")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_VOCABULARY_KEY = re.compile(r"added_tokens_decoder|chat_template|\w*special_tokens")


def is_hub_id(name: object) -> bool:
    """Whether `name` has the form of a hub id, and is not a file or folder on this machine."""
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def scrub(value: object, key: str = "") -> Any:
    """The JSON `value` with every key kept, local paths emptied and secrets removed."""
    if _VOCABULARY_KEY.fullmatch(key):
        return value
    if isinstance(value, dict):
        return {name: scrub(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [scrub(inner, key) for inner in value]
    if not isinstance(value, str):
        return value
    if key.endswith("name_or_path"):
        return value if is_hub_id(value) else ""
    is_path = _ABSOLUTE_PATH.fullmatch(value) or (_PATH_KEY.fullmatch(key) and re.search(r"[/\\]", value))
    return None if is_path or _SECRET_KEY.fullmatch(key) else without_secrets(value)


def without_secrets(text: str) -> str:
    return _ACCESS_TOKEN.sub("", hide_credentials(text))


def file_name(location: str) -> str:
    """The last part of a path or URL. It tells readers something, and the rest is private."""
    return PureWindowsPath(without_secrets(location).removesuffix("?...")).name
