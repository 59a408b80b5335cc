"""What transformers' `generate` needs in order to work with spans. The decoding loops are its own."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...configs.base import TOKEN_TYPES
from ...utils.checkpoint_files import read_token_ids, without_nones
from ...utils.errors import InputError
from .adapters import unwrap
from .backbone import MAIN_INPUTS, MultimodalModel
from .mixed_adapters import forget_adapter_names
from .prompts import cut_before_reply, join_sequence_media, move_padding_left
from .spans import Features, check_spans, encoder_output, features_of, merge, without_padding
from .virtual_tokens import SPAN_POSITIONS

_SPAN_INPUTS = ("span_features", "span_types", "span_ids")


class MultimodalGenerationMixin(GenerationMixin):
    """Encodes the media once, and lays the features out like the prompt.

    In that form (`span_features`, `span_types`) they are repeated for beams with every other input, and each forward
    pass takes just the columns that it runs, whatever the cache already holds.
    """

    base_model: MultimodalModel

    def adjust_generation_fn(self, generation_config: GenerationConfig | None, *args: Any, **kwargs: Any) -> None:
        """The last step of `from_pretrained`, and the one that knows where the checkpoint's other files are."""
        super().adjust_generation_fn(generation_config, *args, **kwargs)  # type: ignore[misc]
        _from_auto_class, _from_pipeline, checkpoint = args
        if checkpoint is not None:
            self.base_model.set_token_ids(read_token_ids(checkpoint, self.base_model.tokens_to_look_up(), kwargs))
        if generation_config is None:
            self.stop_at_end_of_turn()

    def stop_at_end_of_turn(self) -> None:
        """Complete the generation config, since several official ones lack the token that ends a turn."""
        if (stop_ids := self._stop_ids()) != _as_list(self.generation_config.eos_token_id):
            self.generation_config.eos_token_id = stop_ids

    def _stop_ids(self) -> list[int]:
        backbone, stored = self.base_model, self.generation_config.eos_token_id
        stored = getattr(backbone.config, "eos_token_id", None) if stored is None else stored
        found = [backbone.token_ids[token] for token in backbone.stop_tokens if token in backbone.token_ids]
        return list(dict.fromkeys(_as_list(stored) + found))

    def _prepare_attention_mask_for_generation(
        self, inputs: torch.Tensor, settings: GenerationConfig, model_kwargs: dict[str, Any]
    ) -> Any:
        """For a call without a mask, transformers hides every pad token. That may also be a part of the prompt."""
        mask: Any = super()._prepare_attention_mask_for_generation(inputs, settings, model_kwargs)
        if settings.pad_token_id in self._stop_ids():  # Before the prompt it is padding, and within it ends a turn.
            mask = mask.cummax(-1).values
        if (span_types := model_kwargs.get("span_types")) is not None:
            in_span = torch.nn.functional.pad(span_types > 0, (0, mask.shape[1] - span_types.shape[1]))
            mask = mask | in_span.to(mask.device)
        return mask

    def stand_in_id(self) -> int:
        """What the decoding loops see in place of a prompt's ids beyond the vocabulary."""
        return 0

    @torch.no_grad()
    def generate(self, inputs: torch.Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`, for the processor's whole output. Sequences may be padded on either side.

        With `labels`, each prompt ends before its last labelled reply, and only the new tokens are returned.
        """
        if inputs is not None:
            kwargs["input_ids"] = inputs
        if "past_key_values" in kwargs:
            kwargs["cache"] = kwargs.pop("past_key_values")
        input_ids, labels = kwargs.get("input_ids"), kwargs.pop("labels", None)
        try:
            self._prepare_prompts(kwargs, labels)
            output = super().generate(None, *args, **kwargs)
        except BaseException:
            forget_adapter_names(self)  # type: ignore[arg-type]
            raise
        sequences = getattr(output, "sequences", output)
        if labels is not None:
            replies = sequences[:, kwargs["input_ids"].shape[1] :]
            return replies if output is sequences else replace(output, sequences=replies)
        if kwargs.get("input_ids") is not input_ids and input_ids is not None:  # Give back the prompt as it came.
            sequences[:, : input_ids.shape[1]] = input_ids.repeat_interleave(len(sequences) // len(input_ids), dim=0)
        return output

    def _prepare_prompts(self, kwargs: dict[str, Any], labels: torch.Tensor | None) -> None:
        join_sequence_media(kwargs)
        if labels is not None:
            modalities = [modality for modality, name in MAIN_INPUTS.items() if kwargs.get(name) is not None]
            token_types = self.base_model.get_token_types(
                kwargs["input_ids"], kwargs.get("mm_token_type_ids"), modalities
            )
            cut_before_reply(kwargs, labels, token_types, self.generation_config.pad_token_id or 0)
        move_padding_left(kwargs)
        if "span_features" not in kwargs:  # An assistant model's inputs are already prepared.
            if kwargs.get("assistant_model") is not None:
                kwargs["assistant_inputs"] = self._assistant_inputs(kwargs)
            self._prepare_media(kwargs)

    def _assistant_inputs(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The media, encoded by the assistant model. If it cannot take them, it drafts from the text alone."""
        assistant, passed = unwrap(kwargs["assistant_model"]), without_nones(kwargs).keys()
        inputs: dict[str, Any] = {"span_features": None} if isinstance(assistant, MultimodalGenerationMixin) else {}
        if not passed & {*MAIN_INPUTS.values(), "mm_encoder_outputs"}:
            return inputs
        try:
            if not inputs or passed & {"mm_encoder_outputs", "assistant_tokenizer"}:
                raise InputError("it must be a polyvlm model with the same processor, and get the media unencoded.")
            prepared = {name: value.to(assistant.device) for name, value in kwargs.items() if torch.is_tensor(value)}
            assistant._prepare_media(prepared)
        except InputError as error:
            warnings.warn(f"The `assistant_model` drafts without the media: {error}", stacklevel=4)
            return inputs
        return {name: prepared[name] for name in prepared.keys() & {*_SPAN_INPUTS, "position_ids"}}

    def _get_candidate_generator(self, *args: Any, **kwargs: Any) -> Any:
        assistant_inputs = kwargs["model_kwargs"].pop("assistant_inputs", None)
        generator: Any = super()._get_candidate_generator(*args, **kwargs)  # type: ignore[misc]
        if assistant_inputs is not None and hasattr(generator, "assistant_kwargs"):
            shared = {name: value for name, value in generator.assistant_kwargs.items() if name not in _SPAN_INPUTS}
            generator.assistant_kwargs = shared | assistant_inputs
        return generator

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """transformers reads the signature of `prepare_inputs_for_generation`, which PEFT may have replaced."""
        ours = (*_SPAN_INPUTS, "assistant_inputs")
        super()._validate_model_kwargs({name: value for name, value in model_kwargs.items() if name not in ours})  # type: ignore[misc]

    def _prepare_media(self, kwargs: dict[str, Any]) -> None:
        """Replace the media inputs in `kwargs` by `span_features` and `span_types`."""
        backbone = self.base_model
        media = backbone.take_media(kwargs)
        kwargs["span_features"] = None
        features = features_of(backbone.encode_media(media, kwargs.pop("mm_encoder_outputs", None)))
        tokens = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
        if tokens is None:
            if features:
                raise InputError("there is media but no prompt. Pass the processor's whole output.")
            return

        mask = kwargs.get("attention_mask")
        token_types = backbone.get_token_types(
            tokens, without_padding(kwargs.pop("mm_token_type_ids", None), mask), features
        )
        cache, skipped = kwargs.get("cache"), 0
        if cache is not None:
            left_out = 0 if mask is None else mask.shape[1] - tokens.shape[1]  # Cached tokens need not be sent again.
            sent = torch.nn.functional.pad(token_types, (left_out, 0))
            token_types = _without_cached(sent, features, int(cache.get_seq_length()))
            skipped = int(cache.get_seq_length()) if left_out or not token_types.equal(sent) else 0
        check_spans(token_types, features, media)
        if kwargs.get("position_ids") is None:
            # Where the inputs do not describe the cached part, positions go on from the cache.
            positions = backbone.get_position_ids(token_types[:, skipped:], mask, media, cache if skipped else None)
            kwargs["position_ids"] = None if positions is None else torch.nn.functional.pad(positions, (skipped, 0))
        if items := [item for items in features.values() for item in items]:
            blank = items[0].new_zeros(*token_types.shape, backbone.config.get_text_config().hidden_size)
            kwargs["span_features"] = merge(blank, token_types, features)
            kwargs["span_types"] = token_types
        if tokens.ndim == 2 and (beyond := tokens >= backbone.config.get_text_config().vocab_size).any():
            # Penalties and prompt lookup index the logits with the prompt, so they see a stand-in for such ids.
            kwargs["span_ids"] = torch.nn.functional.pad(tokens, (token_types.shape[1] - tokens.shape[1], 0))
            kwargs["input_ids"] = tokens.masked_fill(beyond, self.stand_in_id())

    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        inputs = args[2]
        if inputs.get("span_features") is not None and "inputs_embeds" not in inputs:
            args, kwargs = args[:3], {"is_first_iteration": True}  # transformers passes False to an assistant.
        return super()._prefill(*args, **kwargs)  # type: ignore[misc]

    def prepare_inputs_for_generation(
        self,
        input_ids: torch.Tensor,
        inputs_embeds: torch.Tensor | None = None,
        span_types: torch.Tensor | None = None,
        span_ids: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        if "past_key_values" in kwargs:
            kwargs["cache"] = kwargs.pop("past_key_values")
        if "span_features" not in kwargs:
            return self._prepare_step_of_custom_loop(input_ids, inputs_embeds, kwargs)
        span_features, cache, first = kwargs.pop("span_features"), kwargs.get("cache"), kwargs.get("is_first_iteration")
        tokens = inputs_embeds if inputs_embeds is not None and first else input_ids
        length = kwargs.get("next_sequence_length") or tokens.shape[1]
        # Every token after the prompt is text, even a placeholder that the model wrote.
        token_types = torch.zeros(len(tokens), length, dtype=torch.long, device=tokens.device)
        encoded = {}
        if span_features is not None and span_types is not None and (first or cache is None):
            start = 0 if cache is None else int(cache.get_seq_length())
            in_prompt = span_types[:, start : start + length]
            token_types[:, : in_prompt.shape[1]] = in_prompt
            encoded = _by_modality(span_features[:, start : start + length], in_prompt.to(span_features.device))
            if span_ids is not None:
                input_ids = input_ids[:, -length:].clone()
                input_ids[:, : in_prompt.shape[1]] = span_ids[:, start : start + length]
        kwargs |= {"mm_token_type_ids": token_types, "mm_encoder_outputs": encoded}
        inputs = super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)
        return inputs | {SPAN_POSITIONS: inputs.get("position_ids")} if encoded else inputs

    def _prepare_step_of_custom_loop(
        self, input_ids: torch.Tensor, inputs_embeds: torch.Tensor | None, kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """A loop outside `generate` passes the processor's output, which every step that runs the prompt needs."""
        cache, token_types = kwargs.get("cache"), kwargs.get("mm_token_type_ids")
        if kwargs.get("is_first_iteration") or cache is None or cache.get_seq_length() == 0:
            kwargs["is_first_iteration"] = True
            if token_types is not None and inputs_embeds is None:  # Without a cache, the new tokens follow the prompt.
                new_tokens = max(input_ids.shape[1] - token_types.shape[1], 0)
                kwargs["mm_token_type_ids"] = torch.nn.functional.pad(token_types, (0, new_tokens))
        else:
            self.base_model.take_media(kwargs)
            kwargs.pop("mm_encoder_outputs", None)
            if token_types is not None and token_types.shape[1] != input_ids.shape[1]:
                kwargs["mm_token_type_ids"] = torch.zeros_like(input_ids)
        return super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)


def _as_list(token_ids: int | list[int] | None) -> list[int]:
    return [] if token_ids is None else torch.tensor(token_ids, device="cpu").reshape(-1).tolist()


def _by_modality(columns: torch.Tensor, token_types: torch.Tensor) -> dict[str, BaseModelOutputWithPooling]:
    places = {modality: token_types == token_type for modality, token_type in TOKEN_TYPES.items()}
    return {
        modality: encoder_output(columns[place].split(place.sum(-1).tolist()))
        for modality, place in places.items()
        if place.any()
    }


def _without_cached(token_types: torch.Tensor, features: Features, cached: int) -> torch.Tensor:
    """Drop the spans among the first `cached` tokens for each modality whose features leave them out."""
    token_types = token_types.clone()
    seen = token_types[:, :cached]
    for modality, token_type in TOKEN_TYPES.items():
        if sum(map(len, features.get(modality, ()))) < (token_types == token_type).sum():
            seen[seen == token_type] = 0
    return token_types
