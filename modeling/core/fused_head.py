"""TRL's fused head, which calls the backbone and reads the head's weight in the place of our `forward`."""

from typing import Any

from ...utils.errors import InputError
from .prompts import IGNORE


def before_fused_head(model: Any, args: object, kwargs: dict[str, Any]) -> None:
    """A forward pre-hook. It refuses labels on placeholders, which `SFTTrainer`'s default collator writes."""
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
    if hasattr(model.lm_head, "unshard"):
        model.lm_head.unshard()  # FSDP averages a gradient over the processes only for weights that it gathered itself.


vars(before_fused_head)["is_optimization"] = True  # It is our own, so `is_watched` passes over it.
