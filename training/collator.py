"""From rows with `messages` to a batch with `labels`."""

from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from transformers import BatchFeature

from ..configs.errors import InputError, located, require_integer
from ..modeling.causal_lm import IGNORE, MEDIA_COLUMNS
from ..modeling.packing import join_rows
from ..processors.base import MultimodalProcessor, require_processor
from ..processors.messages import media_of, parse_messages
from ..processors.options import TextOptions
from ..processors.rows import Row
from .layouts import read_row


class ChatCollator:
    """A `data_collator` for `Trainer` that puts labels on exactly the assistant's replies and their end tokens.

    A row has `messages`, and may have `tools` and `chat_template_kwargs`. Its media may lie in columns such as
    `images`, as `read_dataset` takes them. A reply with `weight` 0 gets no labels.
    `max_length` cuts rows at the end, but never inside a picture, a video or a sound.

    With `packing` the rows are joined into one, without padding. The loss and the gradients stay the same.
    With `match_inference` the last reply follows the generation prompt, where the template would open it differently.
    """

    def __init__(
        self,
        processor: MultimodalProcessor,
        max_length: int | None = None,
        packing: bool = False,
        match_inference: bool = False,
    ) -> None:
        require_processor(processor)
        if max_length is not None:
            require_integer("max_length", max_length)
        self.processor, self.max_length, self.packing = processor, max_length, packing
        self.match_inference = match_inference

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
        batch["labels"][:, 0] = IGNORE  # Nothing of its own row predicts a first token.
        return pack(batch) if self.packing else batch

    def _encode(self, row: Mapping[str, Any]) -> Row:
        """One row as it will be trained on, or an `InputError`."""
        if isinstance(row, Mapping) and _needs_reading(row):
            row = read_row(row, Path.cwd())
        if not isinstance(row, Mapping) or "messages" not in row:
            raise InputError(
                "it has no `messages`. If the dataset has that column, pass `remove_unused_columns=False` to "
                "`TrainingArguments` or `SFTConfig`."
            )
        options = {"tools": row.get("tools"), **(row.get("chat_template_kwargs") or {})}
        encoded = self.processor._encode_conversation(
            row["messages"], for_training=True, match_inference=self.match_inference, **options
        )
        _check_weights(row["messages"])
        if not any(encoded.in_reply[1:]):
            raise InputError("it has no reply to learn. Add an assistant message whose `weight` is not 0.")
        if self.max_length is None:
            return encoded
        first, end = encoded.in_reply.index(True, 1), encoded.boundary_before(self.max_length)
        if first >= end:
            raise InputError(
                f"its first reply begins after {first} tokens, so `max_length`={self.max_length} leaves no label. "
                "Raise `max_length`, or use fewer or smaller pictures and frames."
            )
        return encoded.cut(0, end)


def _needs_reading(row: Mapping[str, Any]) -> bool:
    """Whether the row has `tools` as JSON text, or media in a column that its messages do not hold already."""
    listed = {name.removesuffix("s") for name in MEDIA_COLUMNS if _is_given(row.get(name))}
    if listed and "messages" in row:
        listed -= {media.modality for media in media_of(parse_messages(row["messages"])) if media.source is not None}
    return bool(listed) or isinstance(row.get("tools"), str)


def _is_given(value: Any) -> bool:
    return len(value) > 0 if isinstance(value, Sized) else value is not None


def _check_weights(messages: Sequence[Mapping[str, Any]]) -> None:
    for index, message in enumerate(messages):
        if message.get("weight") not in (None, 0, 1):
            raise InputError(f"message {index}: its `weight` is {message['weight']!r}. Use the number 0 or 1.")


def pack(batch: BatchFeature) -> BatchFeature:
    """A batch that is padded on the right, as one row whose positions start again with each sample."""
    per_token = {name: batch[name] for name in ("input_ids", "mm_token_type_ids", "labels")}
    batch.update(join_rows(batch.pop("attention_mask"), per_token))
    return batch
