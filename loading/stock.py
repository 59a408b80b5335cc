"""Keeping transformers' own code working where it meets one of our configs."""

from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from ..configs.base import MultimodalConfig


def keep_stock_models(config: type[MultimodalConfig]) -> None:
    """The Auto classes that we do not serve get our config from `AutoConfig`, but their models need transformers'."""
    for auto_class, names in (
        (transformers.AutoModelForTextToWaveform, modeling_auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES),
        (transformers.AutoModelForPreTraining, modeling_auto.MODEL_FOR_PRETRAINING_MAPPING_NAMES),
    ):
        if name := names.get(config.model_type):
            auto_class.register(config, type(name, (_StockModel,), {"config_class": config}), exist_ok=True)


class _StockModel:
    """Stands for transformers' class of the same name, and imports that only when it is used."""

    @classmethod
    def from_pretrained(cls, *args: Any, config: MultimodalConfig, **kwargs: Any) -> Any:
        stock = getattr(transformers, cls.__name__)
        return stock.from_pretrained(*args, config=stock.config_class.from_dict(config.to_diff_dict()), **kwargs)

    @classmethod
    def _from_config(cls, config: MultimodalConfig, **kwargs: Any) -> Any:
        stock = getattr(transformers, cls.__name__)
        return stock._from_config(stock.config_class.from_dict(config.to_diff_dict()), **kwargs)
