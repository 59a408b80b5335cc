"""One tokenized prompt with its media, and padding such sequences into a batch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from transformers import BatchFeature
from transformers.utils.chat_template_utils import Chat

from ...configs.base import count_name
from ...utils.errors import InputError


class Span(NamedTuple):
    """A run of the placeholder `token` that features of `modality` will fill."""

    modality: str
    token: str
    length: int


@dataclass
class Item:
    """An image, video or audio clip, ready for the model.

    `text` replaces the item's marker and holds one `SPAN` mark for each of `spans`. `tensors` are model inputs that
    are joined with other items' along the first axis. They alone decide the item's features.
    """

    text: str
    spans: list[Span]
    tensors: dict[str, torch.Tensor]

    @property
    def modalities(self) -> set[str]:
        """The modalities of its spans. A video with audio has two."""
        return {span.modality for span in self.spans}

    def __eq__(self, other: object) -> bool:
        """Whether both give the same features."""
        return (
            isinstance(other, Item)
            and self.tensors.keys() == other.tensors.keys()
            and all(_equal(tensor, other.tensors[name]) for name, tensor in self.tensors.items())
        )


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or first.equal(second)


@dataclass
class TokenSequence:
    """A tokenized prompt. The first three lists have an entry for each token, and the other two for each item.

    `token_inputs` are what a stock processor returned for each token of the prompt, such as `token_type_ids`.
    """

    ids: list[int] = field(default_factory=list)
    token_types: list[int] = field(default_factory=list)
    in_reply: list[bool] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    extents: list[range] = field(default_factory=list)
    token_inputs: dict[str, torch.Tensor] = field(default_factory=dict, compare=False)

    def extend(self, ids: list[int], token_type: int = 0, in_reply: bool = False) -> None:
        self.ids += ids
        self.token_types += [token_type] * len(ids)
        self.in_reply += [in_reply] * len(ids)

    def extended(self, ids: Sequence[int]) -> "TokenSequence":
        """A copy that ends with the generated `ids`."""
        longer = replace(self, ids=[*self.ids], token_types=[*self.token_types], in_reply=[*self.in_reply])
        longer.extend([*ids], in_reply=True)
        return longer

    def boundary_before(self, position: int) -> int:
        """`position`, or the start of the item that it would cut in two."""
        return next((extent.start for extent in self.extents if position in extent), position)

    def truncated(self, max_length: int | None) -> "TokenSequence":
        """For training: at most `max_length` tokens, ending before any item that they would split."""
        if max_length is None:
            return self
        first, end = self.in_reply.index(True, 1), self.boundary_before(max_length)
        if first >= end:
            raise InputError(
                f"its first reply begins after {first} tokens, so `max_length`={max_length} leaves no label. "
                "Raise `max_length`, or use fewer or smaller images and frames."
            )
        return self.cut(0, end)

    def cut(self, start: int, stop: int) -> "TokenSequence":
        """Tokens `start` to `stop`, with the items that lie wholly among them."""
        kept = [index for index, extent in enumerate(self.extents) if start <= extent.start and extent.stop <= stop]
        return TokenSequence(
            self.ids[start:stop],
            self.token_types[start:stop],
            self.in_reply[start:stop],
            [self.items[index] for index in kept],
            [range(self.extents[index].start - start, self.extents[index].stop - start) for index in kept],
            {name: values[min(start, len(values) - 1) : stop] for name, values in self.token_inputs.items()},
        )


class ModelInputs(BatchFeature):
    """A `BatchFeature` that a pipeline can batch with those of chats that have other media, or none.

    A pipeline adds the chat under `text`, and then requires all samples to have the same keys. So at that point the
    media moves under the key `sequence_media`. The pipeline collects its values in a list, and `generate` joins them.
    """

    def __setitem__(self, key: str, value: object) -> None:
        if key == "text" and isinstance(value, Chat):
            names = self.keys() - {"input_ids", "attention_mask", "mm_token_type_ids"}
            self.data["sequence_media"] = {name: self.data.pop(name) for name in names}
        super().__setitem__(key, value)


def join_items(items: Sequence[Item]) -> dict[str, torch.Tensor]:
    names = dict.fromkeys(name for item in items for name in item.tensors)
    return {name: torch.cat([item.tensors[name] for item in items if name in item.tensors]) for name in names}


def _padded(values: Sequence[int], length: int, side: str, filler: int = 0) -> list[int]:
    padding = [filler] * (length - len(values))
    return [*padding, *values] if side == "left" else [*values, *padding]


def pad_tokens(
    sequences: Sequence[TokenSequence],
    pad_id: int,
    length: int,
    side: str,
    return_tensors: str | None,
    with_replies: bool,
) -> dict[str, Any]:
    """The ids and the masks of `sequences`, of which those shorter than `length` are padded on `side`."""
    if side not in ("left", "right"):
        raise InputError(f"`padding_side` is {side!r}. Use 'left' or 'right'.")
    data = {
        "input_ids": [_padded(sequence.ids, length, side, pad_id) for sequence in sequences],
        "attention_mask": [_padded([1] * len(sequence.ids), length, side) for sequence in sequences],
    }
    if return_tensors is not None and len(set(map(len, data["input_ids"]))) > 1:
        raise InputError("the sequences differ in length and cannot form a tensor. Pass `padding=True`.")
    if with_replies:
        data["assistant_masks"] = [_padded([*map(int, sequence.in_reply)], length, side) for sequence in sequences]
    return data


def pad_sequences(
    sequences: Sequence[TokenSequence],
    pad_id: int,
    length: int,
    side: str,
    return_tensors: str | None = "pt",
    with_replies: bool = False,
) -> BatchFeature:
    """The inputs of one of polyvlm's families for `sequences`."""
    data = pad_tokens(sequences, pad_id, length, side, return_tensors, with_replies)
    data["mm_token_type_ids"] = [_padded(sequence.token_types, length, side) for sequence in sequences]
    owned = [Counter(modality for item in sequence.items for modality in item.modalities) for sequence in sequences]
    for modality in sorted(set().union(*owned)):
        data[count_name(modality)] = torch.tensor([counts[modality] for counts in owned])
    items = [item for sequence in sequences for item in sequence.items]
    return ModelInputs(data | join_items(items), tensor_type=return_tensors)
