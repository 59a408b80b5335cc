"""The JSON files of a repository, and keeping local paths and access tokens out of what is published."""

import json
import re
from pathlib import Path
from typing import Any

from ..utils.errors import InputError

_ACCESS_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_SECRET_KEY = re.compile(r"token|(hub|hf|auth|use_auth|access|api|push_to_hub)_(token|key)")
_PLACE_KEY = re.compile(r".*_(path|file|dir|folder)")
# With two steps, so that a word such as "/think" is none.
_ABSOLUTE_PATH = re.compile(r"(file://)?(/[^/\s<>]+/|~[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w)[^\n]+")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_VOCABULARY_KEY = re.compile(r"added_tokens_decoder|chat_template|\w*special_tokens")


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in `path`, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Get a complete copy.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no JSON object. Get a complete copy.")
    return content


def write_object(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def is_hub_id(name: object) -> bool:
    """Whether `name` has the form of a hub id, and is nothing on this machine."""
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def scrub(value: object, key: str = "") -> Any:
    """`value` with every key kept, and with local paths and access tokens emptied."""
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
    is_path = _ABSOLUTE_PATH.fullmatch(value) or (_PLACE_KEY.fullmatch(key) and re.search(r"[/\\]", value))
    return None if is_path or _SECRET_KEY.fullmatch(key) else without_tokens(value)


def without_tokens(text: str) -> str:
    return _ACCESS_TOKEN.sub("", text)
