"""Loading adapters under any spelling of the module names, and refusing weights that match no module."""

import re
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from torch import nn

from ..configs.errors import InputError
from ..configs.files import hub_options
from .names import renamer

_PEFT_PREFIX = "base_model.model."
_LORA_KEY = re.compile(r"(.+)\.lora_\w+")


class AdapterMixin:
    """Adapters from the authors' code, or from transformers 4, name modules as the checkpoint does."""

    # Further (pattern, name in memory) for adapters from a class whose names are neither ours nor the checkpoint's.
    adapter_names: ClassVar[tuple[tuple[str, str], ...]] = ()

    @property
    def _checkpoint_conversion_mapping(self) -> dict[str, Callable[[re.Match[str]], str]]:
        """What `PeftModel.from_pretrained` passes to `re.sub` for each key of an adapter."""
        rename = renamer(self, further=self.adapter_names)
        return {r".+": lambda key: rename(key[0])}

    def load_adapter(self: Any, peft_model_id: Any = None, adapter_name: str | None = None, **kwargs: Any) -> Any:
        """transformers' `load_adapter`, which `from_pretrained` also calls for an adapter's folder."""
        if peft_model_id is not None and kwargs.get("peft_config") is None:
            from peft import LoraConfig, PeftConfig, load_peft_weights

            where = dict(getattr(kwargs.get("load_config"), "download_kwargs", None) or {})
            where = hub_options(where | kwargs | (kwargs.get("adapter_kwargs") or {}))
            config = PeftConfig.from_pretrained(str(peft_model_id), **where)
            if isinstance(config, LoraConfig) and not config.target_parameters:
                # The stored targets may be spelled for another class. The weights say which modules are meant.
                rename = renamer(self, further=self.adapter_names)
                keys = load_peft_weights(str(peft_model_id), device="cpu", **where)
                names = [_LORA_KEY.match(rename(key.removeprefix(_PEFT_PREFIX))) for key in keys]
                config.target_modules = {name[1] for name in names if name}
                _refuse(config.target_modules - dict(self.named_modules()).keys())
                config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
            kwargs["peft_config"] = config
        report = super().load_adapter(peft_model_id, adapter_name, **kwargs)  # type: ignore[misc]
        _refuse(report.unexpected_keys)
        return report


def unwrap(model: Any) -> Any:
    """The model inside a `PeftModel`, or `model` itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def refuse_unmatched_adapter_keys(model: nn.Module, report: Any) -> None:
    """A `load_state_dict` hook. PEFT only warns about such keys, and goes on with part of the adapter."""
    _refuse(key for key in report.unexpected_keys if _LORA_KEY.match(key))


def _refuse(unmatched: Iterable[str]) -> None:
    if names := sorted(unmatched):
        raise InputError(
            f"{len(names)} of the adapter's weights match no adapted module of this model, such as `{names[0]}`. "
            "Load it on the model that it was trained on, with `model.load_adapter(path)`."
        )
