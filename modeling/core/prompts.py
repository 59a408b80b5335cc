"""Turning a pipeline's batch, a training batch or a right-padded batch into prompts for `generate`."""

from typing import Any

import torch
from torch import nn

from ...configs.base import TOKEN_TYPES, count_name
from ...utils.errors import InputError
from ..layers.packing import AttentionMask, is_padding_mask

IGNORE = -100
_PER_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "mm_token_type_ids")


def join_sequence_media(kwargs: dict[str, Any]) -> None:
    """Replace `sequence_media`, which has the media inputs of each chat of a pipeline's batch, by the batch's."""
    per_sequence = kwargs.pop("sequence_media", [])
    per_sequence = [per_sequence] if isinstance(per_sequence, dict) else per_sequence
    for name in {name for inputs in per_sequence for name in inputs}:
        values = [inputs[name] for inputs in per_sequence if name in inputs]
        if name in map(count_name, TOKEN_TYPES):
            values = [inputs.get(name, torch.zeros_like(values[0])) for inputs in per_sequence]
        kwargs[name] = torch.cat(values)


def cut_before_reply(kwargs: dict[str, Any], labels: torch.Tensor, token_types: torch.Tensor, pad_id: int) -> None:
    """End each sequence before its last labelled reply, and pad it on the left. `Seq2SeqTrainer` needs this."""
    ids, in_reply = kwargs["input_ids"], (labels != IGNORE) | (token_types > 0)
    columns = torch.arange(ids.shape[1], device=ids.device)
    last_label = ((labels != IGNORE) * columns).amax(-1, keepdim=True)
    starts = in_reply & ~nn.functional.pad(in_reply, (1, -1)) & (columns <= last_label)
    in_prompt = (columns < (starts * columns).amax(-1, keepdim=True)) | (last_label == 0)
    mask = in_prompt if kwargs.get("attention_mask") is None else in_prompt & kwargs["attention_mask"].bool()
    if kwargs.get("position_ids") is not None or (mask.sum(-1) < 2).any() or token_types[~in_prompt].any():
        raise InputError(
            "with `labels`, as under `predict_with_generate`, the prompt is what comes before the last reply. That "
            "needs unpacked examples with labels on the replies only, and no media from that reply on."
        )
    kwargs |= {
        "input_ids": ids.masked_fill(~mask, pad_id),
        "attention_mask": mask.long(),
        "mm_token_type_ids": token_types,
    }
    move_padding_left(kwargs)
    kwargs |= {name: kwargs[name][:, -int(mask.sum(-1).max()) :] for name in _PER_TOKEN if kwargs.get(name) is not None}


def move_padding_left(kwargs: dict[str, Any]) -> None:
    """Make every sequence end in the last column, from which `generate` continues."""
    mask: AttentionMask = kwargs.get("attention_mask")
    if not is_padding_mask(mask) or mask[:, -1].all():
        return
    if kwargs.get("position_ids") is not None or (kwargs.get("cache") is not None and kwargs["cache"].get_seq_length()):
        raise InputError("a sequence that ends in padding cannot go on. Pass `padding_side='left'` to the processor.")
    order = mask.long().argsort(dim=1, stable=True)
    rows = torch.arange(len(mask), device=mask.device)[:, None]
    for name in _PER_TOKEN:
        if kwargs.get(name) is not None:
            kwargs[name] = kwargs[name][rows, order]
