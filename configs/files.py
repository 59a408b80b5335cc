"""Reading the side files of a checkpoint, from a folder or the hub."""

import json
from collections.abc import Collection, Mapping
from os import PathLike
from typing import Any

from transformers.utils import cached_file

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those arguments of a `from_pretrained` call that say where its files are."""
    return {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}


def read_json(checkpoint: str | PathLike[str], name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The content of the checkpoint's file `name`, or an empty dict if it has no such file."""
    # The private flag is the only way to tell an absent file from a failed download.
    path = cached_file(checkpoint, name, _raise_exceptions_for_missing_entries=False, **hub_options(options))
    if path is None:
        return {}
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def read_token_ids(
    checkpoint: str | PathLike[str], tokens: Collection[str], options: Mapping[str, Any]
) -> dict[str, int]:
    """The ids of those `tokens` that the checkpoint's tokenizer has as added tokens."""
    listed = read_json(checkpoint, "tokenizer_config.json", options).get("added_tokens_decoder", {})
    ids = {entry["content"]: int(index) for index, entry in listed.items()}
    if any(token not in ids for token in tokens):
        added = read_json(checkpoint, "tokenizer.json", options).get("added_tokens", [])
        ids |= {entry["content"]: entry["id"] for entry in added}
    return {token: ids[token] for token in tokens if token in ids}
