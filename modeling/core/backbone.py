"""The headless model: embed the text, encode the media, merge the two, decode."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import Cache, PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling, MultimodalMoeBaseModelOutputWithPast
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from ...configs.base import TOKEN_TYPES, count_name
from ...utils.checkpoint_files import without_nones
from ...utils.errors import InputError
from ..layers.encoder import Encoder
from ..layers.packing import (
    AttentionMask,
    example_lengths,
    is_packed,
    is_padding_mask,
    packed_options,
    restarts,
    unpack,
)
from ..layers.parallel import attach_to_graph, has_peers, is_sharded, reentrant_parameters
from ..layers.tracing import is_traced, require_all
from .base import MultimodalPreTrainedModel
from .mixed_adapters import encode_per_adapter
from .spans import EncoderOutputs, Features, MediaInputs, check_spans, features_of, merge, without_padding
from .virtual_tokens import after_virtual_tokens

# The input that carries each modality's content, in every family.
MAIN_INPUTS = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}
LAYER_OUTPUTS = ("output_hidden_states", "output_attentions")


class MultimodalModel(MultimodalPreTrainedModel):
    """A family's decoder, encoders and connector.

    A family builds these modules and writes `get_<modality>_features`, whose `pooler_output` is one (tokens, width)
    tensor per item, and `dummy_media`. It may override `find_spans`, `get_position_ids`, `embed` and `decode`.
    """

    get_image_features: Callable[..., BaseModelOutputWithPooling]
    get_video_features: Callable[..., BaseModelOutputWithPooling]
    get_audio_features: Callable[..., BaseModelOutputWithPooling]
    # Per modality, the inputs of `get_<modality>_features` besides the main one.
    layout_inputs: ClassVar[dict[str, tuple[str, ...]]]
    # The attributes that hold each part: `language`, `vision`, `audio`, `connector`. The main module comes first.
    parts: ClassVar[dict[str, tuple[str, ...]]]

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        # The ids of `tokens_to_look_up()`. They come from the checkpoint's tokenizer, if it has one.
        self.token_ids: dict[str, int] = {}

    def set_token_ids(self, token_ids: dict[str, int]) -> None:
        self.token_ids = token_ids
        if self.config.image_token in token_ids:
            self.config.image_token_id = token_ids[self.config.image_token]

    def post_init(self) -> None:
        """A checkpoint may hold the head, and the parts that `modalities` has left out."""
        absent = [name for names in self.parts.values() for name in names if not hasattr(self, name.split(".")[0])]
        ignored = {rf"\b{name}\b" for name in ("lm_head", *absent)}
        self._keys_to_ignore_on_load_unexpected = ignored.union(self._keys_to_ignore_on_load_unexpected or ())
        super().post_init()

    # What a family supplies or overrides.

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        """The tokens that end a turn."""
        raise NotImplementedError

    def dummy_media(self, modality: str) -> dict[str, torch.Tensor]:
        """The keywords of `get_<modality>_features` for one small item that runs the same modules as any other."""
        raise NotImplementedError

    def tokens_to_look_up(self) -> tuple[str, ...]:
        return self.stop_tokens

    def placeholder_ids(self) -> dict[str, int]:
        """Per modality, the id that fills its spans, as far as it is known."""
        return {name: getattr(self.config, f"{name}_token_id") for name in self.config.supported_modalities}

    def find_spans(self, input_ids: torch.Tensor, modalities: Collection[str]) -> torch.Tensor:
        """`mm_token_type_ids` for a call that has none, and has media of these `modalities`."""
        ids = self.placeholder_ids()
        if len({ids.get(modality) for modality in modalities}) < len(modalities):
            raise InputError("the ids do not show which media goes where. Pass the processor's `mm_token_type_ids`.")
        token_types = torch.zeros_like(input_ids)
        # Where modalities share a placeholder, it goes to the one that has media, or else to the first.
        for modality in (*reversed(ids), *(name for name in modalities if name in ids)):
            token_types = token_types.masked_fill(input_ids == ids[modality], TOKEN_TYPES[modality])
        return token_types

    def get_position_ids(
        self, token_types: torch.Tensor, attention_mask: AttentionMask, media: MediaInputs, cache: Cache | None
    ) -> torch.Tensor | None:
        """Positions for tokens that follow those in `cache` and end where `attention_mask` ends. Padding takes none."""
        if not is_padding_mask(attention_mask):
            return None
        return (attention_mask.long().cumsum(-1) - 1).clamp(min=0)[:, -token_types.shape[1] :]

    def check_position_ids(self, position_ids: torch.Tensor, modalities: Collection[str]) -> None:
        """Refuse a caller's positions that cannot be right for media of these `modalities`."""

    def embed(self, input_ids: torch.Tensor) -> torch.Tensor:
        try:
            return self.get_input_embeddings()(input_ids)
        except IndexError as error:
            raise InputError(
                f"the prompt has token ids from {int(input_ids.min())} to {int(input_ids.max())}, but the model has "
                f"{self.config.vocab_size} embeddings. After adding tokens, call `resize_token_embeddings`."
            ) from error

    def decode(
        self, input_ids: torch.Tensor | None, inputs_embeds: torch.Tensor, has_media: bool, **kwargs: Any
    ) -> Any:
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

    def set_decoder(self, decoder: nn.Module) -> None:
        setattr(self, self.parts["language"][0], decoder)

    def get_encoder(self, modality: str | None = None) -> Any:
        return self if modality is None else getattr(self, self._encoder_name(modality))

    def set_encoder(self, encoder: nn.Module, modality: str | None = None) -> None:
        if modality is None:
            raise InputError("this model has no text encoder. Pass the `modality` of the encoder to replace.")
        setattr(self, self._encoder_name(modality), encoder)

    def _encoder_name(self, modality: str) -> str:
        self.require_encoder(modality)
        return self.parts["audio" if modality == "audio" else "vision"][0]

    def get_input_embeddings(self) -> nn.Module:
        return self.get_decoder().get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.get_decoder().set_input_embeddings(value)

    # The steps.

    @classmethod
    def media_input_names(cls) -> list[str]:
        layouts = [name for names in cls.layout_inputs.values() for name in names]
        return list(dict.fromkeys([*MAIN_INPUTS.values(), *layouts, *map(count_name, cls.layout_inputs)]))

    def take_media(self, kwargs: dict[str, Any]) -> MediaInputs:
        """Remove the media inputs from `kwargs` and return them."""
        taken = {name: kwargs.pop(name, None) for name in self.media_input_names()}
        # A slice of a batch whose sequences have no media holds empty tensors.
        return {name: value for name, value in without_nones(taken).items() if 0 not in getattr(value, "shape", ())}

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

    def run_tower(self, modality: str, *inputs: object, options: Mapping[str, object]) -> Any:
        """Call the modality's encoder, for the layer outputs that the call's `options` or the configs ask for."""
        tower = self.get_encoder(modality)
        defaults = {name: getattr(self.config, name) or getattr(tower.config, name) for name in LAYER_OUTPUTS}
        flags = {name: default if options.get(name) is None else options[name] for name, default in defaults.items()}
        return tower(*inputs, **{name: value for name, value in flags.items() if value})

    def encode_media(
        self, media: MediaInputs, precomputed: EncoderOutputs | None = None
    ) -> dict[str, BaseModelOutputWithPooling]:
        """Each modality's encoder output: the precomputed one, or that for its inputs in `media`."""
        return self._run_encoders(media, precomputed, is_sharded(self), self.device)[0]

    def _run_encoders(
        self,
        media: MediaInputs,
        precomputed: EncoderOutputs | None,
        sync_ranks: bool,
        device: torch.device,
        **flags: bool,
    ) -> tuple[dict[str, BaseModelOutputWithPooling], list[torch.Tensor]]:
        """`encode_media`, and with `sync_ranks` the features of a dummy item for each modality that `media` lacks.

        A sharded module waits for every process, so all must run the same encoders, forwards and backwards.
        """
        dummy_features = []
        outputs = {modality: output for modality, output in (precomputed or {}).items() if output is not None}
        for modality in outputs:
            self.require_modality(modality)
        for modality, main in MAIN_INPUTS.items():
            if main not in media:
                if sync_ranks and modality in self.config.loaded_modalities:
                    inputs = {name: value.to(device) for name, value in self.dummy_media(modality).items()}
                    output = getattr(self, f"get_{modality}_features")(**inputs, return_dict=True)
                    dummy_features += output.pooler_output
                continue
            if modality in outputs:
                raise InputError(f"both `{main}` and precomputed {modality} features are given. Pass one of them.")
            self.require_encoder(modality)
            layout = {name: media[name] for name in self.layout_inputs[modality] if name in media}
            encode = partial(
                getattr(self, f"get_{modality}_features"), media[main], **layout, **flags, return_dict=True
            )
            parts = [module for module in self.children() if module is not self.get_decoder()]
            outputs[modality] = encode_per_adapter(encode, parts, media.get(count_name(modality)))
        return outputs, dummy_features

    def get_token_types(
        self, tokens: torch.Tensor, token_types: torch.Tensor | None, modalities: Collection[str]
    ) -> torch.Tensor:
        """Check the call's `mm_token_type_ids` against `tokens` (ids or embeddings). Without any, find the spans."""
        if token_types is None and tokens.ndim == 2:
            return self.find_spans(tokens, modalities)
        if token_types is None:
            if modalities:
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
                    f"sequence {int(stray.any(-1).nonzero()[0])}: `mm_token_type_ids` puts {modality} features where "
                    "`input_ids` has no placeholders. Pass both as the processor made them."
                )
        return token_types

    def _check_layout(
        self, token_types: torch.Tensor, features: Features, media: MediaInputs, inputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Check each example's spans and the caller's positions. Returns what changes in the decoder's `inputs`."""
        position_ids, mask, cache = inputs["position_ids"], inputs["attention_mask"], inputs["cache"]
        lengths, changes = None, {}
        if position_ids is not None and position_ids.ndim == 2 and mask is None and cache is None:
            lengths = example_lengths(position_ids.expand_as(token_types))
        check_spans(unpack(token_types, lengths) if lengths else token_types, features, media)
        if position_ids is None:
            return {}
        if is_packed(position_ids, mask, cache):
            changes = packed_options(self.config.get_text_config(), len(token_types), lengths, inputs)
        if lengths:  # Positions on several axes are appended to the axis that counts each example's tokens.
            real = unpack(torch.ones_like(token_types, dtype=torch.bool), lengths)
            axes = self.get_position_ids(unpack(token_types, lengths), real, media, None)
            if axes is not None and axes.ndim == 3:
                axes = axes[:, real].view(-1, *token_types.shape)
                position_ids = torch.cat([position_ids.expand_as(token_types)[None], axes])
        self.check_position_ids(position_ids, features)
        return changes | {"position_ids": position_ids}

    def _reach_every_parameter(self, hidden: torch.Tensor, media: MediaInputs) -> torch.Tensor:
        """`hidden`, linked to the trained parameters that the batch may not have used.

        DDP waits for a gradient of each. With a frozen decoder, a batch of text would also have no gradient at all.
        """
        frozen = not any(parameter.requires_grad for parameter in self.get_decoder().parameters())
        if not (frozen or has_peers()):
            return hidden
        encoders = [self.get_encoder(modality) for modality, main in MAIN_INPUTS.items() if main in media]
        # DDP fails if two backward passes reach one parameter.
        reentrant = reentrant_parameters([self.get_decoder(), *(block for e in encoders for block in e.used_blocks())])
        trained = [weight for weight in self.parameters() if weight.requires_grad and weight not in reentrant]
        return attach_to_graph(hidden, trained, zeros=frozen)

    def _config_defaults(self) -> dict[str, Any]:
        """The decoder reads its own section of the config, so these settings of the top level are passed on to it."""
        flags = {name: getattr(self.config, name) for name in LAYER_OUTPUTS if getattr(self.config, name)}
        return flags | without_nones({"use_cache": getattr(self.config, "use_cache", None)})

    def _check_traced_text(
        self, tokens: torch.Tensor, token_types: torch.Tensor | None, inputs: Mapping[str, Any]
    ) -> None:
        """The checks of a call without media, as assertions that a graph can hold."""
        if token_types is None and tokens.ndim == 2:
            token_types = self.find_spans(tokens, ())
        if token_types is not None:
            require_all(
                token_types == 0, "the prompt has placeholders but no media. Pass the processor's whole output."
            )
        position_ids, mask, cache = inputs["position_ids"], inputs["attention_mask"], inputs["cache"]
        # In this case transformers' own masks keep packed examples apart.
        if position_ids is not None and not (mask is None and cache is None and inputs.get("use_cache") is False):
            message = "packed sequences need `use_cache=False`, and take neither `attention_mask` nor a cache."
            require_all(~restarts(position_ids, mask, cache), message)

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: AttentionMask = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        mm_token_type_ids: torch.Tensor | None = None,
        mm_encoder_outputs: EncoderOutputs | None = None,
        **kwargs: Any,
    ) -> MultimodalMoeBaseModelOutputWithPast:
        """Take the processor's output and return the decoder's hidden states."""
        media = self.take_media(kwargs)
        kwargs = self._config_defaults() | without_nones(kwargs)
        tokens = inputs_embeds if input_ids is None else input_ids
        if tokens is None:
            raise InputError("there is no prompt. Pass `input_ids` or `inputs_embeds`.")
        is_sharded_pass = cache is None and is_sharded(self)

        embeddings = self.embed(tokens) if inputs_embeds is None else inputs_embeds
        flags = {name: kwargs[name] for name in LAYER_OUTPUTS if isinstance(kwargs.get(name), bool)}
        encoded, dummy_features = self._run_encoders(
            media, mm_encoder_outputs, is_sharded_pass, embeddings.device, **flags
        )
        embeddings = attach_to_graph(embeddings, dummy_features, zeros=True)
        kwargs |= {"attention_mask": attention_mask, "cache": cache}
        mm_token_type_ids, position_ids = after_virtual_tokens(inputs_embeds, mm_token_type_ids, position_ids, kwargs)
        mm_token_type_ids = without_padding(mm_token_type_ids, attention_mask)
        kwargs["position_ids"] = position_ids
        token_types = tokens.new_zeros(tokens.shape[:2], dtype=torch.long)
        # A decoding step is text, even if the model wrote a placeholder. It has no check, which would wait for the GPU.
        is_decoding_step = cache is not None and tokens.shape[1] == 1 and not encoded
        if not is_decoding_step and not encoded and is_traced(tokens):
            self._check_traced_text(tokens, mm_token_type_ids, kwargs)
        elif not is_decoding_step:
            token_types, features = self.get_token_types(tokens, mm_token_type_ids, encoded), features_of(encoded)
            kwargs |= self._check_layout(token_types, features, media, kwargs)
            embeddings = merge(embeddings, token_types, features)
        if position_ids is None:
            kwargs["position_ids"] = self.get_position_ids(token_types, attention_mask, media, cache)
        outputs = self.decode(input_ids, embeddings, bool(encoded), return_dict=True, **kwargs)

        if torch.is_grad_enabled() and cache is None and not is_sharded_pass:
            outputs.last_hidden_state = self._reach_every_parameter(outputs.last_hidden_state, media)
        fields: dict[str, Any] = {f"{modality}_outputs": output for modality, output in encoded.items()}
        return MultimodalMoeBaseModelOutputWithPast(**outputs, **fields)
