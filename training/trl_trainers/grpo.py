"""`polyvlm.GRPOTrainer`."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import torch
import trl
from trl.models import prepare_deepspeed, prepare_fsdp
from trl.trainer.utils import RepeatSampler, add_fused_lm_head

from ...data.columns import refuse_unused_media
from ...data.layouts import Example, options_of, question_of, read_example
from ...inference.constraints import GrammarProcessor, grammar_of
from ...inference.prompts import encode_prompt
from ...modeling.backends.features import ItemFeatures
from ...processors.core.messages import LISTED_KEYS, ChatMessage
from ...processors.core.processor import MultimodalProcessor
from ...processors.core.sequences import TokenSequence
from ...processors.stock.processor import StockProcessor
from ...utils.errors import InputError, located
from .base import MediaTrainer, frozen_copy

_READ = ("prompt", "tools", "chat_template_kwargs", *LISTED_KEYS)


@dataclass(frozen=True)
class _Prompt:
    sequence: TokenSequence
    features: list[ItemFeatures]  # For its media that goes to frozen encoders. Other media stays in `sequence`.


def encode_question(
    processor: MultimodalProcessor, example: Example, defaults: Mapping[str, Any] | None = None
) -> TokenSequence:
    """`example` up to where the model replies, as `predict` asks it."""
    return encode_prompt(processor, question_of(example), _grammar(processor), options_of(example, defaults))


def _grammar(processor: MultimodalProcessor) -> str | None:
    return grammar_of(processor.task.schema, processor.task.choices)


class GRPOTrainer(MediaTrainer, trl.GRPOTrainer):
    """TRL's `GRPOTrainer`, with the same arguments, for prompts with images, video and audio.

    A row has a `prompt`: messages, or a user's text. Its media lies in the messages or in the columns `images`,
    `videos` and `audios`. A frozen encoder sees it once, for sampling and scoring all replies of its group. Replies
    are sampled as the processor's task says, within its schema or choices.

    Example:
        >>> rows = [{"prompt": "What do you hear?", "audios": ["bark.wav"], "answer": "dog"}, ...]
        >>> def reward(completions, answer, **_):
        ...     return [float(right in reply) for reply, right in zip(completions, answer)]
        >>> polyvlm.GRPOTrainer(model, reward, trl.GRPOConfig("tuned"), rows, peft_config=adapter).train()
    """

    unsupported = ("use_vllm", "tools", "environment_factory", "rollout_func")
    chat_template_kwargs: dict[str, Any]
    _rows: Sequence[Mapping[str, Any]] = ()
    _prompts: Sequence[_Prompt] = ()  # One for each sequence of the batch that TRL is working on.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self.processor, StockProcessor):  # Its model would take a sampled placeholder for media.
            suppressed = sorted({*(self.generation_config.suppress_tokens or ()), *self.processor.placeholder_ids})
            self.generation_config.suppress_tokens = self.generation_kwargs["suppress_tokens"] = suppressed

    def _set_up(self, arguments: dict[str, Any], has_adapter: bool) -> None:
        """TRL takes no reference model as an argument, and loads none while `beta` is 0."""
        config = arguments.get("args")
        if has_adapter or config is None or not config.beta:
            return super()._set_up(arguments, has_adapter)
        reference, without_reference = frozen_copy(arguments["model"]), copy(config)
        without_reference.beta, without_reference.sync_ref_model = 0.0, False
        super()._set_up(arguments | {"args": without_reference}, has_adapter)
        self.beta = without_reference.beta = config.beta
        add_fused_lm_head(reference, temperature=config.temperature, cast_lm_head_to_fp32=config.cast_lm_head_to_fp32)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            prepare = prepare_deepspeed if self.is_deepspeed_enabled else prepare_fsdp
            self.ref_model = prepare(reference, self.accelerator)
        else:
            self.ref_model = self.accelerator.prepare_model(reference, evaluation_mode=True)
        if config.sync_ref_model:
            self.add_callback(trl.SyncRefModelCallback(self.ref_model, self.accelerator))

    def _example_of(self, row: Mapping[str, Any]) -> Example:
        """The example in `row`. Its other columns are only for the reward functions."""
        example = read_example({key: row[key] for key in _READ if key in row}, Path.cwd(), needs_reply=False)
        if example["messages"][-1]["role"] == "assistant":
            raise InputError("its `prompt` ends with a reply. Move that to a column for the reward functions.")
        refuse_unused_media([row], [key for key in row if key not in _READ])
        return example

    def _with_cached_features(self, sequences: Sequence[TokenSequence]) -> list[_Prompt]:
        """Some models take no pixels beside features, so all prompts of a batch are treated alike."""
        cache = self.feature_cache
        with self.accelerator.autocast():
            if not cache.is_safe(sequences):
                return [_Prompt(sequence, []) for sequence in sequences]
            return [_Prompt(bare, cache.features(items)) for bare, items in map(cache.inputs.split, sequences)]

    def _media(self, prompts: Sequence[_Prompt], width: int, reply_width: int = 0) -> dict[str, Any]:
        """The model's inputs for the media of `prompts`, which TRL has padded to `width` on the left."""
        replied = [prompt.sequence.extended([self.processor.padding_id] * reply_width) for prompt in prompts]
        inputs = dict(self.processor.collate(replied, "left", width + reply_width))
        del inputs["input_ids"], inputs["attention_mask"]
        backend = self.feature_cache.backend
        return backend.placed(inputs) | backend.encoder_inputs([item for prompt in prompts for item in prompt.features])

    # Overrides of TRL's methods, in the order in which it calls them.

    def _get_train_sampler(self, dataset: Any = None) -> RepeatSampler:
        plain: Any = super()._get_train_sampler(dataset)
        sizes = plain.mini_repeat_count, plain.batch_size, plain.repeat_count
        return _ResumableSampler(plain.data_source, *sizes, plain.shuffle, plain.seed)

    def get_resumed_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """With several processes, `Trainer` does not tell the sampler the epoch once it skips batches."""
        dataloader.set_epoch(int(self.state.epoch or 0))
        return super().get_resumed_dataloader(dataloader, *args, **kwargs)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        """Encode each group's prompt once. TRL gets no media column, so it handles no media itself."""
        size: Any = self.num_generations if self.model.training else self.num_generations_eval  # type: ignore[union-attr]
        start = self.accelerator.process_index * len(inputs)
        groups = [list(group) for _, group in groupby(range(len(inputs)), lambda number: (start + number) // size)]
        sequences = []
        for first, *_ in groups:
            with located(f"example {first // size} of the batch"):
                sequences.append(
                    encode_question(self.processor, self._example_of(inputs[first]), self.chat_template_kwargs)
                )
        distinct = zip(self._with_cached_features(sequences), groups, strict=True)
        prompts = [prompt for prompt, group in distinct for _ in group]
        self._rows, self._prompts = inputs, prompts
        batch = super()._generate_and_score_completions([{"prompt": row["prompt"]} for row in inputs])
        return batch | {"prompts": prompts}  # TRL shuffles and splits a list with the tensors.

    def _tokenize_prompts(self, prompts: object) -> tuple[list[list[int]], None]:
        return [prompt.sequence.ids for prompt in self._prompts], None

    def _prepare_input(self, data: Any) -> Any:
        """Add the media and the constraint to the arguments of `generate`, which pass through here last."""
        prepared = super()._prepare_input(data)
        if not isinstance(prepared, dict) or "input_ids" not in prepared:
            return prepared
        width = prepared["input_ids"].shape[1]
        if grammar := _grammar(self.processor):
            prepared["logits_processor"] = [GrammarProcessor(grammar, self.processor, self.eos_token_ids, width)]
        return prepared | self._media(self._prompts, width)

    def _calculate_rewards(
        self,
        inputs: object,
        prompts: list[str | list[ChatMessage]],
        completions: object,
        completion_ids: list[list[int]],
    ) -> torch.Tensor:
        """Reward functions get every column, and each reply's text as `predict` gives it."""
        texts = map(self.processor.text_encoder().decode_reply, completion_ids)
        replies = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        columns = dict.fromkeys(key for row in self._rows for key in row)
        rows = [columns | dict(row) for row in self._rows]
        return super()._calculate_rewards(rows, prompts, replies, completion_ids)

    def _compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any]) -> torch.Tensor:
        self._prompts = inputs["prompts"]
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(
        self,
        model: torch.nn.Module,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        reply_width: int,
        **kwargs: Any,
    ) -> Any:
        remaining, width = iter(self._prompts), input_ids.shape[1] - reply_width

        def with_media(**inputs: torch.Tensor) -> object:
            return model(**inputs, **self._media(list(islice(remaining, len(inputs["input_ids"]))), width, reply_width))

        return super()._get_per_token_logps_and_entropies(with_media, input_ids, attention_mask, reply_width, **kwargs)


class _ResumableSampler(RepeatSampler):
    """Seeds each epoch's order by its number. Stored runs began with this order, and must resume with it."""

    def set_epoch(self, epoch: int) -> None:
        if self.shuffle:
            self.generator.manual_seed((self.seed or 0) + epoch)
