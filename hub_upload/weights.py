"""The export's tensors and config: the source's, completed from its base, dequantized, merged and cast as needed."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion

from ..configs.base import MultimodalConfig
from ..loading.load import parse_config
from ..modeling.layers.names import Slot, find_slots
from ..modeling.quantization.fp8 import method_of
from ..utils.errors import InputError
from .dequantize import dequantize
from .json_files import read_object
from .lora import Adapter, Change
from .source import CONFIG, SourceModel
from .tensors import LazyTensor, read_tensors


class WeightPlan:
    """A plan. Each tensor is read and computed when it is written."""

    def __init__(self, source: SourceModel, dtype: torch.dtype | None, complete: bool) -> None:
        """`complete` adds what the base has and a fully trained source lacks."""
        self.config = _read_config(source.weights)
        self._as_read = self.config.to_diff_dict()
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(deepcopy(self.config))
        [(self._head, self._embeddings)] = self.model._tied_weights_keys.items()
        self.tensors = read_tensors(source.weights)
        self.dequantized = bool(self.quantization) and (source.is_adapter or dtype is not None)
        if self.dequantized:
            self.tensors = dequantize(self.tensors, self.config)
            del self.config.quantization_config
        self.slots = find_slots(self.model, self.tensors)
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
        if dtype is not None:
            self._cast(dtype)
        if source.is_adapter:
            self._merge(Adapter(source.files.folder, self.model))

    @property
    def quantization(self) -> str | None:
        """The method by which the export's weights are quantized."""
        return method_of(getattr(self.config, "quantization_config", None))

    def changed_config(self) -> dict[str, Any] | None:
        """The content of `config.json`, or None if the source's file still holds."""
        content = self.config.to_diff_dict()
        return None if content == self._as_read else content

    def _stored_name(self, name: str) -> str | None:
        return next((stored for stored, slot in self.slots.items() if slot.name == name), None)

    def _require_whole(self, folder: Path) -> None:
        present = {slot.name for slot in self.slots.values()} | self.model.all_tied_weights_keys.keys()
        # Other quantizers have names of their own for a weight.
        if not self.quantization and (missing := sorted(self.model.state_dict().keys() - present)):
            raise InputError(f"{folder} lacks {len(missing)} weights, such as `{missing[0]}`. Get a complete copy.")

    def _complete(self, folder: Path, config: PreTrainedConfig) -> None:
        """Take the base's shards, and its tensors for the parts that were not loaded in training."""
        base = read_tensors(folder)
        if getattr(config, "quantization_config", None) and not self.quantization:
            base = dequantize(base, config)
        slots = find_slots(self.model, base)
        last = max(tensor.shard for tensor in base.values())
        trained = {key: replace(t, shard=base[key].shard if key in base else last) for key, t in self.tensors.items()}
        modules = {name.rpartition(".weight")[0] for name in slots} - {""}  # Their scales are not to come along.
        skipped = {
            name: tensor
            for name, tensor in base.items()
            if name not in slots and not {name.rpartition(".")[0], name.rpartition(".weight.")[0]} & modules
        }
        self.tensors = skipped | trained
        heads = [name for name, slot in slots.items() if slot.name == self._head]
        if heads and self._stored_name(self._head) is None:
            self._store_head(heads[0])
        self.config.modalities = config.modalities
        vars(self.config).pop("auto_map", None)  # The code is the base's too.
        if hasattr(config, "auto_map"):
            self.config.auto_map = config.auto_map

    def _store_head(self, stored: str) -> None:
        """Give a tied head a tensor of its own."""
        self.tensors[stored] = self.tensors[str(self._stored_name(self._embeddings))]
        self.slots[stored] = Slot(self._head)

    def _cast(self, dtype: torch.dtype) -> None:
        kept = self.model._get_dtype_plan(dtype)  # The weights that loading would keep in float32.
        for stored, slot in self.slots.items():
            if self.tensors[stored].dtype.is_floating_point and not any(part in slot.name for part in kept):
                self.tensors[stored] = replace(self.tensors[stored], dtype=dtype)
        for config in (self.config, *(getattr(self.config, name) for name in self.config.sub_configs)):
            config.dtype = dtype

    def _merge(self, adapter: Adapter) -> None:
        tied = self.config.tie_word_embeddings and not adapter.changes.keys().isdisjoint((self._head, self._embeddings))
        added = None
        if tied:
            adapter.share_tied(self._head, self._embeddings)
            if self._stored_name(self._head) is None:
                [added] = revert_weight_conversion(self.model, {self._head: self.model.lm_head.weight})
                self._store_head(added)
        for stored, slot in self.slots.items():
            if change := adapter.changes.get(slot.name):
                tensor = self.tensors[stored]
                shape = tensor.shape if change.replacement is None else tuple(slot.cut(change.replacement).shape)
                shape = (change.length(shape[0]), *shape[1:]) if change.rows else shape
                self.tensors[stored] = replace(tensor, shape=shape, load=partial(_merged, stored, tensor, change, slot))

        head, embeddings = (self.tensors.get(self._stored_name(name) or "") for name in (self._head, self._embeddings))
        if head is None or embeddings is None:
            return
        if head.shape != embeddings.shape:
            raise InputError(
                f"the adapter leaves {embeddings.shape[0]} embeddings and a head for {head.shape[0]} tokens. Save it "
                "with `save_embedding_layers=True`."
            )
        text = self.config.get_text_config()
        text.vocab_size = head.shape[0]
        if tied and not torch.equal(head.rounded(), embeddings.rounded()):
            self.config.tie_word_embeddings = text.tie_word_embeddings = False
        elif added:
            del self.tensors[added], self.slots[added]


def _merged(stored: str, tensor: LazyTensor, change: Change, slot: Slot) -> torch.Tensor:
    merged = change.apply(tensor.load(), slot).to(tensor.dtype)
    if not merged.isfinite().all():
        raise InputError(
            f"merging gives `{stored}` values that are not finite in {tensor.dtype}. The training may have diverged; "
            "export an earlier checkpoint."
        )
    return merged


def _read_config(folder: Path) -> MultimodalConfig:
    return parse_config(read_object(folder / CONFIG), str(folder))
