"""The class that adds the head, the loss and `generate` to a backbone."""

import copy
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import BitsAndBytesConfig, Cache, PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling, MultimodalMoeCausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from ...configs.base import MEDIA_KEYS
from ...utils.errors import InputError
from ..layers.packing import AttentionMask, is_padding_mask
from ..layers.tracing import require_all
from .adapters import AdapterMixin, refuse_unmatched_adapter_keys
from .backbone import MultimodalModel
from .base import MultimodalPreTrainedModel, with_keywords
from .generation import MultimodalGenerationMixin
from .prompts import IGNORE
from .spans import EncoderOutputs

ItemCount = torch.Tensor | int | None  # The labelled tokens of a whole step, as `Trainer` counts them.
# What `ChatCollator` reads from an example. Naming them in `forward` keeps `Trainer` from dropping them.
EXAMPLE_COLUMNS = ("messages", "tools", "chat_template_kwargs", "system", "system_prompt", "history", *MEDIA_KEYS)


class MultimodalForCausalLM(AdapterMixin, MultimodalPreTrainedModel, MultimodalGenerationMixin):
    """A family names its `backbone_class`, `config_class` and `checkpoint_names`."""

    backbone_class: ClassVar[type[MultimodalModel]]
    base_model: MultimodalModel
    # The backbone's methods, for the modalities that it has.
    get_image_features: Callable[..., BaseModelOutputWithPooling]
    get_video_features: Callable[..., BaseModelOutputWithPooling]
    get_audio_features: Callable[..., BaseModelOutputWithPooling]
    accepts_loss_kwargs = True
    _tp_plan = {"lm_head": "colwise_gather_output"}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not hasattr(cls, "backbone_class"):
            return
        backbone = cls.backbone_class
        cls.input_modalities = [*backbone.layout_inputs, "text"]
        for name in (f"get_{modality}_features" for modality in backbone.layout_inputs):
            if not hasattr(cls, name):
                setattr(cls, name, property(attrgetter(f"base_model.{name}")))
        embeddings = f"{cls.base_model_prefix}.{backbone.parts['language'][0]}.embed_tokens.weight"
        cls._tied_weights_keys = {"lm_head.weight": embeddings}
        if "backbone_class" in cls.__dict__:
            columns = [*backbone.media_input_names(), *EXAMPLE_COLUMNS]
            cls.forward = with_keywords(cls.forward, columns)  # type: ignore[method-assign]

    def __init__(self, config: PreTrainedConfig, modalities: Sequence[str] | None = None) -> None:
        config = self.config_class.from_stock(config)
        if modalities is not None:
            config.modalities = modalities
        super().__init__(config)
        text = config.get_text_config()
        self.add_module(self.base_model_prefix, self.backbone_class(config))
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.register_load_state_dict_post_hook(refuse_unmatched_adapter_keys)
        self.post_init()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        if isinstance(settings := kwargs.get("quantization_config"), BitsAndBytesConfig):
            kwargs["quantization_config"] = cls.with_skip_list(settings)
        return super().from_pretrained(*args, **kwargs)

    @classmethod
    def with_skip_list(cls, settings: BitsAndBytesConfig) -> BitsAndBytesConfig:
        """`settings` for transformers' quantizer: it never takes the head, and by default takes only the decoder."""
        parts, settings = cls.backbone_class.parts, copy.copy(settings)
        encoders = [f"{cls.base_model_prefix}.{name}" for part in parts if part != "language" for name in parts[part]]
        skipped = encoders if settings.llm_int8_skip_modules is None else settings.llm_int8_skip_modules
        settings.llm_int8_skip_modules = [*skipped, "lm_head"]
        return settings

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.base_model.set_input_embeddings(value)

    def get_decoder(self) -> nn.Module:
        return self.base_model.get_decoder()

    def get_encoder(self, modality: str | None = None) -> nn.Module:
        """Without a modality, the model itself. PEFT would take anything else for the encoder of a seq2seq model."""
        return self if modality is None else self.base_model.get_encoder(modality)

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: AttentionMask = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        mm_token_type_ids: torch.Tensor | None = None,
        mm_encoder_outputs: EncoderOutputs | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | torch.Tensor = 0,
        skip_logits: bool | None = None,
        **kwargs: Any,
    ) -> MultimodalMoeCausalLMOutputWithPast:
        """Take the processor's output and return logits and, with `labels`, the causal loss.

        In training with labels the head runs on the labelled positions only and `logits` is None, unless
        `skip_logits` is False.
        """
        _refuse_raw_columns(kwargs)
        targets = _targets(labels, kwargs.pop("shift_labels", None))
        num_items = kwargs.pop("num_items_in_batch", None)
        training = self.training and targets is not None
        skip_logits = targets is not None and (training if skip_logits is None else skip_logits)
        kwargs |= {"input_ids": input_ids, "inputs_embeds": inputs_embeds, "mm_token_type_ids": mm_token_type_ids}
        kwargs |= {"attention_mask": attention_mask, "position_ids": position_ids, "cache": cache}
        kwargs["use_cache"] = False if training and use_cache is None and cache is None else use_cache
        if skip_logits and targets is not None:
            kwargs, targets = self.inputs_for_loss(kwargs, targets)

        outputs = dict(self.base_model(**kwargs, mm_encoder_outputs=mm_encoder_outputs, return_dict=True))
        hidden = outputs.pop("last_hidden_state")
        logits = None if skip_logits else self._score(slice_logits_to_keep(hidden, logits_to_keep))
        loss = aux_loss = None
        if targets is not None:
            loss = self.causal_loss(hidden, targets.to(hidden.device), num_items, logits, logits_to_keep)
        if outputs.get("router_logits"):
            aux_loss = self._balance_loss(outputs["router_logits"], kwargs["attention_mask"], hidden)
            loss = self._add_balance_loss(loss, aux_loss, targets, num_items)
        return MultimodalMoeCausalLMOutputWithPast(loss=loss, aux_loss=aux_loss, logits=logits, **outputs)

    def inputs_for_loss(self, inputs: dict[str, Any], targets: torch.Tensor) -> tuple[dict[str, Any], torch.Tensor]:
        """The backbone's inputs and the targets for a call that returns no logits. An override may rearrange them."""
        return inputs, targets

    def _score(self, hidden: torch.Tensor) -> torch.Tensor:
        scaling = getattr(self.config.get_text_config(), "logits_scaling", None)
        return self.lm_head(hidden) if scaling is None else self.lm_head(hidden) / scaling

    def causal_loss(
        self,
        hidden: torch.Tensor,
        targets: torch.Tensor,
        num_items: ItemCount,
        logits: torch.Tensor | None,
        logits_to_keep: int | torch.Tensor,
    ) -> torch.Tensor:
        """The loss at the labelled positions. It reuses `logits` if they cover every position."""
        if targets.shape != hidden.shape[:2]:
            raise InputError(f"`labels` has the shape {list(targets.shape)}, but the prompt {list(hidden.shape[:2])}.")
        if hidden.is_meta:  # The number of labels is unknown there.
            return self._loss_from_logits(self._score(hidden), targets, num_items)
        labelled = targets != IGNORE
        if logits is None or not isinstance(logits_to_keep, int) or logits_to_keep != 0:
            return self.loss_from_states(hidden[labelled], targets[labelled], num_items)
        return self._loss_from_logits(logits[labelled.to(logits.device)], targets[labelled], num_items)

    def loss_from_states(self, hidden: torch.Tensor, targets: torch.Tensor, num_items: ItemCount) -> torch.Tensor:
        """The loss for the labelled positions' states, (tokens, width)."""
        return self._loss_from_logits(self._score(hidden), targets, num_items)

    def _loss_from_logits(self, logits: torch.Tensor, targets: torch.Tensor, num_items: ItemCount) -> torch.Tensor:
        return self.loss_function(logits, None, logits.size(-1), shift_labels=targets, num_items_in_batch=num_items)

    def _add_balance_loss(
        self, loss: torch.Tensor | None, aux_loss: torch.Tensor, targets: torch.Tensor | None, num_items: ItemCount
    ) -> torch.Tensor | None:
        if loss is None or targets is None:
            return None
        # Under gradient accumulation each batch adds its share, as it does of the main loss.
        share = 1 if num_items is None else int((targets != IGNORE).sum()) / int(num_items)
        return loss + self.config.get_text_config().router_aux_loss_coef * share * aux_loss.to(loss.device)

    def _balance_loss(
        self, router_logits: Sequence[torch.Tensor], mask: AttentionMask, hidden: torch.Tensor
    ) -> torch.Tensor:
        """The load-balancing loss of a decoder with experts, over the tokens that are not padding."""
        if hidden.requires_grad and self.is_activation_checkpointing and not router_logits[-1].requires_grad:
            raise InputError("reentrant checkpointing gives the routers' loss no gradient. Pass `use_reentrant=False`.")
        real = mask[:, -hidden.shape[1] :] if is_padding_mask(mask) else None
        top_k = self.config.get_text_config().num_experts_per_tok
        return load_balancing_loss_func(tuple(router_logits), router_logits[0].shape[-1], top_k, real)  # type: ignore[arg-type, return-value]


def _refuse_raw_columns(kwargs: Mapping[str, object]) -> None:
    if raw := [name for name in EXAMPLE_COLUMNS if kwargs.get(name) is not None]:
        raise InputError(f"the model got raw `{raw[0]}`. Pass examples through the processor or `ChatCollator` first.")


def _targets(labels: torch.Tensor | None, shifted: torch.Tensor | None) -> torch.Tensor | None:
    """For each position, the id that it should predict."""
    if shifted is not None or labels is None:
        return shifted
    targets = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE)
    message = "no token of the batch has a label, so there is nothing to learn. Check for cut-off replies."
    require_all((targets != IGNORE).any(), message)
    return targets
