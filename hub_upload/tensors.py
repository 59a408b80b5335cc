"""A checkpoint's tensors, read and written one at a time. safetensors' own writer needs a whole shard in memory."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers.modeling_utils import str_to_torch_dtype

from ..utils.errors import InputError
from .json_files import read_object, write_object

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is read or computed when it is needed. `load` may return a wider type, which `rounded` casts."""

    shard: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    load: Callable[[], torch.Tensor]
    may_round: bool = False  # Whether its values were computed or cast, so that 16 bits may not hold them.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rounded(self) -> torch.Tensor:
        return self.load().to(self.dtype)


def has_weights(folder: Path) -> bool:
    return (folder / SINGLE).is_file() or (folder / INDEX).is_file()


def read_tensors(folder: Path) -> dict[str, LazyTensor]:
    if (folder / SINGLE).is_file():
        return _read_shard(folder / SINGLE)
    if not (folder / INDEX).is_file():
        raise InputError(
            f"{folder} has no {SINGLE} and no {INDEX}. If its weights are in another format, load the model and "
            "write it with `save_pretrained` first."
        )
    listed = read_object(folder / INDEX).get("weight_map", {})
    shards = [_read_shard(folder / Path(shard).name) for shard in sorted(set(listed.values()))]
    tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
    if missing := sorted(listed.keys() - tensors.keys()):
        raise InputError(f"{folder / INDEX} lists `{missing[0]}`, which no shard holds. Get a complete copy.")
    return tensors


def _read_shard(path: Path) -> dict[str, LazyTensor]:
    try:
        file = safe_open(path, "pt", backend="pread")  # A mapped file's pages would all stay in the process's memory.
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Get a complete copy.") from None
    tensors = {}
    for name in file.offset_keys():
        entry = file.get_slice(name)
        if (dtype := _DTYPES.get(entry.get_dtype())) is None:
            raise InputError(f"{path}: `{name}` has the type {entry.get_dtype()}. Export the unquantized model.")
        tensors[name] = LazyTensor(path.name, dtype, tuple(entry.get_shape()), partial(file.get_tensor, name))
    return tensors


def write_tensors(tensors: Mapping[str, LazyTensor], folder: Path, progress: Callable[[str], object]) -> None:
    """Write each tensor to the shard that it names, and the index if there are several."""
    shards: dict[str, dict[str, LazyTensor]] = {}
    # Wider types come first, which keeps every tensor aligned.
    for name in sorted(tensors, key=lambda name: (tensors[name].shard, -tensors[name].dtype.itemsize, name)):
        shards.setdefault(tensors[name].shard, {})[name] = tensors[name]
    for shard, shard_tensors in shards.items():
        progress(f"Writing {shard}")
        with (folder / shard).open("wb") as file:
            file.write(_header(shard_tensors))
            for name, tensor in shard_tensors.items():
                file.write(_checked(name, tensor).contiguous().reshape(-1).view(torch.uint8).numpy().data)
    if list(shards) != [SINGLE]:
        weight_map = {name: tensors[name].shard for name in sorted(tensors)}
        write_object(folder / INDEX, {"metadata": {"total_size": total_size(tensors)}, "weight_map": weight_map})


def _checked(name: str, tensor: LazyTensor) -> torch.Tensor:
    values = tensor.rounded()
    if tensor.may_round and not values.isfinite().all():
        raise InputError(
            f"`{name}` gets values that are not finite in {tensor.dtype}. If the training diverged, export an earlier "
            "checkpoint. If they are only too large, choose another `--dtype`."
        )
    return values


def total_size(tensors: Mapping[str, LazyTensor]) -> int:
    return sum(tensor.size for tensor in tensors.values())


def _header(tensors: Mapping[str, LazyTensor]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        end = start + tensor.size
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
