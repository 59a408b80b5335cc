"""The headless model: embed the text, encode the media, merge the two, decode."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPooling, MultimodalMoeBaseModelOutputWithPast
from transformers.utils import can_return_tuple

from ..configs.base import TOKEN_TYPES, count_name
from ..configs.errors import InputError
from .base import MultimodalPreTrainedModel, is_padding_mask
from .layers.encoder import Encoder
from .packing import is_packed, packed_options, sample_lengths, unpack
from .parallel import has_peers, is_sharded, link, reentrant_parameters
from .spans import check_rows, features_of, merge

# The input that carries each modality's content, in every family.
MAIN_INPUTS = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}


class MultimodalModel(MultimodalPreTrainedModel):
    """A family's decoder, encoders and connector.

    A family builds these modules and writes `get_<modality>_features`, whose `pooler_output` is one (tokens, width)
    tensor per item, and `blank_inputs`. It may override `find_spans`, `get_position_ids`, `embed` and `decode`.
    """

    # Per modality, the inputs of `get_<modality>_features` besides the main one.
    layout_inputs: ClassVar[dict[str, tuple[str, ...]]]
    # The attributes that hold each part: `language`, `vision`, `audio`, `connector`. The main module comes first.
    parts: ClassVar[dict[str, tuple[str, ...]]]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # The ids of `tokens_to_look_up()`. They come from the checkpoint's tokenizer, if it has one.
        self.token_ids: dict[str, int] = {}

    # What a family supplies or overrides.

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        """The tokens that end a turn."""
        raise NotImplementedError

    def blank_inputs(self, modality: str) -> dict[str, torch.Tensor]:
        """The keywords of `get_<modality>_features` for one small item that runs the same modules as any other."""
        raise NotImplementedError

    def tokens_to_look_up(self) -> tuple[str, ...]:
        return self.stop_tokens

    def placeholder_ids(self) -> dict[str, int]:
        """Per modality, the id that fills its spans, as far as it is known."""
        return {name: getattr(self.config, f"{name}_token_id") for name in self.config.supported_modalities}

    def find_spans(self, input_ids: torch.Tensor, given: Collection[str]) -> torch.Tensor:
        """`mm_token_type_ids` for a call that has none, and has media of the modalities `given`."""
        ids = self.placeholder_ids()
        if len({ids.get(modality) for modality in given}) < len(given):
            raise InputError("the ids do not show which media goes where. Pass the processor's `mm_token_type_ids`.")
        token_types = torch.zeros_like(input_ids)
        # Where modalities share a placeholder, it goes to the one that is given, or else to the first.
        for modality in (*reversed(ids), *(name for name in given if name in ids)):
            token_types[input_ids == ids[modality]] = TOKEN_TYPES[modality]
        return token_types

    def get_position_ids(
        self, token_types: torch.Tensor, attention_mask: Any, media: Mapping[str, Any], cache: Cache | None
    ) -> torch.Tensor | None:
        """Positions for tokens that follow those in `cache` and end where `attention_mask` ends. Padding takes none."""
        if not is_padding_mask(attention_mask):
            return None
        return (attention_mask.long().cumsum(-1) - 1).clamp(min=0)[:, -token_types.shape[1] :]

    def check_position_ids(self, position_ids: torch.Tensor, given: Collection[str]) -> None:
        """Refuse a caller's positions that cannot be right for media of the modalities `given`."""

    def embed(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.get_input_embeddings()(input_ids)

    def decode(self, input_ids: torch.Tensor | None, inputs_embeds: torch.Tensor, **kwargs: Any) -> Any:
        return self.get_decoder()(inputs_embeds=inputs_embeds, **kwargs)

    def lora_targets(self, part: str) -> list[nn.Module]:
        """The modules of `part` that an adapter can learn in: linear layers, or experts with fused weights."""
        if part == "experts":
            return [module for name, module in self.get_decoder().named_modules() if name.endswith(".experts")]
        roots = [self.get_submodule(name) for name in self.parts.get(part, ()) if hasattr(self, name.split(".")[0])]
        used = [block for root in roots for block in (root.used_blocks() if isinstance(root, Encoder) else [root])]
        modules = [pair for root in used for pair in root.named_modules()]
        # Quantized experts are linear layers too, but take their adapters as a whole.
        return [module for name, module in modules if isinstance(module, nn.Linear) and ".experts." not in name]

    # The parts, under transformers' names.

    def get_decoder(self) -> Any:
        return getattr(self, self.parts["language"][0])

    def get_encoder(self, modality: str | None = None) -> Any:
        if modality is None:
            return self
        self.require_encoder(modality)
        return getattr(self, self.parts["audio" if modality == "audio" else "vision"][0])

    def get_input_embeddings(self) -> nn.Module:
        return self.get_decoder().get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.get_decoder().set_input_embeddings(value)

    # The steps.

    @classmethod
    def media_input_names(cls) -> list[str]:
        layouts = [name for names in cls.layout_inputs.values() for name in names]
        return list(dict.fromkeys([*MAIN_INPUTS.values(), *layouts, *map(count_name, cls.layout_inputs)]))

    def take_media(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Remove the media inputs from `kwargs` and return them."""
        taken = {name: kwargs.pop(name, None) for name in self.media_input_names()}
        return {name: value for name, value in taken.items() if value is not None}

    def require_modality(self, modality: str) -> None:
        if modality not in self.config.supported_modalities:
            takes = ", ".join(self.config.supported_modalities)
            raise InputError(f"this model takes no {modality}. Leave it out; it takes text, {takes}.")

    def require_encoder(self, modality: str) -> None:
        self.require_modality(modality)
        if modality not in self.config.loaded_modalities:
            raise InputError(
                f"this model was loaded without its {modality} encoder. Load it with {modality!r} in `modalities`, "
                "or pass the features as `mm_encoder_outputs`."
            )

    def encode_media(
        self, media: Mapping[str, Any], precomputed: Mapping[str, Any] | None = None
    ) -> dict[str, BaseModelOutputWithPooling]:
        """Each modality's encoder output: the precomputed one, or that for its inputs in `media`."""
        return self._run_encoders(media, precomputed, self.device if is_sharded(self) else None)[0]

    def _run_encoders(
        self, media: Mapping[str, Any], precomputed: Mapping[str, Any] | None, blanks_on: torch.device | None
    ) -> tuple[dict[str, BaseModelOutputWithPooling], list[torch.Tensor]]:
        """`encode_media`, and given `blanks_on` the features of a blank item for each modality that `media` lacks."""
        blanks = []
        outputs = {modality: output for modality, output in (precomputed or {}).items() if output is not None}
        for modality in outputs:
            self.require_modality(modality)
        for modality, main in MAIN_INPUTS.items():
            if main not in media:
                if blanks_on is not None and modality in self.config.loaded_modalities:
                    inputs = {name: value.to(blanks_on) for name, value in self.blank_inputs(modality).items()}
                    blanks += getattr(self, f"get_{modality}_features")(**inputs).pooler_output
                continue
            if modality in outputs:
                raise InputError(f"both `{main}` and precomputed {modality} features are given. Pass one of them.")
            self.require_encoder(modality)
            layout = {name: media[name] for name in self.layout_inputs[modality] if name in media}
            outputs[modality] = getattr(self, f"get_{modality}_features")(media[main], **layout)
        return outputs, blanks

    def get_token_types(
        self, tokens: torch.Tensor, token_types: torch.Tensor | None, given: Collection[str]
    ) -> torch.Tensor:
        """The call's `mm_token_type_ids` once checked against `tokens` (ids or embeddings), or else those found."""
        if token_types is None and tokens.ndim == 2:
            return self.find_spans(tokens, given)
        if token_types is None:
            if given:
                raise InputError("embeddings do not show where the media goes. Pass `mm_token_type_ids` with them.")
            return torch.zeros(tokens.shape[:2], dtype=torch.long, device=tokens.device)
        if token_types.shape != tokens.shape[:2]:
            raise InputError(
                f"`mm_token_type_ids` has the shape {tuple(token_types.shape)}, but the prompt has "
                f"{tuple(tokens.shape[:2])}. Cut or extend both alike; text has type 0."
            )
        for modality, token_id in self.placeholder_ids().items() if tokens.ndim == 2 else ():
            stray = (token_types.to(tokens.device) == TOKEN_TYPES[modality]) & (tokens != token_id)
            if stray.any():
                raise InputError(
                    f"row {int(stray.any(-1).nonzero()[0])}: `mm_token_type_ids` puts {modality} features where "
                    "`input_ids` has no placeholders. Pass both as the processor made them."
                )
        return token_types

    def _lay_out_samples(
        self, position_ids: torch.Tensor, lengths: list[int], token_types: torch.Tensor, media: Mapping[str, Any]
    ) -> torch.Tensor:
        """`position_ids` that count each sample's tokens, followed by the family's axes if it has several."""
        real = unpack(torch.ones_like(token_types, dtype=torch.bool), lengths)
        axes = self.get_position_ids(unpack(token_types, lengths), real, media, None)
        if axes is None or axes.ndim == 2:
            return position_ids
        return torch.cat([position_ids.expand_as(token_types)[None], axes[:, real].view(-1, *token_types.shape)])

    def _reach_every_parameter(self, hidden: torch.Tensor, media: Mapping[str, Any]) -> torch.Tensor:
        """`hidden`, linked to the trained parameters that the batch may not have used.

        DDP waits for each of them. And with a frozen decoder, a batch of text would have no gradient at all.
        """
        frozen = not any(parameter.requires_grad for parameter in self.get_decoder().parameters())
        if not (frozen or has_peers()):
            return hidden
        encoders = [self.get_encoder(modality) for modality, main in MAIN_INPUTS.items() if main in media]
        # DDP must not hear of a parameter from two backward passes.
        apart = reentrant_parameters([self.get_decoder(), *(block for e in encoders for block in e.used_blocks())])
        return link(hidden, [p for p in self.parameters() if p.requires_grad and p not in apart], zeros=frozen)

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: Any = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        mm_token_type_ids: torch.Tensor | None = None,
        mm_encoder_outputs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> MultimodalMoeBaseModelOutputWithPast:
        """Take the processor's output and return the decoder's hidden states."""
        cache = kwargs.pop("past_key_values", cache)
        media = self.take_media(kwargs)
        tokens = inputs_embeds if input_ids is None else input_ids
        if tokens is None:
            raise InputError("there is no prompt. Pass `input_ids` or `inputs_embeds`.")
        hidden = self.embed(tokens) if inputs_embeds is None else inputs_embeds

        # A sharded module waits for every process, so all run the same encoders, forwards and backwards.
        sharded = cache is None and is_sharded(self)
        encoded, blanks = self._run_encoders(media, mm_encoder_outputs, hidden.device if sharded else None)
        hidden = link(hidden, blanks, zeros=True)
        packing = {}
        if cache is not None and tokens.shape[1] == 1 and not encoded:
            # A decoding step is text, even if the model wrote a placeholder. No check waits for the device.
            token_types = torch.zeros(tokens.shape[:2], dtype=torch.long, device=tokens.device)
        else:
            token_types = self.get_token_types(tokens, mm_token_type_ids, encoded)
            features = features_of(encoded)
            lengths = None
            if position_ids is not None and position_ids.ndim == 2 and attention_mask is None and cache is None:
                lengths = sample_lengths(position_ids.expand_as(token_types))
            check_rows(unpack(token_types, lengths) if lengths else token_types, features, media)
            hidden = merge(hidden, token_types, features)
            if position_ids is not None:
                if is_packed(position_ids, attention_mask, cache):
                    packing = packed_options(self.config.get_text_config(), len(hidden), lengths, kwargs)
                if lengths:
                    position_ids = self._lay_out_samples(position_ids, lengths, token_types, media)
                self.check_position_ids(position_ids, encoded)

        if position_ids is None:
            position_ids = self.get_position_ids(token_types, attention_mask, media, cache)
        kwargs |= {"attention_mask": attention_mask, "position_ids": position_ids, "cache": cache, **packing}
        outputs = self.decode(input_ids, hidden, return_dict=True, **kwargs)
        if torch.is_grad_enabled() and cache is None and not sharded:
            outputs.last_hidden_state = self._reach_every_parameter(outputs.last_hidden_state, media)
        return MultimodalMoeBaseModelOutputWithPast(
            **outputs, **{f"{modality}_outputs": output for modality, output in encoded.items()}
        )
