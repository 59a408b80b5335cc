"""Reading and writing the JSON files of a model's folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..utils.errors import InputError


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


def without_auto_maps(content: dict[str, Any]) -> dict[str, Any]:
    """`content` without references to the authors' code, for an export that does not hold it."""
    kept = {key: value for key, value in content.items() if key != "auto_map"}
    return {key: without_auto_maps(value) if isinstance(value, dict) else value for key, value in kept.items()}


def write_object(path: Path, content: Mapping[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8", newline="\n")
