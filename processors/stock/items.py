"""The items of a sequence, and a batch's inputs for them, as a stock processor makes them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...utils.errors import InputError
from ..core.sequences import Item, Span, TokenSequence, join_items
from .calls import Source, audio_preprocessor, call
from .check import Check

_SHORT_AUDIO = 5  # Seconds. No feature extractor cuts a clip this short.


@dataclass(eq=False)
class StockItem(Item):
    """`inputs` are all that the stock processor gives for `sources`, even after some of `tensors` were removed.

    There is one source, unless the processor treats an item differently when it has company.
    """

    sources: list[Source]
    inputs: dict[str, Any]

    @property
    def length(self) -> int:
        return sum(span.length for span in self.spans)


def item_of(check: Check, sources: Sequence[Source], output: dict[str, Any]) -> StockItem:
    """The item for all `sources` of one prompt, from the stock processor's `output` for that."""
    ids, counted, spans = output["input_ids"][0].tolist(), set(), []
    for modality in dict.fromkeys(source.modality for source in sources):
        index = check.layout(modality).placeholder_id
        if index not in ids:
            raise InputError(f"the {modality} is too short or too small for even one token. Use a larger one.")
        token = check.stock.tokenizer.convert_ids_to_tokens(index)
        spans.append(Span(modality, token, 0 if index in counted else ids.count(index)))
        counted.add(index)
    inputs = check.split(output, sources)[1]
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    return StockItem("", spans, tensors, list(sources), inputs)


def item_alone(check: Check, source: Source) -> StockItem:
    return item_of(check, [source], call(check.stock, [check.prompt_for([source])], [[source]]))


def are_independent(items: Sequence[StockItem], together: StockItem) -> bool:
    """Whether a prompt's `items` get the same placeholders and the same layout alone as `together`."""
    for name, value in together.tensors.items():
        alone = [item.tensors[name] for item in items if name in item.tensors]
        is_layout = not value.is_floating_point() and {tensor.shape[1:] for tensor in alone} == {value.shape[1:]}
        if is_layout and (joined := torch.cat(alone)).shape == value.shape and not joined.equal(value):
            return False
    return together.length == sum(item.length for item in items)


def refuse_cut_audio(check: Check, samples: np.ndarray) -> None:
    """Feature extractors silently drop what is past their limit. Then a change at the clip's end changes nothing."""
    rate = audio_preprocessor(check.stock).sampling_rate
    if len(samples) <= _SHORT_AUDIO * rate:
        return
    changed = samples.copy()
    changed[-rate // 4 :] += np.float32(0.25) * np.sin(np.arange(len(changed[-rate // 4 :]), dtype=np.float32))
    if item_alone(check, Source("audio", samples, {})) == item_alone(check, Source("audio", changed, {})):
        raise InputError(
            f"the audio lasts {len(samples) / rate:.0f} s, and this model would hear only its start. Split it into "
            "shorter parts, or for a video pass `use_audio_in_video=False`."
        )


def refuse_lost_inputs(items: Sequence[StockItem], together: Mapping[str, Any]) -> None:
    """Some processors write the pixels of images and videos under one name, so that one replaces the other."""
    for name, value in together.items():
        alone = [item.inputs[name] for item in items if name in item.inputs]
        if isinstance(value, torch.Tensor) and value.numel() < sum(tensor.numel() for tensor in alone):
            kinds = " and ".join(sorted({modality for item in items for modality in item.modalities}))
            raise InputError(f"this model's processor loses part of `{name}` with {kinds} together. Use one kind.")


def media_inputs(check: Check, sequences: Sequence[TokenSequence]) -> dict[str, Any]:
    """The inputs for the items of a batch, without the tensors that were removed from them."""
    rows = [[item for item in sequence.items if isinstance(item, StockItem)] for sequence in sequences]
    items = [item for row in rows for item in row]
    removed = {name for item in items for name, value in item.inputs.items() if isinstance(value, torch.Tensor)}
    removed -= {name for item in items for name in item.tensors}
    if all(item.inputs.keys() <= removed for item in items):
        return {}
    if len(rows) == len(items) == 1:
        inputs = items[0].inputs
    else:
        if all(len(item.sources) == 1 and check.joins_on_first_axis(item.sources[0].modality) for item in items):
            with suppress(RuntimeError):  # These have different shapes after all, so they need the stock padding.
                return join_items(items)
        inputs = check.media_inputs([[source for item in row for source in item.sources] for row in rows])
        refuse_lost_inputs(items, inputs)
    return {name: value for name, value in inputs.items() if name not in removed}


def token_inputs(
    check: Check, sequences: Sequence[TokenSequence], length: int, side: str
) -> dict[str, list[torch.Tensor]]:
    """The per-token inputs of each sequence. Padding counts as text, and a generated token as the prompt's last."""
    inputs: dict[str, list[torch.Tensor]] = {}
    for name in dict.fromkeys(name for sequence in sequences for name in sequence.token_inputs):
        known = [sequence.token_inputs[name] for sequence in sequences if name in sequence.token_inputs]
        shape = [max(sizes) for sizes in zip(*(values.shape[1:] for values in known), strict=True)]
        for sequence in sequences:
            count = len(sequence.ids)
            row = known[0].new_zeros(max(length, count), *shape)
            row[:] = check.text_values.get(name, 0)
            if (values := sequence.token_inputs.get(name)) is not None:
                values = values[torch.arange(count).clamp(max=len(values) - 1)]
                start = len(row) - count if side == "left" else 0
                row[(slice(start, start + count), *map(slice, values.shape[1:]))] = values
            inputs.setdefault(name, []).append(row)
    return inputs
