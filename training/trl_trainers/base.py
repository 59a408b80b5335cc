"""What both trainers add to TRL's: any dataset, polyvlm's processor, and features of frozen encoders."""

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import datasets
from transformers import Trainer

from ...loading.load import load_processor
from ...modeling.core.adapters import unwrap
from ...modeling.core.causal_lm import MultimodalForCausalLM
from ...modeling.core.spans import Features
from ...processors.core.processor import as_multimodal
from ...utils.errors import InputError
from ..feature_cache import FeatureCache, FrozenItem


class MediaTrainer(Trainer):
    """It comes before TRL's class among the bases."""

    reads_all_media = True  # The model then does not refuse the columns that TRL would drop.
    # The arguments, and the settings of the config, with which TRL would go around the media.
    unsupported: ClassVar[tuple[str, ...]]
    ref_model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        model, settings = given["model"], given.get("args")
        if not isinstance(unwrap(model), MultimodalForCausalLM):
            raise InputError(f"`model` is a {type(model).__name__}. Pass the model that `polyvlm.load` gives.")
        if name := next((name for name in self.unsupported if given.get(name) or getattr(settings, name, None)), None):
            raise InputError(f"`{name}` does not go with polyvlm's {type(self).__name__}. Leave it out.")
        self.processor = as_multimodal(given.get("processing_class") or load_processor(model.name_or_path))
        rows = given.get("train_dataset")
        is_foreign = rows is not None and not isinstance(rows, datasets.Dataset | datasets.IterableDataset)
        if is_foreign:  # TRL insists on its own type, and then only looks at the first row.
            given["train_dataset"] = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": ""}]}])
        given["processing_class"] = self.processor
        super().__init__(**given)
        if is_foreign:
            self.train_dataset = rows
        self.args.remove_unused_columns = False
        self.feature_cache = FeatureCache(self.model, 0, self.ref_model)  # type: ignore[arg-type]
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:  # All processes must then run the same encoders.
            self.feature_cache.modalities = frozenset()

    def _features(self, items: Sequence[FrozenItem]) -> list[Features]:
        with self.accelerator.autocast():
            return self.feature_cache.features(items)
