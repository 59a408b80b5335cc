"""The model classes as `import polyvlm` registers them: a family's class with what an export leaves out.

That is the optimizations, compiled decoding, our quantizers, and the checks for TRL's fused head.
"""

from collections.abc import Sequence
from typing import Any

from transformers import BitsAndBytesConfig, PreTrainedConfig

from ..utils.errors import InputError
from .core.backbone import MultimodalModel
from .core.base import MultimodalPreTrainedModel
from .core.causal_lm import MultimodalForCausalLM
from .core.prompts import IGNORE
from .layers.hooks import mark_as_ours
from .optimizations.auto_packing import AutoPacking
from .optimizations.chunked_loss import ChunkedLoss
from .optimizations.compiled_decoding import CompiledDecoding
from .optimizations.overrides import derive
from .optimizations.registry import apply_optimizations
from .optimizations.shared_prefill import SharedPrefill
from .patches import let_trainer_read
from .quantization.quantizers import requantizable


class _Extended(MultimodalPreTrainedModel):
    def post_init(self) -> None:
        super().post_init()
        apply_optimizations(self)

    @classmethod
    def from_pretrained(cls, *args: Any, config: PreTrainedConfig | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        config = requantizable(config, kwargs.get("quantization_config"))
        loaded = super().from_pretrained(*args, config=config, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        apply_optimizations(model)
        return loaded

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`to`, `float` and the like end here, also when they are called on a wrapper."""
        apply_optimizations(super()._apply(*args, **kwargs))
        return self


class ExtendedForCausalLM(AutoPacking, ChunkedLoss, SharedPrefill, CompiledDecoding, _Extended):
    def __init__(self, config: PreTrainedConfig, modalities: Sequence[str] | None = None) -> None:
        super().__init__(config, modalities)
        self.register_forward_pre_hook(_before_fused_head, with_kwargs=True)
        let_trainer_read(self.config)

    @classmethod
    def with_skip_list(cls, settings: BitsAndBytesConfig) -> BitsAndBytesConfig:
        """Our quantizers choose the modules themselves."""
        return settings


def extend(model: type[MultimodalForCausalLM]) -> type[MultimodalForCausalLM]:
    return derive(model, model, ExtendedForCausalLM)


def extend_backbone(backbone: type[MultimodalModel]) -> type[MultimodalModel]:
    return derive(backbone, backbone, _Extended)


@mark_as_ours
def _before_fused_head(model: MultimodalForCausalLM, args: object, kwargs: dict[str, Any]) -> None:
    """With `fused_lm_head=True`, TRL calls the backbone and reads the head's weight, and our `forward` does not run."""
    if not kwargs.get("fused_lm_head"):
        return
    labels, token_types = kwargs.get("labels"), kwargs.get("mm_token_type_ids")
    if token_types is None and kwargs.get("input_ids") is not None:  # transformers' processors give none.
        token_types = model.base_model.find_spans(kwargs["input_ids"], ())
    if labels is not None and token_types is not None and (labels[token_types > 0] != IGNORE).any():
        raise InputError(
            "`labels` covers the placeholders of the media, which the model would learn to write. Give `SFTTrainer` "
            "`data_collator=polyvlm.ChatCollator(processor)`, and `remove_unused_columns=False` in its config."
        )
    if unshard := getattr(model.lm_head, "unshard", None):
        unshard()  # FSDP averages a gradient over the processes only for weights that it gathered itself.
