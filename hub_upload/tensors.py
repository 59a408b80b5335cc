"""A checkpoint's tensors, read and written one at a time. safetensors' own writer needs a whole shard in memory."""

import json
import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..configs.errors import InputError
from .documents import read_document, write_document

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_LENGTH = struct.Struct("<Q")
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Stored:
    """A tensor that is not in memory yet. `load` may give more precision than `dtype`, so that it is rounded once."""

    shard: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    load: Callable[[], torch.Tensor]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rounded(self) -> torch.Tensor:
        return self.load().to(self.dtype)


def has_weights(folder: Path) -> bool:
    return (folder / SINGLE).is_file() or (folder / INDEX).is_file()


def read_tensors(folder: Path) -> dict[str, Stored]:
    if (folder / SINGLE).is_file():
        return _read_shard(folder / SINGLE)
    if not (folder / INDEX).is_file():
        raise InputError(
            f"{folder} has no {SINGLE} and no {INDEX}. If its weights are in another format, load the model and "
            "write it with `save_pretrained` first."
        )
    listed = read_document(folder / INDEX).get("weight_map", {})
    shards = [_read_shard(folder / Path(shard).name) for shard in sorted(set(listed.values()))]
    tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
    if missing := sorted(listed.keys() - tensors.keys()):
        raise InputError(f"{folder / INDEX} lists `{missing[0]}`, which no shard holds. Get a complete copy.")
    return tensors


def _read_shard(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # The library checks the header against the file.
            [length] = _LENGTH.unpack(file.read(_LENGTH.size))
            header = json.loads(file.read(length))
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Get a complete copy.") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise InputError(f"{path}: `{name}` has the type {entry['dtype']}. Export the unquantized model instead.")
        load = partial(_read, path, _LENGTH.size + length, entry)
        tensors[name] = Stored(path.name, _DTYPES[entry["dtype"]], tuple(entry["shape"]), load)
    return tensors


def _read(path: Path, origin: int, entry: dict[str, Any]) -> torch.Tensor:
    """Without mapping the file, whose pages would all stay in the process's memory."""
    tensor = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]])
    with path.open("rb") as file:
        file.seek(origin + entry["data_offsets"][0])
        if file.readinto(_bytes(tensor)) != tensor.nbytes:
            raise OSError(f"{path} changed while it was being read.")
    return tensor


def write_tensors(tensors: Mapping[str, Stored], folder: Path, progress: Callable[[str], object]) -> None:
    """Write each tensor to the shard that it names, and the index if there are several."""
    shards: dict[str, dict[str, Stored]] = {}
    # Wider types come first, which keeps every tensor aligned.
    for name in sorted(tensors, key=lambda name: (tensors[name].shard, -tensors[name].dtype.itemsize, name)):
        shards.setdefault(tensors[name].shard, {})[name] = tensors[name]
    for shard, own in shards.items():
        progress(f"Writing {shard}")
        with (folder / shard).open("wb") as file:
            file.write(_header(own))
            for tensor in own.values():
                file.write(_bytes(tensor.rounded().contiguous()))
    if list(shards) != [SINGLE]:
        places = {name: tensors[name].shard for name in sorted(tensors)}
        write_document(folder / INDEX, {"metadata": {"total_size": total_size(tensors)}, "weight_map": places})


def total_size(tensors: Mapping[str, Stored]) -> int:
    return sum(tensor.size for tensor in tensors.values())


def _header(tensors: Mapping[str, Stored]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        end = start + tensor.size
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text


def _bytes(tensor: torch.Tensor) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy()
