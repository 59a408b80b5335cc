"""The files of a checkpoint: reading those beside the weights, from a folder or the hub, and flushing new ones."""

import json
import os
import posixpath
from collections.abc import Collection, Mapping
from os import PathLike
from typing import Any

from huggingface_hub import get_cached_repo_tree, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError, RemoteEntryNotFoundError
from transformers.utils import cached_file

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def without_nones(entries: Mapping[str, object]) -> dict[str, Any]:
    """Drop the keys whose value is None: options that are not set, and keys that `datasets` has filled in."""
    return {key: value for key, value in entries.items() if value is not None}


def hub_options(options: Mapping[str, object]) -> dict[str, Any]:
    """Those arguments of a `from_pretrained` call that say where its files are."""
    return {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}


def read_json(checkpoint: str | PathLike[str], name: str, options: Mapping[str, object]) -> dict[str, Any]:
    """The content of the checkpoint's file `name`, or an empty dict if it is known to have no such file."""
    # With this private flag, transformers gives None for an absent file, but also if the hub does not answer.
    path = cached_file(checkpoint, name, _raise_exceptions_for_missing_entries=False, **hub_options(options))
    if path is None:
        if not os.path.isdir(checkpoint):
            _require_absent(str(checkpoint), name, hub_options(options))
        return {}
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def read_optional_json(checkpoint: str | PathLike[str], name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """As `read_json`, for a file that few repositories have. A cache that does not know of it suffices offline."""
    try:
        return read_json(checkpoint, name, options)
    except ConnectionError:
        if name in listed_files(str(checkpoint), options.get("cache_dir"), options.get("revision")):
            raise
        return {}


def _require_absent(repo: str, name: str, options: dict[str, Any]) -> None:
    path, where = (
        posixpath.join(options.get("subfolder", ""), name),
        (options.get("cache_dir"), options.get("revision")),
    )
    listed = listed_files(repo, *where)
    if try_to_load_from_cache(repo, path, *where) is not None or (listed and path not in listed):
        return
    try:
        hf_hub_download(repo, name, **{key: value for key, value in options.items() if key != "proxies"})
    except RemoteEntryNotFoundError:
        return
    except OSError:
        pass
    raise ConnectionError(
        f"{repo!r} is no folder, the hub cannot be reached, and its {name} is not in the cache. Check the connection "
        f"and HF_HUB_OFFLINE, or run `hf download {repo}` where the hub can be reached."
    )


def listed_files(repo: str, cache_dir: str | None = None, revision: str | None = None) -> list[str]:
    """The files of a repository, if a download has left their list in the cache."""
    try:
        return [file.path for file in get_cached_repo_tree(repo, cache_dir=cache_dir, revision=revision)]
    except CachedRepoTreeNotFoundError:
        return []


def read_token_ids(
    checkpoint: str | PathLike[str], tokens: Collection[str], options: Mapping[str, object]
) -> dict[str, int]:
    """The ids of those `tokens` that the checkpoint's tokenizer has as added tokens."""
    listed = read_json(checkpoint, "tokenizer_config.json", options).get("added_tokens_decoder", {})
    ids = {entry["content"]: int(index) for index, entry in listed.items()}
    if any(token not in ids for token in tokens):
        added = read_json(checkpoint, "tokenizer.json", options).get("added_tokens", [])
        ids |= {entry["content"]: entry["id"] for entry in added}
    return {token: ids[token] for token in tokens if token in ids}


def flush(*paths: str | PathLike[str]) -> None:
    """Wait until the files are on the disk. Some file systems report a full disk only now."""
    for path in paths:
        with open(path, "rb+") as file:
            os.fsync(file.fileno())
