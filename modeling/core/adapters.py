"""Loading adapters under any spelling of the module names, and refusing weights that match no module."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import PreTrainedConfig

from ...utils.checkpoint_files import hub_options
from ...utils.errors import InputError
from ..layers.names import renamer

_PEFT_PREFIX = "base_model.model."
_EMBEDDINGS_KEY = re.compile(r"\b(embed_tokens|lm_head)\.(\w+\.)*(?<!lora_A\.)weight$")
_LORA_KEY = re.compile(r"(.+)\.lora_\w+")


class AdapterMixin:
    """Adapters from the authors' code, or from transformers 4, name modules as the checkpoint does."""

    # Further (pattern, name in memory) for adapters from a class whose names are neither ours nor the checkpoint's.
    adapter_names: ClassVar[tuple[tuple[str, str], ...]] = ()

    @property
    def _checkpoint_conversion_mapping(self: Any) -> dict[str, Callable[[re.Match[str]], str]]:
        """What `PeftModel.from_pretrained` passes to `re.sub` for each key of an adapter."""
        rename = renamer(self, further=self.adapter_names)
        return {r".+": lambda key: rename(key[0])}

    def load_adapter(self: Any, peft_model_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """transformers' `load_adapter`, which `from_pretrained` also calls for an adapter's folder."""
        if peft_model_id is not None and kwargs.get("peft_config") is None:
            from peft import LoraConfig, PeftConfig, load_peft_weights

            where = dict(getattr(kwargs.get("load_config"), "download_kwargs", None) or {})
            where = hub_options(where | kwargs | (kwargs.get("adapter_kwargs") or {}))
            config = PeftConfig.from_pretrained(str(peft_model_id), **where)
            if config.is_prompt_learning:
                raise InputError(
                    "`load_adapter` takes no prompt or prefix tuning. Use `polyvlm.load` or `peft.PeftModel`."
                )
            weights = load_peft_weights(str(peft_model_id), device="cpu", **where)
            fit_vocabulary(self, weights, config.to_dict())
            if isinstance(config, LoraConfig) and not config.target_parameters:
                # The stored targets may be spelled for another class. The weights say which modules are meant.
                rename = renamer(self, further=self.adapter_names)
                names = [_LORA_KEY.match(rename(key.removeprefix(_PEFT_PREFIX))) for key in weights]
                config.target_modules = sorted({name[1] for name in names if name})
                _refuse(config.target_modules - dict(self.named_modules()).keys())
                config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
            if (usable := _for_transformers(weights, self.config.tie_word_embeddings)).keys() != weights.keys():
                kwargs["adapter_state_dict"] = usable
            kwargs["peft_config"] = config
        report = super().load_adapter(peft_model_id, *args, **kwargs)  # type: ignore[misc]
        _refuse(report.unexpected_keys)
        return report


def _for_transformers(weights: Mapping[str, torch.Tensor], tied: bool) -> dict[str, torch.Tensor]:
    """PEFT saves DoRA's magnitudes without `.weight`, and some weights twice when it also saves the embeddings."""
    rows = [weight for key, weight in weights.items() if key.endswith("trainable_tokens_delta")]
    shared = tied and len(rows) == 2 and rows[0].equal(rows[1])
    repeats = (".modules_to_save.", *[".lm_head.token_adapter.trainable_tokens"] * shared)
    named = {key + ".weight" * key.endswith("magnitude_vector"): weight for key, weight in weights.items()}
    return {key: weight for key, weight in named.items() if not any(part in key for part in repeats)}


def fit_vocabulary(model: Any, weights: Mapping[str, torch.Tensor], settings: Mapping[str, Any]) -> None:
    """Resize `model` for an adapter, with these `weights` and `settings`, that has another number of tokens."""
    if (size := vocabulary_of(model.config, weights, settings)) != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(size, mean_resizing=False)


def vocabulary_of(config: PreTrainedConfig, weights: Mapping[str, torch.Tensor], settings: Mapping[str, Any]) -> int:
    """The number of tokens that an adapter for a model with `config` was trained with."""
    sizes = [len(weight) for key, weight in weights.items() if _EMBEDDINGS_KEY.search(key)]
    size, trained = max(sizes, default=config.get_text_config().vocab_size), settings.get("trainable_token_indices")
    tables = [set(ids) for ids in (trained.values() if isinstance(trained, Mapping) else [trained or ()])]
    new = set(range(size, max(set().union(*tables), default=0) + 1))
    if new and sum(new <= ids for ids in tables) < (1 if config.tie_word_embeddings else 2):
        raise InputError(
            "the adapter has new tokens, but not the embeddings and the head's weights for all of them. Save it with "
            "`save_embedding_layers=True`."
        )
    return size + len(new)


def reads_whole_prompt(model: nn.Module) -> bool:
    """Whether PEFT must see a prompt from its start, as for virtual tokens and activated LoRA."""
    configs = getattr(model, "peft_config", {}).values()
    return any(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None) for config in configs)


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
