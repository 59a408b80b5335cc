"""Loading adapters under any spelling of the module names, and refusing weights that match no module."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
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

# The fields of a `LoraConfig` that decide what its weights mean, and which others are trained with them.
_LORA_FORM = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias")
_LORA_EXTRAS = ("modules_to_save", "trainable_token_indices", "alora_invocation_tokens")


@dataclass(frozen=True)
class LoadedAdapter:
    """The adapter that `load_adapter` has put into a model under PEFT's default name."""

    source: str
    config: Any  # A `peft.PeftConfig`.
    weights: dict[str, nn.Parameter]

    def restore(self, model: nn.Module, config: Any) -> None:
        """Give these weights to the layers that PEFT has made again for `config`."""
        weights, before, now = dict(model.named_parameters()), vars(self.config), vars(config)
        is_alike = all((before.get(key) or None) == (now.get(key) or None) for key in (*_LORA_FORM, *_LORA_EXTRAS))
        is_covered = all(weights.get(key, old) is not old for key, old in self.weights.items() if ".lora_" in key)
        if not (is_plain_lora(self.config) and is_plain_lora(config) and is_alike and is_covered):
            raise self.refusal()
        for key, old in self.weights.items():
            weights[key].data = old.data

    def refusal(self) -> InputError:
        return InputError(
            f"the model has the adapter {self.source!r}, which this config would reset. To train that adapter further, "
            "load its base model and call `peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)`. For a "
            "new adapter on top of it, merge it first with `polyvlm.export`."
        )


def is_plain_lora(config: Any) -> bool:
    """Whether PEFT can apply `config` a second time. It cannot for fused experts, or if it changes the base weights."""
    is_lora = config.peft_type == "LORA" and not config.target_parameters
    return is_lora and config.init_lora_weights in (True, False, "gaussian")


class AdapterMixin:
    """Adapters from the authors' code, or from transformers 4, name modules as the checkpoint does."""

    # Further (pattern, name in memory) for adapters from a class whose names are neither ours nor the checkpoint's.
    adapter_names: ClassVar[tuple[tuple[str, str], ...]] = ()
    loaded_adapter: LoadedAdapter | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        """`get_peft_model` resets an adapter of the same name and then sets `peft_config`. A loaded one is kept."""
        super().__setattr__(name, value)
        loaded = self.loaded_adapter if name == "peft_config" else None
        if loaded and value.get("default", loaded.config) is not loaded.config:
            loaded.restore(self, value["default"])  # type: ignore[arg-type]
            self.loaded_adapter, self._hf_peft_config_loaded = None, False  # It belongs to a `PeftModel` now.

    def delete_adapter(self: Any, adapter_names: list[str] | str) -> None:
        super().delete_adapter(adapter_names)  # type: ignore[misc]
        if "default" not in getattr(self, "peft_config", ()):
            self.loaded_adapter = None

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
        conversions = getattr(self, "_weight_conversions", None)
        report = super().load_adapter(peft_model_id, *args, **kwargs)  # type: ignore[misc]
        self._weight_conversions = conversions  # With the adapter's, a merged model would be saved under wrong names.
        _refuse(report.unexpected_keys)
        if self.loaded_adapter is None and "default" in self.peft_config:
            loaded = {key: weight for key, weight in self.named_parameters() if "default" in key.split(".")}
            self.loaded_adapter = LoadedAdapter(str(peft_model_id), self.peft_config["default"], loaded)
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
