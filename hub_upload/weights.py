"""The export's tensors and config: the source's, completed from its base, dequantized, merged and cast as needed."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal
from transformers import PreTrainedConfig
from transformers.core_model_loading import dot_natural_key, revert_weight_conversion

from ..configs.base import MultimodalConfig
from ..loading.load import parse_config
from ..modeling.backends.choice import empty_model
from ..modeling.layers.names import Slot, find_slots
from ..modeling.quantization.fp8 import method_of
from ..utils.errors import InputError
from .conversions import find_conversions, merge_converted
from .dequantize import dequantize
from .json_files import read_object
from .lora import Adapter, Change, head_and_embeddings
from .model_files import CONFIG
from .source import SourceModel
from .tensors import LazyTensor, read_tensors, total_size

SIXTEEN_BITS = (torch.bfloat16, torch.float16)


class WeightPlan:
    """The tensors to write. Each is read and computed only when it is written.

    Attributes:
        config: The export's config.
        is_stock: Whether it is for one of transformers' own classes.
        model: The model on the meta device, which knows the names and shapes of the tensors.
        tensors: The tensors, by their names on disk.
        slots: For each of those that the model loads, its place in the model.
        rounded_to: The 16-bit type that was asked for, if any value is rounded to it.
    """

    def __init__(self, source: SourceModel, dtype: torch.dtype | None, complete: bool) -> None:
        """`dtype` None keeps every value. `complete` adds the base's tensors that a fully trained source lacks."""
        self.config = _read_config(source.weights)
        self._as_read = self.config.to_diff_dict()
        self.is_stock = not isinstance(self.config, MultimodalConfig)
        self.model = empty_model(self.config)
        self._head, self._embeddings = head_and_embeddings(self.model)
        self._is_tied = self._head in self.model.all_tied_weights_keys
        self.tensors = read_tensors(source.weights)
        self.dequantized = bool(self.quantization) and (source.is_adapter or dtype is not None)
        if self.dequantized:
            self.tensors = dequantize(self.tensors, self.config)
            del self.config.quantization_config
        self.slots = find_slots(self.model, sorted(self.tensors, key=dot_natural_key))  # The order of loading.
        self._conversions = [] if self.quantization else find_conversions(self.model, self.tensors, self.slots)
        self._require_whole(source.weights)
        if source.layout != source.weights:
            base = _read_config(source.layout)
            if base.model_type != self.config.model_type:
                raise InputError(
                    f"the base model is of type {base.model_type}, and the source of type {self.config.model_type}. "
                    "Name the model that it was trained from with `--base-model`."
                )
            if complete:
                self._complete(source.layout, base)
        added_head = self._merge(Adapter(source.files.folder, self.model)) if source.is_adapter else None
        self.rounded_to: str | None = None
        self._keeps_update = dtype is None and source.is_tuned and not self.quantization
        if dtype is not None:
            self._cast(dtype)
        elif self._keeps_update:
            self._widen()
        if source.is_adapter:
            self._fit_embeddings(added_head)

    @property
    def quantization(self) -> str | None:
        """The method by which the export's weights are quantized."""
        return method_of(getattr(self.config, "quantization_config", None))

    def changed_config(self) -> dict[str, Any] | None:
        """The content of `config.json`, or None if the source's file is still right."""
        content = self.config.to_diff_dict()
        return None if content == self._as_read else content

    def stored_dtypes(self) -> dict[str, torch.dtype]:
        """The type in which each of the model's tensors is stored, by its name in the model."""
        dtypes = {slot.name: self.tensors[stored].dtype for stored, slot in self.slots.items()}
        dtypes |= {name: dtypes[group.first_name] for group in self._conversions for name in group.names()}
        return {
            copy: dtypes[name] for copy, name in self.model.all_tied_weights_keys.items() if name in dtypes
        } | dtypes

    def describe_size(self) -> str | None:
        """The line that says what keeping the update costs, if it costs anything."""
        if not self._keeps_update or self.config.dtype != torch.float32:
            return None
        wide = [tensor for name, tensor in self.tensors.items() if name in self.slots and tensor.dtype == torch.float32]
        size, loaded = total_size(self.tensors), 4 * sum(weight.numel() for weight in self.model.parameters())
        narrow = size - sum(tensor.size for tensor in wide) // 2
        return (
            f"To keep the update, {len(wide)} of {len(self.tensors)} tensors are stored in float32, and the model "
            f"loads in float32. It takes {decimal(size)} on disk and {decimal(loaded)} in memory. With `--dtype "
            f"bfloat16` that is {decimal(narrow)} and {decimal(loaded // 2)}, but part of the update rounds away."
        )

    def _stored_name(self, name: str) -> str | None:
        return next((stored for stored, slot in self.slots.items() if slot.name == name), None)

    def _require_whole(self, folder: Path) -> None:
        absent = self.model.state_dict().keys() - self.stored_dtypes().keys()
        optional = self.model._keys_to_ignore_on_load_missing or ()
        missing = sorted(name for name in absent if not any(re.search(pattern, name) for pattern in optional))
        # Other quantizers have names of their own for a weight.
        if missing and not self.quantization:
            raise InputError(f"{folder} lacks {len(missing)} weights, such as `{missing[0]}`. Get a complete copy.")

    def _complete(self, folder: Path, config: PreTrainedConfig) -> None:
        """Use the base's shards, and add its tensors for the parts that training did not load."""
        base = read_tensors(folder)
        if getattr(config, "quantization_config", None) and not self.quantization:
            base = dequantize(base, config)
        slots = find_slots(self.model, base)
        last = max(tensor.shard for tensor in base.values())
        trained = {key: replace(t, shard=base[key].shard if key in base else last) for key, t in self.tensors.items()}
        modules = {name.rpartition(".weight")[0] for name in slots} - {""}  # The scales of these are left out.
        skipped = {
            name: tensor
            for name, tensor in base.items()
            if name not in slots and not {name.rpartition(".")[0], name.rpartition(".weight.")[0]} & modules
        }
        self.tensors = skipped | trained
        heads = [name for name, slot in slots.items() if slot.name == self._head]
        if heads and self._stored_name(self._head) is None:
            self._store_head(heads[0])
        if self.is_stock:
            return
        self.config.modalities = config.modalities
        vars(self.config).pop("auto_map", None)  # The authors' code also comes from the base.
        if hasattr(config, "auto_map"):
            self.config.auto_map = config.auto_map

    def _store_head(self, stored: str) -> None:
        """Give a tied head a tensor of its own."""
        self.tensors[stored] = self.tensors[str(self._stored_name(self._embeddings))]
        self.slots[stored] = Slot(self._head)

    def _cast(self, dtype: torch.dtype) -> None:
        kept = self.model._get_dtype_plan(dtype)  # The weights that loading would keep in float32.
        buffers = dict(self.model.named_buffers())  # These may be limits, which are infinite where there is none.
        for stored, slot in self.slots.items():
            tensor = self.tensors[stored]
            if any(part in slot.name for part in kept):
                self.tensors[stored] = replace(tensor, dtype=torch.float32) if tensor.may_round else tensor
            elif tensor.dtype.is_floating_point and slot.name not in buffers:
                rounds = dtype in SIXTEEN_BITS and (tensor.may_round or tensor.dtype != dtype)
                self.tensors[stored] = replace(tensor, dtype=dtype, may_round=tensor.may_round or rounds)
                if rounds:
                    self.rounded_to = str(dtype).removeprefix("torch.")
        _set_dtype(self.config, dtype)

    def _widen(self) -> None:
        """Store in float32 what 16 bits would round, and make float32 the type in which the model loads by default."""
        changed = [stored for stored in self.slots if self.tensors[stored].may_round]
        for stored in changed:
            self.tensors[stored] = replace(self.tensors[stored], dtype=torch.float32)
        has_sixteen_bits = any(self.tensors[stored].dtype in SIXTEEN_BITS for stored in self.slots)
        # Without a type in the config, `from_pretrained` takes that of the first tensor.
        loads_rounded = self.config.dtype in SIXTEEN_BITS or has_sixteen_bits
        if loads_rounded and (changed or not has_sixteen_bits):
            _set_dtype(self.config, torch.float32)

    def _merge(self, adapter: Adapter) -> str | None:
        """Returns the name of the tensor that a tied head got for the merge, if it got one."""
        pair, added_head = (self._head, self._embeddings), None
        if self._is_tied and not adapter.changes.keys().isdisjoint(pair):
            adapter.share_tied(*pair)
            if self._stored_name(self._head) is None:
                [added_head] = revert_weight_conversion(self.model, {self._head: self.model.get_parameter(self._head)})
                self._store_head(added_head)
        converted = merge_converted(self._conversions, adapter.changes)
        self.tensors |= converted
        for stored, slot in self.slots.items():
            if stored not in converted and (change := adapter.changes.get(slot.name)):
                tensor = self.tensors[stored]
                shape = tensor.shape if change.replacement is None else tuple(slot.cut(change.replacement).shape)
                shape = (change.length(shape[0]), *shape[1:]) if change.rows else shape
                load = partial(_merged, tensor, change, slot)
                self.tensors[stored] = replace(tensor, shape=shape, load=load, may_round=tensor.dtype.is_floating_point)
        return added_head

    def _fit_embeddings(self, added_head: str | None) -> None:
        """Give the config the merged vocabulary's size, and untie the head if it now differs from the embeddings."""
        head, embeddings = (self.tensors.get(self._stored_name(name) or "") for name in (self._head, self._embeddings))
        if head is None or embeddings is None:
            return
        text = self.config.get_text_config()
        # The two need not be equally long, since some models have embeddings for tokens that they never write.
        before = tuple(self.model.get_parameter(name).shape for name in (self._head, self._embeddings))
        if (head.may_round or embeddings.may_round) and (head.shape, embeddings.shape) != before:
            if head.shape != embeddings.shape:
                raise InputError(
                    f"the adapter leaves {embeddings.shape[0]} embeddings and a head for {head.shape[0]} tokens. Save "
                    "it with `save_embedding_layers=True`."
                )
            text.vocab_size = head.shape[0]
        if self._is_tied and head.may_round and not head.rounded().equal(embeddings.rounded()):
            self.config.tie_word_embeddings = text.tie_word_embeddings = False
        elif added_head:
            del self.tensors[added_head], self.slots[added_head]


def _merged(tensor: LazyTensor, change: Change, slot: Slot) -> torch.Tensor:
    return change.apply(tensor.load(), slot)


def _set_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            _set_dtype(inner, dtype)


def _read_config(folder: Path) -> PreTrainedConfig:
    return parse_config(read_object(folder / CONFIG), str(folder))
