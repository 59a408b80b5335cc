"""How much memory a run takes at its peak, computed from the config and from the size of its largest batch."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig

from ..modeling.backends.choice import backend_of, empty_model
from ..modeling.layers.chunks import chunk_tokens
from ..modeling.layers.encoder import EncoderBlock
from ..modeling.optimizations.chunked_loss import HEAD_SHARE
from ..modeling.quantization.plan import memory
from ..utils.defaults import Precision
from .lora import RANK
from .settings import DEFAULT_PARTS, Settings

_CPU_PROGRAM, _GPU_PROGRAM = 1.0e9, 0.7e9  # Python with torch, and a GPU's context with its workspaces.
_TRAINED_BYTES = 12  # A float32 gradient and AdamW's two moments.


class BatchSize(NamedTuple):
    """The size of a batch, or of one example."""

    tokens: int = 0
    labels: int = 0
    media_values: int = 0  # The numbers in its pixels and its audio features.


@dataclass(frozen=True)
class Workload:
    """Everything besides the model that decides a run's memory."""

    settings: Settings
    batch: BatchSize
    checkpointing: bool
    device: torch.device
    shards: int = 1  # The processes that FSDP divides the weights among.

    def changed(self, **settings: Any) -> "Workload":
        return replace(self, settings=replace(self.settings, **settings))


class Estimate(NamedTuple):
    """The parts of the peak memory, in bytes. The activations are the least certain."""

    program: float
    weights: float
    optimizer: float
    activations: float

    @property
    def total(self) -> float:
        return sum(self)


class MemoryModel:
    def __init__(self, config: PreTrainedConfig) -> None:
        self.backend = backend_of(empty_model(config, dtype=torch.bfloat16))
        self.model = self.backend.model
        self.sizes = {width: memory(self.model, width, self.backend.quantized_modules()) for width in (2, 4)}
        quantization = getattr(config, "quantization_config", None) or {}
        flagged = next((bits for bits in (8, 4) if quantization.get(f"load_in_{bits}bit")), None)
        bits = flagged or quantization.get("bits")
        self.stored = {4: "4-bit", 8: "8-bit"}.get(bits or 0, "bfloat16")
        self.parts = self.backend.part_of_each_weight(head="language")

    def estimate(self, workload: Workload) -> Estimate:
        settings = workload.settings
        parts = settings.parts or (set(self.parts.values()) if settings.full else DEFAULT_PARTS)
        width = 4 if settings.dtype == Precision.float32 else 2
        sizes = self.sizes[4 if settings.full else width]
        weights = sizes[settings.quantize.replace("bit", "-bit") if settings.quantize else self.stored]
        if settings.full:
            trained = sum(weight.numel() for weight, part in self.parts.items() if part in parts)
            weights += trained * (width == 2) * 2  # Autocast keeps a 16-bit copy.
            weights += sizes[self.stored] * bool(settings.beta)  # The reference model of DPO or GRPO.
        else:
            modules = (module for part in parts for module in self.backend.lora_targets(part))
            shapes = (weight.shape for module in modules for weight in module.parameters() if weight.ndim > 1)
            trained = sum((settings.rank or RANK) * shape[:-2].numel() * sum(shape[-2:]) for shape in shapes)
            weights += 4 * trained
        towers = self._towers(workload, is_trained=not {"vision", "audio"}.isdisjoint(parts))
        activations = width * (self._decoder(workload) + towers) + 4 * (
            self._logits(workload) + workload.batch.media_values
        )
        program = _CPU_PROGRAM if workload.device.type == "cpu" else _GPU_PROGRAM
        return Estimate(program, weights / workload.shards, _TRAINED_BYTES * trained / workload.shards, activations)

    def _decoder(self, workload: Workload) -> float:
        """A layer keeps about ten values for each unit of its width, and four for each of its MLP's."""
        text = self.model.config.get_text_config()
        experts = getattr(text, "num_experts_per_tok", None)
        size = getattr(text, "moe_intermediate_size" if experts else "intermediate_size", None)
        inner = (experts or 1) * size if isinstance(size, int) else 4 * text.hidden_size
        layer = 10 * text.hidden_size + 4 * inner
        sampled = (
            (workload.settings.max_new_tokens or 0)
            * workload.settings.batch_size
            * (workload.settings.method == "grpo")
        )
        return (workload.batch.tokens + sampled) * _kept(
            [layer] * text.num_hidden_layers, text.hidden_size, workload.checkpointing
        )

    def _towers(self, workload: Workload, is_trained: bool) -> float:
        """Media is counted as if it all went through the tower for images. A stock model's towers are not counted."""
        if self.backend.is_stock or "image" not in self.backend.modalities or not workload.batch.media_values:
            return 0
        tower = self.model.get_encoder("image")
        blocks = [block for block in tower.used_blocks() if isinstance(block, EncoderBlock)]
        embedding = next(layer for layer in tower.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d))
        width, patch = len(embedding.weight), embedding.weight[0].numel()
        inner = max(max(weight.shape) for weight in blocks[0].mlp.parameters())
        layer, positions = 8 * width + 2 * inner, workload.batch.media_values / patch
        if is_trained:
            return positions * _kept([layer] * len(blocks), width, workload.checkpointing)
        return 3 * positions * width + min(positions, chunk_tokens(workload.device)) * layer

    def _logits(self, workload: Workload) -> float:
        """The values in the logits, their log-softmax and its gradient."""
        is_whole = workload.settings.full or self.backend.is_stock
        at_once = workload.batch.labels if is_whole else chunk_tokens(workload.device) // HEAD_SHARE
        return 3 * min(workload.batch.labels, at_once) * self.model.config.get_text_config().vocab_size


def _kept(layers: list[int], width: int, checkpointing: bool) -> float:
    """The values kept for one token. The layer whose backward pass is running counts twice."""
    return (len(layers) * width + layers[0] if checkpointing else sum(layers)) + layers[0]
