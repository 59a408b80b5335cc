"""What both trainers add to TRL's: any dataset, polyvlm's processor, and features of frozen encoders."""

import inspect
import warnings
from copy import deepcopy
from typing import Any, ClassVar

import datasets
import torch
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import GenerationMixin, PreTrainedModel, TrainingArguments, set_seed

from ...inference.prompts import for_model
from ...loading.load import load_processor
from ...modeling.backends.base import evaluating, inner_model
from ...modeling.backends.checks import text_ids
from ...modeling.backends.choice import backend_of
from ...utils.errors import InputError
from ..cached_trainer import CachedTrainer
from ..lora import continued_config


class MediaTrainer(CachedTrainer):
    """The shared part of both trainers. It comes before TRL's class among their bases."""

    # The arguments, and the settings of the config, with which TRL would bypass the media.
    unsupported: ClassVar[tuple[str, ...]]
    ref_model: Any  # TRL gives it a different type in each trainer.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        model, config = arguments["model"], arguments.get("args")
        if not isinstance(inner := inner_model(model), GenerationMixin):
            raise InputError(f"`model` is a {type(model).__name__}. Pass the model that `polyvlm.load` gives.")
        for name in self.unsupported:
            if arguments.get(name) or getattr(config, name, None):
                raise InputError(f"`{name}` does not go with polyvlm's {type(self).__name__}. Leave it out.")
        loaded = getattr(inner, "loaded_adapter", None)
        source = loaded.source if loaded else model.name_or_path
        self.processor = for_model(arguments.get("processing_class") or load_processor(source), model)
        arguments["processing_class"] = self.processor
        if loaded and not isinstance(model, PeftModel):
            # TRL takes a frozen copy of the adapter as the reference only if the model is wrapped already.
            adapter = arguments.pop("peft_config", None) or continued_config(loaded)
            model = arguments["model"] = _continue_adapter(model, adapter, config)
        rows = arguments.get("train_dataset")
        is_foreign = rows is not None and not isinstance(rows, datasets.Dataset | datasets.IterableDataset)
        if is_foreign:  # TRL insists on its own type, and then only looks at the first row.
            arguments["train_dataset"] = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": ""}]}])
        has_adapter = isinstance(model, PeftModel) or bool(arguments.get("peft_config"))
        trained = {weight: weight.data for weight in model.parameters() if weight.requires_grad and has_adapter}
        self._set_up(arguments, has_adapter)
        if has_adapter and getattr(model, "is_quantized", False):
            # TRL casts a quantized model's adapter to bfloat16, in which small updates round away.
            for weight in (weight for weight in model.parameters() if weight.requires_grad):
                weight.data = trained.get(weight, weight.data).to(weight.device, torch.float32)
        if is_foreign:
            self.train_dataset = rows
        self.args.remove_unused_columns = False
        if backend_of(model).is_stock and not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            _require_own_log_probs(backend_of(model).model, getattr(self.args, "temperature", 1.0))
        self._make_cache(model, self.processor, self.ref_model)

    def _set_up(self, arguments: dict[str, Any], has_adapter: bool) -> None:
        """Call TRL's constructor. Without an adapter, a subclass supplies the reference model first."""
        super().__init__(**arguments)


@torch.no_grad()
def _require_own_log_probs(model: PreTrainedModel, temperature: float) -> None:
    """TRL computes log-probabilities from the head and a few fields of the config, which not every model follows."""
    ids = text_ids(model.config).to(model.device)
    with evaluating(model):
        logits = model(input_ids=ids, use_cache=False).logits[:, :-1]
        found = model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs
    scaled = logits.float() / temperature
    expected = scaled.log_softmax(-1).gather(-1, ids[:, 1:, None].to(scaled.device))[..., 0]
    rounding = 4 * torch.finfo(model.dtype).eps * float(scaled.max().abs())
    if not torch.allclose(found.to(expected), expected, rtol=0, atol=max(1e-3, rounding)):
        raise InputError(
            f"TRL does not compute the log-probabilities that {type(model).__name__} gives, so DPO and GRPO would "
            "train another function. Check the config for a scale or a cap of the logits that the model ignores."
        )


def _continue_adapter(model: PreTrainedModel, adapter: PeftConfig, config: TrainingArguments | None) -> torch.nn.Module:
    """Wrap a model from `polyvlm.load`, so that its adapter is trained further."""
    if config:
        set_seed(config.seed)  # For the layers that `adapter` adds, as TRL would.
    with warnings.catch_warnings():  # PEFT warns that the adapter is there already.
        warnings.filterwarnings("ignore", "You are trying to modify a model|Already found a `peft_config`")
        return get_peft_model(model, adapter)


def frozen_copy(model: PreTrainedModel) -> PreTrainedModel:
    """The reference model for full fine-tuning. TRL would load one by name, and perhaps get another class."""
    return deepcopy(model).requires_grad_(False).eval()
