"""Checking that each sequence's spans and media agree, and writing the features into the spans."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...configs.base import TOKEN_TYPES, count_name
from ...utils.errors import InputError
from ..layers.packing import AttentionMask, is_padding_mask

Features = dict[str, list[torch.Tensor]]  # Per modality, one (tokens, width) tensor per item, in prompt order.
MediaInputs = Mapping[str, torch.Tensor]  # The processor's pixels or audio, with the tensors that describe them.
EncoderOutputs = Mapping[str, BaseModelOutputWithPooling]  # Per modality.


def features_of(encoder_outputs: EncoderOutputs) -> Features:
    features = {}
    for modality, output in encoder_outputs.items():
        items = getattr(output, "pooler_output", output)
        features[modality] = [items] if isinstance(items, torch.Tensor) and items.ndim == 2 else list(items)
    return features


def encoder_output(
    features: Sequence[torch.Tensor], tower_output: Mapping[str, Any] | None = None
) -> BaseModelOutputWithPooling:
    """What `get_<modality>_features` returns: the tower's output, with each item's features in `pooler_output`."""
    return BaseModelOutputWithPooling(**{**(tower_output or {}), "pooler_output": features})


def require_layout(consistent: bool, modality: str) -> None:
    if not consistent:
        raise InputError(
            f"the {modality} input does not fit this model and the inputs that describe it, or came without those. "
            "Pass the whole output of this checkpoint's processor."
        )


def as_tiles(pixels: torch.Tensor, count: int, shape: tuple[int, int], modality: str) -> torch.Tensor:
    """`pixels`, whose tiles may be flattened, as (count, 3, height, width)."""
    require_layout(pixels.shape in ((count, 3, *shape), (count, 3 * shape[0] * shape[1])), modality)
    return pixels.reshape(count, 3, *shape)


def without_padding(token_types: torch.Tensor | None, mask: AttentionMask) -> torch.Tensor | None:
    """Padding is never a span. Token types that were derived from the ids mark it where it has a placeholder's id."""
    if token_types is None or not is_padding_mask(mask):
        return token_types
    real = mask[:, -token_types.shape[-1] :].to(token_types.device) != 0
    return token_types * real if real.shape == token_types.shape else token_types


def check_spans(token_types: torch.Tensor, features: Features, media: MediaInputs) -> None:
    """Refuse a batch unless each sequence's placeholders match the features of that sequence's items."""
    for modality, token_type in TOKEN_TYPES.items():
        spans = (token_types == token_type).sum(-1).tolist()
        ends = [0, *accumulate(len(item) for item in features.get(modality, ()))]
        item_counts = media.get(count_name(modality))
        # transformers' processors leave out the sequences without media, so their counts do not show the owners.
        has_counts = (
            item_counts is not None and len(item_counts) == len(spans) and sum(map(int, item_counts)) == len(ends) - 1
        )
        used = 0
        for sequence, tokens in enumerate(spans):
            start = ends[used]
            if item_counts is not None and has_counts:
                used += int(item_counts[sequence])
            elif sequence == len(spans) - 1:
                used = len(ends) - 1
            else:
                while ends[used] < start + tokens and used < len(ends) - 1:
                    used += 1
            if ends[used] - start != tokens:
                raise InputError(f"sequence {sequence}: {_mismatch(modality, tokens, ends[used] - start)}")


def _mismatch(modality: str, tokens: int, features: int) -> str:
    if features == 0:
        return (
            f"it has {tokens} {modality} placeholders but no {modality}. Pass the processor's whole output; a trainer "
            "needs `data_collator=polyvlm.ChatCollator(processor)` for that, or must be `polyvlm.DPOTrainer` or "
            "`polyvlm.GRPOTrainer`."
        )
    if tokens == 0:
        return f"its {modality} has no placeholders to fill. Build the prompt and the media in one processor call."
    return (
        f"it has {tokens} {modality} placeholders, but its {modality} input gives {features} features. "
        "Pass the output of this checkpoint's processor, neither truncated nor mixed with another call's."
    )


def merge(embeddings: torch.Tensor, token_types: torch.Tensor, features: Features) -> torch.Tensor:
    """A copy of `embeddings` (batch, length, width) with each modality's features at its own positions."""
    for modality, items in features.items():
        if not items:
            continue
        values = torch.cat([item.to(embeddings.device, embeddings.dtype) for item in items])
        if values.shape[-1] != embeddings.shape[-1]:
            raise InputError(
                f"the {modality} features are {values.shape[-1]} wide, but the decoder is {embeddings.shape[-1]}. "
                f"Compute them with this model's `get_{modality}_features`."
            )
        places = (token_types == TOKEN_TYPES[modality]).to(embeddings.device)
        embeddings = embeddings.masked_scatter(places[..., None], values)
    return embeddings
