"""From rows with `messages` to a batch with `labels`."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import BatchFeature

from ..configs.errors import InputError, located, require_integer
from ..modeling.causal_lm import IGNORE
from ..processors.base import MultimodalProcessor, require_processor
from ..processors.options import TextOptions
from ..processors.rows import Row


class ChatCollator:
    """A `data_collator` for `Trainer` that puts labels on exactly the assistant's replies and their end tokens.

    A row has `messages`, and may have `tools` and `chat_template_kwargs`. A reply with `weight` 0 gets no labels.
    `max_length` cuts rows at the end, but never inside a picture or a video.
    """

    def __init__(self, processor: MultimodalProcessor, max_length: int | None = None, packing: bool = False) -> None:
        require_processor(processor)
        if packing:
            raise NotImplementedError("Packing is not supported. Leave `packing` False to pad the rows instead.")
        if max_length is not None:
            require_integer("max_length", max_length)
        self.processor, self.max_length = processor, max_length

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> BatchFeature:
        if not rows:
            raise InputError("the batch is empty. Pass at least one row.")
        encoded = []
        for index, row in enumerate(rows):
            with located(f"row {index} of the batch"):
                encoded.append(self._encode(row))
        options = TextOptions(padding_side="right", return_tensors="pt")
        batch = options.batch(encoded, self.processor.tokenizer, with_replies=True)
        batch["labels"] = batch["input_ids"].masked_fill(batch.pop("assistant_masks") == 0, IGNORE)
        return batch

    def _encode(self, row: Mapping[str, Any]) -> Row:
        if not isinstance(row, Mapping) or "messages" not in row:
            raise InputError(
                "it has no `messages`. If the dataset has that column, pass `remove_unused_columns=False` to "
                "`TrainingArguments`."
            )
        options = {"tools": row.get("tools"), **(row.get("chat_template_kwargs") or {})}
        encoded = self.processor._encode_conversation(row["messages"], for_training=True, **options)
        if not any(encoded.in_reply):
            raise InputError("it has no reply to learn. Add an assistant message whose `weight` is not 0.")
        if self.max_length is None:
            return encoded
        first = encoded.in_reply.index(True)
        if first >= self.max_length:
            raise InputError(
                f"its first reply begins after {first} tokens, so `max_length`={self.max_length} leaves no label. "
                "Raise `max_length`, or use fewer or smaller pictures and frames."
            )
        return encoded.cut(0, encoded.boundary_before(self.max_length))
