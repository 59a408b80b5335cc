"""`polyvlm.DPOTrainer`."""

from collections.abc import Sequence
from typing import Any

import trl
from datasets import Dataset
from transformers import BatchFeature

from ...data.pairs import complete_pair, is_same_media
from ...modeling.core.prompts import IGNORE
from ...processors.core.messages import Media, media_of, parse_messages
from ...processors.core.sequences import TokenSequence
from ...utils.errors import located
from ..feature_cache import ItemCollator
from .base import MediaTrainer, frozen_copy


class PreferenceCollator(ItemCollator):
    """A batch as TRL's loss takes it: all chosen conversations, then all rejected ones."""

    def __call__(self, rows: Sequence[Any]) -> BatchFeature:
        pairs = []
        for index, row in enumerate(rows):
            with located(f"example {index} of the batch"):
                pairs.append([sequence.truncated(self.max_length) for sequence in self.sequences(row)])
        batch = super().__call__([pair[side] for side in (0, 1) for pair in pairs])
        batch["completion_mask"] = (batch.pop("labels") != IGNORE).long()
        return batch

    def sequences(self, example: object) -> list[TokenSequence]:
        pair = complete_pair(example)
        chosen, rejected = parse_messages(pair["messages"]), parse_messages(pair["rejected_messages"])
        loaded = media_of(chosen)

        def shared(part: str | Media) -> str | Media:
            """The same item of the chosen conversation, if it has one, so that its file is prepared once."""
            return next((media for media in loaded if isinstance(part, Media) and is_same_media(media, part)), part)

        rejected = [message | {"content": list(map(shared, message["content"]))} for message in rejected]
        options = {name: pair.get(name) for name in ("tools", "chat_template_kwargs")}
        return [self.encode(options | {"messages": messages}) for messages in (chosen, rejected)]


class DPOTrainer(MediaTrainer, trl.DPOTrainer):
    """TRL's `DPOTrainer`, with the same arguments, for examples with images, video and audio.

    A row has `chosen` and `rejected` in TRL's, LLaMA-Factory's or ms-swift's layout. Its media lies in the messages or
    in the columns `images`, `videos` and `audios`. A frozen encoder sees it once, for both replies and both models.
    Pairs are not cut unless `max_length` differs from TRL's default of 1,024, which one image can fill.

    Example:
        >>> rows = [{"prompt": "What happens?", "videos": ["clip.mp4"], "chosen": "A dog runs.", "rejected": "Rain."}]
        >>> config, adapter = trl.DPOConfig("tuned"), polyvlm.lora_config(model)
        >>> polyvlm.DPOTrainer(model, args=config, train_dataset=rows, peft_config=adapter).train()
    """

    unsupported = ("data_collator", "precompute_ref_log_probs")
    args: trl.DPOConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.args.max_length == trl.DPOConfig.max_length:
            self.args.max_length = None
        collator = PreferenceCollator(self.processor, self.args.max_length)
        collator.inputs = self.feature_cache.inputs
        self.data_collator: Any = collator  # `Trainer` expects a plain dict of it.

    def _set_up(self, arguments: dict[str, Any], has_adapter: bool) -> None:
        if not has_adapter and arguments.get("ref_model") is None:
            arguments["ref_model"] = frozen_copy(arguments["model"])
        super()._set_up(arguments, has_adapter)

    def _prepare_dataset(self, dataset: Dataset, *args: object, **kwargs: object) -> Dataset:
        """The collator tokenizes each batch."""
        return dataset

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self._with_features(super()._prepare_inputs(inputs))
