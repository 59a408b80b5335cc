"""Keeping TRL's own trainers from learning the wrong thing with a model of ours."""

import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from transformers import ProcessorMixin

from ...configs.base import TOKEN_TYPES
from ...utils.errors import InputError
from .prompts import IGNORE

_FILES = r"s?([_ -]?(path|file|file_?name|url)s?)?"
_NEVER_READ = re.compile(rf"(video|audio|sound|rejected_(image|video|audio)){_FILES}", re.IGNORECASE)
_IMAGES = re.compile(rf"(image|img|picture|photo){_FILES}", re.IGNORECASE)
_CONVERSATIONS = ("messages", "prompt", "completion", "chosen", "rejected")
REMEDY = (
    "Train with `polyvlm.DPOTrainer` or `polyvlm.GRPOTrainer`, or give `SFTTrainer` "
    "`data_collator=polyvlm.ChatCollator(processor)` and `remove_unused_columns=False` in its config."
)


def join_trainer(model: Any, constructor: Mapping[str, Any]) -> None:
    """`constructor` has the variables of the trainer that is taking `model`."""
    trainer = constructor.get("self")
    if trainer is None or not hasattr(trainer, "train_dataset"):
        return
    has_own_collator = not getattr(trainer.data_collator, "__module__", "").startswith("trl.")
    if not getattr(trainer, "reads_all_media", has_own_collator and not trainer.args.remove_unused_columns):
        others = trainer.eval_dataset
        for dataset in (trainer.train_dataset, *(others.values() if isinstance(others, Mapping) else [others])):
            # Packing has removed the columns by now, and only the constructor's first row still shows them.
            sample = constructor.get("dataset_sample", {}) if dataset is trainer.train_dataset else {}
            _refuse_dropped_media(dataset, sample, isinstance(trainer.processing_class, ProcessorMixin))

    reference = getattr(trainer, "ref_model", None)
    if reference is not None and constructor.get("ref_model") is None and type(reference) is not type(model):
        # Where `AutoConfig` is transformers', TRL has loaded its class, which does not take our processor's output.
        trainer.ref_model = deepcopy(model).eval()


def _refuse_dropped_media(dataset: Any, sample: Mapping[str, Any], has_processor: bool) -> None:
    stored = getattr(dataset, "column_names", None) or ()
    names = dict.fromkeys((*sample, *stored))
    has_images = "image" in names or "images" in names
    table = getattr(dataset, "data", None)
    for name in (name for name in names if _NEVER_READ.fullmatch(name) or (_IMAGES.fullmatch(name) and not has_images)):
        if table is None or name not in stored or any(cell.as_py() for cell in table.column(name)):
            raise InputError(
                f"TRL would drop the column `{name}` and train without its media. {REMEDY} If the model is not meant "
                f"to get it, rename it to `_{name}`."
            )
    if not has_processor:
        columns = [name for name in _CONVERSATIONS if name in stored and table is not None]
        if any(map(_has_media_part, (sample, *(dataset.select_columns(columns) if columns else ())))):
            raise InputError("a bare tokenizer would drop the media in the messages. Pass the processor instead.")


def _has_media_part(row: Mapping[str, Any]) -> bool:
    def entries(value: object) -> Iterable[Mapping[str, Any]]:
        return (one for one in value if isinstance(one, Mapping)) if isinstance(value, list) else ()

    parts = (
        part for name in _CONVERSATIONS for turn in entries(row.get(name)) for part in entries(turn.get("content"))
    )
    return any(str(part.get("type")).removesuffix("_url").removeprefix("input_") in TOKEN_TYPES for part in parts)


def before_fused_head(model: Any, args: object, kwargs: dict[str, Any]) -> None:
    """TRL replaces `forward` by one that calls the backbone and reads the head's weight. Only a hook sees that call."""
    if not kwargs.get("fused_lm_head"):
        return
    labels, token_types = kwargs.get("labels"), kwargs.get("mm_token_type_ids")
    if token_types is None and kwargs.get("input_ids") is not None:  # transformers' processors give none.
        token_types = model.base_model.find_spans(kwargs["input_ids"], ())
    if labels is not None and token_types is not None and (labels[token_types > 0] != IGNORE).any():
        raise InputError(
            f"`labels` covers the placeholders of the media, which the model would learn to write. {REMEDY}"
        )
    if hasattr(model.lm_head, "unshard"):
        model.lm_head.unshard()  # FSDP averages a gradient over the processes only for weights that it gathered itself.


vars(before_fused_head)["is_optimization"] = True  # It is our own, so `is_watched` passes over it.
