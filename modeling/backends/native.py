"""The backend for polyvlm's own classes. The property suite shows that they take every shortcut."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache
from transformers.utils import ModelOutput

from ...processors.core.processor import MultimodalProcessor
from ..core.backbone import MAIN_INPUTS
from ..core.spans import encoder_output, features_of
from ..layers.parts import part_of_each_weight, part_paths
from ..quantization.plan import modules_to_quantize
from .base import Backend
from .caches import is_joinable
from .features import ItemFeatures


class NativeBackend(Backend):
    is_stock = False

    @property
    def modalities(self) -> tuple[str, ...]:
        return tuple(self.model.config.loaded_modalities)

    @property
    def parts(self) -> dict[str, list[str]]:
        return part_paths(self.model)

    @property
    def main_inputs(self) -> dict[str, str]:
        return {modality: MAIN_INPUTS[modality] for modality in self.model.config.supported_modalities}

    def lora_targets(self, part: str) -> list[nn.Module]:
        return self.model.base_model.lora_targets(part)

    def part_of_each_weight(self, head: str) -> dict[nn.Parameter, str]:
        return part_of_each_weight(self.model, head)

    def quantized_modules(self) -> list[str]:
        return modules_to_quantize(self.model, None)

    def tower(self, modality: str) -> nn.Module:
        return self.model.get_encoder(modality)

    def feature_weights(self, modality: str) -> dict[str, nn.Parameter]:
        return self._weights_outside(set(map(self.tower, self.modalities)) - {self.tower(modality)})

    def feature_inputs(
        self, processor: MultimodalProcessor, modalities: Collection[str], may_check: bool = True
    ) -> frozenset[str]:
        return frozenset(MAIN_INPUTS[modality] for modality in modalities)

    def takes_batches(self, processor: MultimodalProcessor, modalities: Collection[str]) -> bool:
        return True

    def reuses_cache(self, processor: MultimodalProcessor, modalities: Collection[str]) -> bool:
        return not getattr(self.model, "compile_options", None)  # `torch.compile` needs a static cache.

    def joins_caches(self, processor: MultimodalProcessor, modalities: Collection[str]) -> bool:
        config = self.model.get_decoder().config
        return self.reuses_cache(processor, modalities) and is_joinable(DynamicCache(config=config))

    def selects_labels(self) -> bool:
        return True

    def loss(self, model: nn.Module, /, **inputs: Any) -> ModelOutput:
        return model(**inputs | {"skip_logits": True})

    def encode(self, items: Sequence[Mapping[str, Any]]) -> list[ItemFeatures]:
        names = dict.fromkeys(name for item in items for name in item)
        media = {name: torch.cat([item[name] for item in items if name in item]) for name in names}
        features = features_of(self.model.base_model.encode_media(self.placed(media)))
        owned = ([modality for modality in features if MAIN_INPUTS[modality] in item] for item in items)
        return [ItemFeatures.of({name: encoder_output([features[name].pop(0)]) for name in own}) for own in owned]
