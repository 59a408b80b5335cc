"""Telling whether a model is still the one that it was. Training or editing replaces files under the same name."""

import hashlib
from pathlib import Path

from transformers.utils import cached_file

from .load import absolute, base_of

# The files besides the safetensors weights and the task that decide a reply.
_SETTINGS = (
    *("config.json", "adapter_config.json", "generation_config.json", "*processor_config.json"),
    *("chat_template.*", "additional_chat_templates/*"),
    *("tokenizer*.json", "tokenizer*.model", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
)
_PICKLED_WEIGHTS = ("pytorch_model*.bin", "adapter_model.bin")


def weights_identity(model: str) -> list[object]:
    """The names of the model and of its base, and the size and time of their weights in local folders."""
    files = _files(model, ("*.safetensors",))
    return [*map(absolute, _with_base(model)), *((file.stat().st_size, file.stat().st_mtime_ns) for file in files)]


def config_checksum(model: str) -> str:
    """A hash of the configs, the chat template and the tokenizer. For a model on the hub, it covers the commit."""
    digest = hashlib.sha256()
    for file in _files(model, _SETTINGS):
        digest.update(file.name.encode() + file.read_bytes())
    for file in _files(model, _PICKLED_WEIGHTS):
        digest.update(f"{file.stat().st_size} {file.stat().st_mtime_ns}".encode())
    for name in (name for name in _with_base(model) if not Path(name).is_dir()):
        config = cached_file(name, "adapter_config.json" if base_of(name) else "config.json")
        digest.update(Path(config or "").parent.name.encode())
    return digest.hexdigest()[:16]


def config_time(model: str) -> int:
    """When one of the local files of `config_checksum` was last changed, in nanoseconds."""
    return max((file.stat().st_mtime_ns for file in _files(model, (*_SETTINGS, *_PICKLED_WEIGHTS))), default=0)


def _with_base(model: str) -> list[str]:
    return list(filter(None, (model, base_of(model))))


def _files(model: str, patterns: tuple[str, ...]) -> list[Path]:
    return [file for name in _with_base(model) for pattern in patterns for file in sorted(Path(name).glob(pattern))]
