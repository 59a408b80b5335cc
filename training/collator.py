"""From examples with `messages` to a batch with `labels`."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import BatchFeature

from ..data.layouts import complete_example, options_of
from ..modeling.core.prompts import IGNORE
from ..modeling.layers.packing import pack
from ..processors.conversion import as_multimodal
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.sequences import TokenSequence
from ..processors.stock.processor import StockProcessor
from ..utils.errors import InputError, located, require_integer


class ChatCollator:
    """A `data_collator` for `Trainer` that puts labels on exactly the assistant's replies and their end tokens.

    An example has `messages`, and may have `tools` and `chat_template_kwargs`. Its media may lie in columns such as
    `images`, as `read_dataset` takes them. A reply with `weight` 0 gets no labels.

    Args:
        processor: The model's processor.
        max_length: Cut examples after this many tokens, or before the media that this would split.
        packing: Join a batch's examples into one sequence without padding. The gradients stay the same. Only
            polyvlm's own classes take this.
        match_inference: Let the last reply follow the prompt that inference uses. With False it keeps the form that
            the template gives a finished conversation, which differs in some families.

    Example:
        >>> Trainer(model, arguments, polyvlm.ChatCollator(processor), polyvlm.read_dataset("data.jsonl")).train()
    """

    def __init__(
        self,
        processor: MultimodalProcessor,
        max_length: int | None = None,
        packing: bool = False,
        match_inference: bool = True,
    ) -> None:
        processor = as_multimodal(processor)
        if packing and isinstance(processor, StockProcessor):
            raise InputError(
                "packing is not shown to keep examples apart in transformers' own classes, which "
                f"{type(processor.stock).__name__} belongs to. Turn packing off."
            )
        if max_length is not None:
            require_integer("max_length", max_length)
        self.processor, self.max_length, self.packing = processor, max_length, packing
        self.match_inference = match_inference

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> BatchFeature:
        """The model's inputs, with `labels`, for the examples of one batch."""
        if not rows:
            raise InputError("the batch is empty. Pass at least one example.")
        encoded = []
        for index, example in enumerate(rows):
            with located(f"example {index} of the batch"):
                encoded.append(self.encode(example).truncated(self.max_length))
        batch = self.processor.collate(encoded, "right", with_replies=True)
        batch["labels"] = batch["input_ids"].masked_fill(batch.pop("assistant_masks") == 0, IGNORE)
        batch["labels"][:, 0] = IGNORE  # No token of the same example precedes the first one.
        return _packed(batch, self.processor.token_input_names) if self.packing else batch

    def encode(self, example: Mapping[str, Any]) -> TokenSequence:
        """One example with its replies marked, before `max_length` cuts it."""
        if "messages" not in (example := complete_example(example)):
            raise InputError(
                "it has no `messages`. If the dataset has that column, pass `remove_unused_columns=False` to "
                "`TrainingArguments` or `SFTConfig`."
            )
        encoded = self.processor.encode_conversation(
            example["messages"], for_training=True, match_inference=self.match_inference, **options_of(example)
        )
        if not any(encoded.in_reply[1:]):
            raise InputError("it has no reply to learn. Add an assistant message whose `weight` is not 0.")
        return encoded


def _packed(batch: BatchFeature, token_input_names: Sequence[str]) -> BatchFeature:
    """A batch that is padded on the right, as one sequence whose positions start again with each example."""
    per_token = {name: batch[name] for name in ("input_ids", *token_input_names, "labels") if name in batch}
    batch.update(pack(batch.pop("attention_mask"), per_token))
    return batch
